flatgrad_library(flatgrad_kernels -O3 kernels/*.cc)
target_link_libraries(flatgrad_kernels PUBLIC flatgrad_graph hwy::hwy TBB::tbb)
# Highway compiles each kernel once for every target left: AVX-512, AVX2, NEON and a portable one.
target_compile_definitions(flatgrad_kernels PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
# On Arm, GCC's scheduling before register allocation makes the product's tile spill its sums.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_options(flatgrad_kernels PRIVATE -fno-schedule-insns)
endif()

# families/some_name.cc defines AddSomeNameOps, and BuiltinOps() calls each from this list.
file(GLOB families CONFIGURE_DEPENDS families/*.cc)
set(family_list "")
foreach(path IN LISTS families)
  cmake_path(GET path STEM stem)
  string(REPLACE "_" ";" words ${stem})
  set(name "")
  foreach(word IN LISTS words)
    string(SUBSTRING ${word} 0 1 first)
    string(SUBSTRING ${word} 1 -1 rest)
    string(TOUPPER ${first} first)
    string(APPEND name ${first}${rest})
  endforeach()
  string(APPEND family_list "FLATGRAD_FAMILY(${stem}, Add${name}Ops)\n")
endforeach()
file(CONFIGURE OUTPUT ${FLATGRAD_INCLUDE_ROOT}/flatgrad/op_families.inc CONTENT "${family_list}")

flatgrad_library(flatgrad_ops -O1 *.cc families/*.cc support/*.cc)
target_link_libraries(flatgrad_ops PUBLIC flatgrad_graph flatgrad_kernels)
