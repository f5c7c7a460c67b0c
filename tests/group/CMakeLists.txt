add_subdirectory(meet)
