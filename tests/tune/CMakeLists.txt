mixccl_test(tune SOURCES selector_test.cpp USES mixccl_tune plan_cases)
