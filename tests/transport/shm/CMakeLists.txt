mixccl_test(shm SOURCES shm_channel_test.cpp USES mixccl_shm mixccl_channel_ends)
