mixccl_test(device SOURCES device_test.cpp oracle.cpp USES mixccl_device)
