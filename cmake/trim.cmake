# The trimmed library: the option FLATGRAD_KEEP, which docs/packaging.md describes.

# tools/trim.cc reads models and the op records, so it links to the full internal libraries.
add_executable(flatgrad_trim EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/tools/trim.cc)
flatgrad_configure(flatgrad_trim -O1)
target_link_libraries(flatgrad_trim PRIVATE flatgrad_models)

# Sets `objects` to one relocatable object, with only what the API reaches of `libraries`.
function(flatgrad_trimmed_objects libraries)
  foreach(word IN LISTS FLATGRAD_KEEP)
    cmake_path(ABSOLUTE_PATH word BASE_DIRECTORY ${CMAKE_SOURCE_DIR} OUTPUT_VARIABLE path)
    if(EXISTS ${path} AND NOT IS_DIRECTORY ${path})
      list(APPEND models ${path})
      set(word ${path})
    endif()
    list(APPEND words ${word})
  endforeach()
  set(root ${PROJECT_BINARY_DIR}/trimmed)
  set(generated ${root}/flatgrad/kept.h ${root}/flatgrad/op_families.inc)
  file(MAKE_DIRECTORY ${root}/flatgrad)
  add_custom_command(OUTPUT ${generated} DEPENDS flatgrad_trim ${models} VERBATIM
    COMMAND flatgrad_trim ${PROJECT_SOURCE_DIR} ${FLATGRAD_INCLUDE_ROOT}/flatgrad/op_families.inc
            ${root}/flatgrad ${words})
  add_custom_target(flatgrad_kept DEPENDS ${generated})

  # The API's files, and those that ask what is kept, are compiled again. Coming first, they hide
  # their full twins. So is the code that runs once for a graph or a step, for size.
  set(cold_sources "graph/|graph/signature/|graph/formats/(fg|signature/)|ops/(families/|support/)?")
  string(APPEND cold_sources "|runtime/(autodiff/|compile/|train/)?|runtime/execute/session")
  set(hot_sources "graph/(dtype|memory|scalar|shape|tensor)|runtime/(scalar_maths|threads)")
  set(for_size -Os -ffunction-sections -fdata-sections -fvisibility-inlines-hidden)
  foreach(library IN LISTS libraries)
    list(APPEND archives $<TARGET_FILE:${library}>)
    get_target_property(sources ${library} SOURCES)
    set(asking "")
    foreach(source IN LISTS sources)
      file(STRINGS ${source} asks REGEX "^#include \"flatgrad/graph/trimming.h\"")
      if(asks OR library STREQUAL flatgrad_api)
        list(APPEND asking ${source})
      elseif(source MATCHES "/(${cold_sources})[a-z_]*\\.cc$" AND NOT source MATCHES "/(${hot_sources})\\.cc$")
        list(APPEND cold ${source})
      endif()
    endforeach()
    if(NOT asking)
      continue()
    endif()
    set(twin ${library}_trimmed)
    add_library(${twin} OBJECT ${asking})
    add_dependencies(${twin} flatgrad_kept flatgrad_schema)
    target_include_directories(${twin} PRIVATE
      ${root} $<TARGET_PROPERTY:${library},INCLUDE_DIRECTORIES>)
    target_compile_definitions(${twin} PRIVATE $<TARGET_PROPERTY:${library},COMPILE_DEFINITIONS>)
    target_compile_options(${twin} PRIVATE
      $<TARGET_PROPERTY:${library},COMPILE_OPTIONS> -fvisibility=hidden -Wno-unused
      "$<$<NOT:$<STREQUAL:${library},flatgrad_kernels>>:${for_size}>")
    list(APPEND twins $<TARGET_OBJECTS:${twin}>)
    list(APPEND twin_targets ${twin})
  endforeach()

  # An archive, so that the linker takes only the files that it needs, and before their full twins.
  add_library(flatgrad_cold STATIC ${cold})
  flatgrad_configure(flatgrad_cold -Os)
  add_dependencies(flatgrad_cold flatgrad_schema)
  target_compile_options(flatgrad_cold PRIVATE ${for_size})
  target_link_libraries(flatgrad_cold PRIVATE
    flatgrad_kernels flatbuffers::flatbuffers_shared nlohmann_json::nlohmann_json PkgConfig::xxhash)
  list(PREPEND archives $<TARGET_FILE:flatgrad_cold>)
  list(APPEND twin_targets flatgrad_cold)

  set(objects ${root}/flatgrad.o)
  add_custom_command(OUTPUT ${objects} DEPENDS ${libraries} ${twin_targets} ${twins}
    COMMAND_EXPAND_LISTS VERBATIM
    COMMAND ${CMAKE_CXX_COMPILER} -r -nostdlib -o ${objects} ${twins}
            -Wl,--start-group ${archives} -Wl,--end-group)
  add_custom_target(flatgrad_trimmed DEPENDS ${objects})
  return(PROPAGATE objects)
endfunction()
