mixccl_layer(topology SOURCES topology.cpp USES mixccl_base)
