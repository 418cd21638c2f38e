# The public API in C++ and in C, over the internal libraries.
flatgrad_room(api -O1 cpp c ON models data runs debug USES dlpack::dlpack)
target_include_directories(flatgrad_api PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_options(flatgrad_api PRIVATE -fvisibility-inlines-hidden)
