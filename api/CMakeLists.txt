# The public API in C++ and in C, over the internal libraries.
flatgrad_room(api -O1 options cpp c ON models exports data runs debug generate adapters
              USES dlpack::dlpack nlohmann_json::nlohmann_json)
target_include_directories(flatgrad_api PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_options(flatgrad_api PRIVATE -fvisibility-inlines-hidden)

# What only the command needs, which is in neither library.
flatgrad_room(command -O1 command ON api USES nlohmann_json::nlohmann_json TBB::tbb)
set_target_properties(flatgrad_command PROPERTIES EXCLUDE_FROM_ALL ON)
