find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  return()
endif()

# flatgrad_benchmark(NAME target...): programs/NAME.cc, built only when asked for by name.
function(flatgrad_benchmark name)
  add_executable(${name} EXCLUDE_FROM_ALL programs/${name}.cc)
  flatgrad_configure(${name} lean)
  target_link_libraries(${name} PRIVATE ${ARGN} benchmark::benchmark_main)
endfunction()

flatgrad_benchmark(replan_benchmark flatgrad_execute flatgrad_models)
flatgrad_benchmark(call_benchmark flatgrad::flatgrad)
flatgrad_benchmark(machine_benchmark)
target_compile_options(machine_benchmark PRIVATE -march=native -ffp-contract=fast)
set_target_properties(machine_benchmark PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
