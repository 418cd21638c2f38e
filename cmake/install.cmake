# What `cmake --install` writes. The folder may be moved afterwards.
include(CMakePackageConfigHelpers)

install(TARGETS flatgrad_shared flatgrad_static EXPORT flatgrad)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ TYPE INCLUDE)
if(FLATGRAD_BUILD_COMMAND)
  install(TARGETS flatgrad)
endif()
if(TARGET flatgrad_mpi)
  flatgrad_search_path(flatgrad_mpi)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/flatgrad)
install(EXPORT flatgrad NAMESPACE flatgrad:: FILE flatgrad-targets.cmake
        DESTINATION ${package_folder})
write_basic_package_version_file(flatgrad-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/flatgrad-config.cmake ${PROJECT_BINARY_DIR}/flatgrad-config-version.cmake
        DESTINATION ${package_folder})

file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN flatgrad_system_libraries " " private_libraries)
file(GENERATE OUTPUT flatgrad.pc CONTENT "\
libdir=\${pcfiledir}/${to_libraries}
includedir=\${pcfiledir}/${to_headers}

Name: flatgrad
Description: ${PROJECT_DESCRIPTION}
Version: ${PROJECT_VERSION}
Requires: absl_inlined_vector absl_statusor
Cflags: -I\${includedir}
Libs: -L\${libdir} -lflatgrad
Libs.private: ${private_libraries}
")
install(FILES ${PROJECT_BINARY_DIR}/flatgrad.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
