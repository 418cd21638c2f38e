# NAME_fuzzer.cc is the libFuzzer target NAME_fuzzer, and all other sources are shared. Only a build
# with FLATGRAD_SANITIZE links them. Others list them just for clang-tidy.
file(GLOB shared CONFIGURE_DEPENDS *.cc)
file(GLOB fuzzers CONFIGURE_DEPENDS *_fuzzer.cc)
list(REMOVE_ITEM shared ${fuzzers})

add_library(flatgrad_fuzz OBJECT EXCLUDE_FROM_ALL ${shared})
flatgrad_configure(flatgrad_fuzz -O0)
target_link_libraries(flatgrad_fuzz PUBLIC flatgrad_data)
target_link_options(flatgrad_fuzz INTERFACE -fsanitize=fuzzer
                    LINKER:--wrap=_ZN8flatgrad7runtime9ExecutionC1ERKNS0_4PlanE) # See bounds.cc.

foreach(source IN LISTS fuzzers)
  cmake_path(GET source STEM name)
  if(FLATGRAD_SANITIZE)
    add_executable(${name} EXCLUDE_FROM_ALL ${source})
  else()
    add_library(${name} OBJECT EXCLUDE_FROM_ALL ${source})
  endif()
  flatgrad_configure(${name} -O0)
  target_link_libraries(${name} PRIVATE flatgrad_fuzz)
endforeach()
