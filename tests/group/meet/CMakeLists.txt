mixccl_test(meet SOURCES exchange_test.cpp launcher_test.cpp store_test.cpp unique_id_test.cpp USES mixccl_meet)
