add_subdirectory(connect)
add_subdirectory(shm)
add_subdirectory(tcp)
