mixccl_layer(transport SOURCES poller.cpp USES mixccl_base)
add_subdirectory(connect)
add_subdirectory(shm)
add_subdirectory(tcp)
