mixccl_layer(device SOURCES host/host_device.cpp host/kernels.cpp USES mixccl_base mixccl::highway)
