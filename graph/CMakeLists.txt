flatgrad_library(flatgrad_graph -O2 *.cc signature/*.cc)
target_link_libraries(flatgrad_graph PUBLIC
  absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::function_ref absl::inlined_vector absl::span
  absl::status absl::statusor absl::str_format absl::strings ${CMAKE_DL_LIBS})

add_subdirectory(formats)
