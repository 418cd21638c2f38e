set(json nlohmann_json::nlohmann_json)

flatgrad_room(files -O2 files ON graph USES ${CMAKE_DL_LIBS} ${json})
flatgrad_room(archives -O2 archives ON files USES PkgConfig::libdeflate PkgConfig::libzip)
flatgrad_room(arrays -O2 arrays ON archives USES ${json})

flatgrad_room(signature -Os models/signature ON files USES ${json})
# Debian's static FlatBuffers is not position-independent, so no shared library can hold it.
flatgrad_room(fg -O2 models/fg ON signature
              USES flatbuffers::flatbuffers_shared PkgConfig::xxhash)
add_dependencies(flatgrad_fg flatgrad_schema)
flatgrad_room(kit -Os models/kit ON files transform)
# Only ONNX's protobuf classes: libonnx itself would register every op's schema at start-up.
flatgrad_room(onnx -Os models/onnx models/onnx/* ON kit signature transform
              USES onnx_proto PRECOMPILE <onnx/onnx_pb.h>)
flatgrad_room(samediff -Os models/samediff models/samediff/* ON archives kit USES ${json})
add_dependencies(flatgrad_samediff flatgrad_schema)
flatgrad_room(tflite -Os models/tflite models/tflite/* ON archives kit signature
              USES flatbuffers::flatbuffers_shared)
add_dependencies(flatgrad_tflite flatgrad_schema)
# GCC vectorises the loop that dequantises weights only at this level.
set_source_files_properties(models/tflite/file/elements.cc PROPERTIES
                            COMPILE_OPTIONS $<$<CONFIG:Release>:-O3> SKIP_PRECOMPILE_HEADERS ON)
flatgrad_room(models -Os models/beside models ON arrays fg onnx samediff tflite USES ${json})
flatgrad_room(exports -Os exports exports/* ON onnx USES onnx_proto)

flatgrad_room(text -O2 data/text ON files USES PkgConfig::libutf8proc PkgConfig::libpcre2 ${json})
flatgrad_room(tables -O2 data/tables ON files USES PkgConfig::libutf8proc ${libcsv_LIBRARY})
flatgrad_room(pictures -O2 data/pictures ON files
              USES PkgConfig::libexif PkgConfig::libjpeg PkgConfig::libpng)
# GCC vectorises the loops over pixels only at this level.
set_source_files_properties(data/pictures/resample.cc PROPERTIES
                            COMPILE_OPTIONS $<$<CONFIG:Release>:-O3> SKIP_PRECOMPILE_HEADERS ON)
flatgrad_room(data -O2 data/samples data/task data/columns data/passages data/inputs
              ON arrays tables pictures text train explain USES ${json})

flatgrad_room(runs -Os runs ON fg train USES PkgConfig::xxhash ${json})
