# A prefix holds bin/, lib/ and include/ under these very names, since `mixccl path` and the Python package
# rely on them. The build directory has the same shape.
include(CMakePackageConfigHelpers)

set(package_dir lib/cmake/mixccl)
configure_file(cmake/mixcclConfig.cmake ${package_dir}/mixcclConfig.cmake COPYONLY)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/${package_dir}/mixcclConfigVersion.cmake
                                 COMPATIBILITY SameMajorVersion)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include ${PROJECT_BINARY_DIR}/include SYMBOLIC)

install(DIRECTORY include/mixccl DESTINATION include)
install(DIRECTORY ${PROJECT_BINARY_DIR}/${package_dir}/ DESTINATION ${package_dir})
install(TARGETS mixccl mixccl_cli RUNTIME DESTINATION bin LIBRARY DESTINATION lib)
