mixccl_layer(commands
             SOURCES build_torch.cpp path.cpp processes.cpp run.cpp supervisor.cpp
             USES mixccl_base mixccl_meet $<TARGET_NAME_IF_EXISTS:mixccl_api>)

add_executable(mixccl_cli main.cpp)
set_target_properties(mixccl_cli PROPERTIES OUTPUT_NAME mixccl)
target_link_libraries(mixccl_cli PRIVATE mixccl_commands CLI11::CLI11)
# Reading the command line needs no speed, and optimising CLI11 doubles the time of this file's build.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
