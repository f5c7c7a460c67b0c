mixccl_layer(tune SOURCES cost_model.cpp demand.cpp selector.cpp USES mixccl_plan)
