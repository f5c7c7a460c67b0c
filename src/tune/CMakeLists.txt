mixccl_layer(tune SOURCES selector.cpp USES mixccl_plan)
