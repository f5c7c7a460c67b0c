mixccl_test(topology SOURCES machine_test.cpp topology_test.cpp USES mixccl_topology)
if(TARGET mixccl::hwloc)
  target_compile_definitions(test_topology PRIVATE TWO_PACKAGES_XML="${CMAKE_CURRENT_SOURCE_DIR}/two_packages.xml")
endif()
