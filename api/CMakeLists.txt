# The public API in C++ and in C, over the internal libraries.
flatgrad_library(flatgrad_api -O1 *.cc ../bindings/c/*.cc)
target_include_directories(flatgrad_api PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(flatgrad_api PRIVATE -fvisibility-inlines-hidden)
target_link_libraries(flatgrad_api PUBLIC flatgrad_runtime PRIVATE flatgrad_data dlpack::dlpack)
