# NAME.fbs becomes "schema/NAME_generated.h".
set(generated ${FLATGRAD_GENERATED}/schema)
set(tflite_flags --gen-object-api --reflect-types) # It is edited and written again.
file(GLOB schemas CONFIGURE_DEPENDS *.fbs)
foreach(schema ${schemas})
  cmake_path(GET schema STEM stem)
  add_custom_command(OUTPUT ${generated}/${stem}_generated.h DEPENDS ${schema}
                     COMMAND flatbuffers::flatc --cpp --scoped-enums ${${stem}_flags} -o ${generated}
                             ${schema})
  list(APPEND headers ${generated}/${stem}_generated.h)
endforeach()
add_custom_target(flatgrad_schema DEPENDS ${headers})

# The JSON reader hands the schema's own text to the FlatBuffers parser.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS graph.fbs)
file(READ graph.fbs text)
file(CONFIGURE OUTPUT ${generated}/graph_text.h @ONLY CONTENT [[
#pragma once
namespace flatgrad::schema {
inline constexpr char kGraphText[] = R"fbs(@text@)fbs";
}
]])
