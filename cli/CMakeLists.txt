file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(flatgrad ${sources})
flatgrad_configure(flatgrad -O1)
set_target_properties(flatgrad PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set_source_files_properties(command_line.cc PROPERTIES
                            COMPILE_DEFINITIONS FLATGRAD_VERSION="${PROJECT_VERSION}")
target_link_libraries(flatgrad PRIVATE flatgrad_api
                      CLI11::CLI11 nlohmann_json::nlohmann_json TBB::tbb)
target_link_options(flatgrad PRIVATE LINKER:--as-needed) # See highway_targets.cc.

# The MPI module lies beside the command in the build folder, and among the libraries once installed.
if(TARGET flatgrad_mpi)
  add_dependencies(flatgrad flatgrad_mpi)
  flatgrad_search_path(flatgrad $ORIGIN $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
else()
  flatgrad_search_path(flatgrad)
endif()
