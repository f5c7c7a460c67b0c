# find_package(mixccl) gives the target mixccl::mixccl. All paths are relative to this file, so it serves a
# build directory, an installed prefix and the Python package alike, wherever they are moved.
if(NOT TARGET mixccl::mixccl)
  get_filename_component(_mixccl_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(mixccl::mixccl SHARED IMPORTED)
  set_target_properties(mixccl::mixccl PROPERTIES
    IMPORTED_LOCATION "${_mixccl_prefix}/lib/libmixccl.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_mixccl_prefix}/include")
  unset(_mixccl_prefix)
endif()
