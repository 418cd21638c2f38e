flatgrad_room(kernels kernel cpu/kernels ON primitives)
target_link_libraries(flatgrad_kernels PUBLIC hwy::hwy TBB::tbb)
# Highway compiles each kernel once for every target left: AVX-512, AVX2, NEON and a portable one.
target_compile_definitions(flatgrad_kernels PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
# On Arm, GCC's scheduling before register allocation makes the product's tile spill its sums.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_options(flatgrad_kernels PRIVATE -fno-schedule-insns)
endif()

flatgrad_list(backends/cpu/lowerings.inc cpu/lowering)
flatgrad_room(cpu lean cpu/lowering cpu/plans cpu ON kernels compile)

add_subdirectory(cuda)

flatgrad_room(reference small reference ON compile)
set_target_properties(flatgrad_reference PROPERTIES EXCLUDE_FROM_ALL ON)
