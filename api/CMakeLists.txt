# The public API in C++ and in C, over the internal libraries.
flatgrad_room(api small options cpp c ON models exports data runs debug generate adapters
              USES dlpack::dlpack nlohmann_json::nlohmann_json
              LEAN c/model c/results cpp/boundary cpp/calls cpp/prepared_call cpp/trainer)
target_include_directories(flatgrad_api PUBLIC ${PROJECT_SOURCE_DIR}/include)

# What only the command needs, which is in neither library.
flatgrad_room(command small command ON api USES nlohmann_json::nlohmann_json TBB::tbb)
set_target_properties(flatgrad_command PROPERTIES EXCLUDE_FROM_ALL ON)
