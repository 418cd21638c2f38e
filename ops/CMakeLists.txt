flatgrad_library(flatgrad_kernels -O3 kernels/*.cc)
target_link_libraries(flatgrad_kernels PUBLIC flatgrad_graph hwy::hwy TBB::tbb)
# Highway compiles each kernel once for every target left: AVX-512, AVX2, NEON and a portable one.
target_compile_definitions(flatgrad_kernels PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
