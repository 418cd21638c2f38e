file(GLOB rewrites CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} transform/*)
list(REMOVE_ITEM rewrites transform/recognise transform/adapters) # A trimmed library may leave them out.
flatgrad_room(transform small ${rewrites} ON ops)
flatgrad_room(recognise small transform/recognise ON transform)
flatgrad_room(adapters small transform/adapters ON transform)
flatgrad_room(compile lean compile ON ops USES PkgConfig::xxhash)

# The back ends are linked here only to define HostBackend() and CudaBackend().
flatgrad_room(execute lean execute/* ON recognise compile cpu cuda)
# GCC 12 merges the methods of absl::InlinedVectors of different sizes, and then warns of their bounds.
file(GLOB flow_sources execute/flow/*.cc)
set_source_files_properties(${flow_sources} PROPERTIES COMPILE_OPTIONS -Wno-array-bounds)

flatgrad_room(generate lean generate ON execute)

add_subdirectory(peers)
flatgrad_room(train small train train/* ON execute peers USES PkgConfig::xxhash
              LEAN train/data/batch_reader train/data/batches train/data/dataset train/data/order
                   train/data/samples train/data/token_inputs train/loop/own_loop train/step/batch_cutter
                   train/step/learner train/step/stepper train/step/trainer)

flatgrad_room(explain small explain ON train)
flatgrad_raise(explain fast explain/path_integral) # It sums a picture's gradients.

# The debugger's report is one page, built into the library.
foreach(part html css js)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS debug/page.${part})
  file(READ debug/page.${part} page_${part})
endforeach()
configure_file(debug/report_page.h.in ${FLATGRAD_GENERATED}/runtime/debug/report_page.h @ONLY)
flatgrad_room(debug small debug ON execute USES nlohmann_json::nlohmann_json
              LEAN debug/comparison debug/differences debug/health debug/numbers)
