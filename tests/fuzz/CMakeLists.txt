# NAME_fuzzer.cc is the libFuzzer target NAME_fuzzer, and all other sources but JSON's mutators are
# shared. Only a build with FLATGRAD_SANITIZE links them. Others list them just for clang-tidy.
file(GLOB shared CONFIGURE_DEPENDS *.cc)
file(GLOB fuzzers CONFIGURE_DEPENDS *_fuzzer.cc)
list(REMOVE_ITEM shared ${fuzzers} ${CMAKE_CURRENT_SOURCE_DIR}/json_changes.cc)

add_library(flatgrad_fuzz OBJECT EXCLUDE_FROM_ALL ${shared})
flatgrad_configure(flatgrad_fuzz test)
target_link_libraries(flatgrad_fuzz PUBLIC flatgrad_command)
target_link_options(flatgrad_fuzz INTERFACE -fsanitize=fuzzer
                    LINKER:--wrap=_ZN8flatgrad7runtime7PlanRunC1ERKNS0_4PlanE) # See bounds.cc.

foreach(source IN LISTS fuzzers)
  cmake_path(GET source STEM name)
  if(FLATGRAD_SANITIZE)
    add_executable(${name} EXCLUDE_FROM_ALL ${source})
  else()
    add_library(${name} OBJECT EXCLUDE_FROM_ALL ${source})
  endif()
  flatgrad_configure(${name} test)
  target_link_libraries(${name} PRIVATE flatgrad_fuzz)
endforeach()

foreach(name adapter signature text)
  target_sources(${name}_fuzzer PRIVATE json_changes.cc)
endforeach()

# What the mutators need beside the readers. SameDiff's wants FlatBuffers' editable classes, in a
# namespace of their own.
target_link_libraries(numpy_fuzzer PRIVATE PkgConfig::libdeflate)
target_link_libraries(onnx_fuzzer PRIVATE onnx_proto)
set(schema ${PROJECT_SOURCE_DIR}/schema/samediff.fbs)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${schema})
file(READ ${schema} text)
string(REPLACE samediff.schema samediff.objects text "${text}")
file(CONFIGURE OUTPUT samediff_objects.fbs CONTENT "${text}" @ONLY)
add_custom_command(OUTPUT samediff_objects_generated.h
                   DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/samediff_objects.fbs
                   COMMAND flatbuffers::flatc --cpp --scoped-enums --gen-object-api
                           samediff_objects.fbs)
add_custom_target(samediff_objects DEPENDS samediff_objects_generated.h)
add_dependencies(flatgrad_schema samediff_objects) # Which is all that is built for clang-tidy.
add_dependencies(samediff_fuzzer flatgrad_schema)
add_dependencies(tflite_fuzzer flatgrad_schema)
target_include_directories(samediff_fuzzer SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
