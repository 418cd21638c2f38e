file(GLOB rewrites CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} transform/*)
list(REMOVE_ITEM rewrites transform/recognise transform/adapters) # A trimmed library may leave them out.
flatgrad_room(transform -Os ${rewrites} ON ops)
flatgrad_room(recognise -Os transform/recognise ON transform)
flatgrad_room(adapters -Os transform/adapters ON transform)
flatgrad_room(compile -O2 compile ON ops USES PkgConfig::xxhash)

# The back ends are linked here only to define HostBackend() and CudaBackend().
flatgrad_room(execute -O2 execute/* ON recognise compile cpu cuda)
# GCC 12 merges the methods of absl::InlinedVectors of different sizes, and then warns of their bounds.
file(GLOB flow_sources execute/flow/*.cc)
set_source_files_properties(${flow_sources} PROPERTIES COMPILE_OPTIONS -Wno-array-bounds)

flatgrad_room(generate -O2 generate ON execute)

add_subdirectory(peers)
flatgrad_room(train -O2 train train/* ON execute peers USES PkgConfig::xxhash)

flatgrad_room(explain -Os explain ON train)
# Its loops over a picture's gradients must be vectorised.
set_source_files_properties(explain/path_integral.cc PROPERTIES
                            COMPILE_OPTIONS $<$<CONFIG:Release>:-O2> SKIP_PRECOMPILE_HEADERS ON)

# The debugger's report is one page, built into the library.
foreach(part html css js)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS debug/page.${part})
  file(READ debug/page.${part} page_${part})
endforeach()
configure_file(debug/report_page.h.in ${FLATGRAD_GENERATED}/runtime/debug/report_page.h @ONLY)
flatgrad_room(debug -O1 debug ON execute USES nlohmann_json::nlohmann_json)
