flatgrad_room(base fast . USES TBB::tbb ${CMAKE_DL_LIBS})
target_link_libraries(flatgrad_base PUBLIC
  absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::function_ref absl::hash
  absl::inlined_vector absl::span absl::status absl::statusor absl::str_format absl::strings)
