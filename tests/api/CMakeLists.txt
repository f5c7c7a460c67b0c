mixccl_test(api SOURCES collectives_test.cpp errors_test.cpp messages_test.cpp USES mixccl_api)
mixccl_test(guest SOURCES guest_test.cpp USES mixccl_api)
