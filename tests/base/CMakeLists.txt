mixccl_test(base SOURCES base_test.cpp USES mixccl_base)
