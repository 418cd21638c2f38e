file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(flatgrad ${sources})
flatgrad_configure(flatgrad small)
set_target_properties(flatgrad PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(flatgrad PRIVATE flatgrad_command CLI11::CLI11)
target_link_options(flatgrad PRIVATE LINKER:--as-needed LINKER:--gc-sections)

# The MPI module lies beside the command in the build folder, and among the libraries once installed.
if(TARGET flatgrad_mpi)
  add_dependencies(flatgrad flatgrad_mpi)
  flatgrad_search_path(flatgrad $ORIGIN $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
else()
  flatgrad_search_path(flatgrad)
endif()
