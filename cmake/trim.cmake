# The trimmed library: the option FLATGRAD_KEEP, which docs/packaging.md describes.
#
# The readers and the rooms below them compile first. tools/trim.cc links to those, and lists what
# is left out. The other rooms then compile against that list (graph/trimming.h).

set(readers flatgrad_fg flatgrad_onnx flatgrad_samediff flatgrad_tflite)
add_executable(flatgrad_trim EXCLUDE_FROM_ALL tools/trim.cc)
flatgrad_set_flags(flatgrad_trim small)
target_link_libraries(flatgrad_trim PRIVATE ${readers})

# Adds the shared and the static library, with only what the API reaches of `rooms`.
function(flatgrad_add_trimmed rooms)
  set(root ${PROJECT_BINARY_DIR}/trimmed)
  # It runs in every build, since a model may have changed.
  add_custom_target(flatgrad_left_out VERBATIM WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
    COMMAND flatgrad_trim ${PROJECT_SOURCE_DIR} ${FLATGRAD_KEEP} > ${root}.inc
    COMMAND ${CMAKE_COMMAND} -E copy_if_different ${root}.inc ${root}/graph/left_out.inc
    BYPRODUCTS ${root}/graph/left_out.inc)

  flatgrad_gather("${readers}")
  foreach(room IN LISTS rooms)
    list(APPEND archives $<TARGET_FILE:${room}>)
    if(NOT room IN_LIST libraries)
      target_include_directories(${room} PRIVATE ${root})
      add_dependencies(${room} flatgrad_left_out)
    endif()
  endforeach()
  # The tool needs every family of ops, so the library gets a shorter list, which hides that one.
  target_sources(flatgrad_api PRIVATE ${PROJECT_SOURCE_DIR}/ops/builtin_ops.cc)
  # The files that walk a plan are compiled for speed. So are reductions and integer arithmetic,
  # but not at -O3, which adds over 100 KB to them by vectorising their plain loops.
  set_source_files_properties(
    backends/cpu/plans/execution.cc backends/cpu/plans/region_runner.cc base/shared_loop.cc
    backends/cpu/kernels/reduce.cc backends/cpu/kernels/element_integers.cc
    TARGET_DIRECTORY flatgrad_cpu flatgrad_base PROPERTIES SKIP_PRECOMPILE_HEADERS ON
    COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2;$<$<CXX_COMPILER_ID:GNU>:-fpeel-loops>>")

  # Only a last link tells the compiler what nothing calls, so the shared library has its own.
  set(archives -Wl,--start-group ${archives} -Wl,--end-group)
  add_library(flatgrad_shared SHARED $<TARGET_OBJECTS:flatgrad_api>)
  target_link_libraries(flatgrad_shared PRIVATE ${archives})
  target_link_options(flatgrad_shared PRIVATE $<$<CXX_COMPILER_ID:GNU>:-flto-partition=one>)
  add_dependencies(flatgrad_shared ${rooms})

  # The static library is one object of machine code, which any linker can take.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU") # GCC 12 crashes if it cuts such a link into parts.
    set(machine_code -flinker-output=nolto-rel -flto-partition=none)
  endif()
  add_custom_command(OUTPUT ${root}/flatgrad.o DEPENDS ${rooms} COMMAND_EXPAND_LISTS VERBATIM
    COMMAND ${CMAKE_CXX_COMPILER} ${CMAKE_CXX_COMPILE_OPTIONS_IPO} -ffunction-sections -fdata-sections
            ${machine_code} -r -nostdlib -Wl,--unique -o ${root}/flatgrad.o
            $<TARGET_OBJECTS:flatgrad_api> ${archives})
  add_library(flatgrad_static STATIC ${root}/flatgrad.o)
endfunction()
