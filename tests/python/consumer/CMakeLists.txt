cmake_minimum_required(VERSION 3.16)
project(consumer C)

find_package(mixccl 0.1 REQUIRED)
add_executable(consumer consumer.c)
set_target_properties(consumer PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(consumer PRIVATE -Wall -Wextra -pedantic -Werror)
target_link_libraries(consumer PRIVATE mixccl::mixccl)
