set(json nlohmann_json::nlohmann_json)

flatgrad_room(files lean files ON graph USES ${CMAKE_DL_LIBS} ${json})
flatgrad_room(archives lean archives ON files USES PkgConfig::libdeflate PkgConfig::libzip)
flatgrad_room(arrays lean arrays ON archives USES ${json})

flatgrad_room(signature small models/signature ON files USES ${json})
# Debian's static FlatBuffers is not position-independent, so no shared library can hold it.
flatgrad_room(fg small models/fg ON signature
              USES flatbuffers::flatbuffers_shared PkgConfig::xxhash)
add_dependencies(flatgrad_fg flatgrad_schema)
flatgrad_room(kit small models/kit ON files transform)
# Only ONNX's protobuf classes: libonnx itself would register every op's schema at start-up.
flatgrad_room(onnx small models/onnx models/onnx/* ON kit signature transform
              USES onnx_proto PRECOMPILE <onnx/onnx_pb.h>)
flatgrad_room(samediff small models/samediff models/samediff/* ON archives kit USES ${json})
add_dependencies(flatgrad_samediff flatgrad_schema)
flatgrad_room(tflite small models/tflite models/tflite/* ON archives kit signature
              USES flatbuffers::flatbuffers_shared)
add_dependencies(flatgrad_tflite flatgrad_schema)
flatgrad_raise(tflite kernel models/tflite/file/elements) # It dequantises weights.
flatgrad_room(models small models/beside models ON arrays fg onnx samediff tflite USES ${json})
flatgrad_room(exports small exports exports/* ON onnx USES onnx_proto)

flatgrad_room(text fast data/text ON files USES PkgConfig::libutf8proc PkgConfig::libpcre2 ${json})
flatgrad_room(tables fast data/tables ON files USES PkgConfig::libutf8proc ${libcsv_LIBRARY})
flatgrad_room(pictures fast data/pictures ON files
              USES PkgConfig::libexif PkgConfig::libjpeg PkgConfig::libpng)
flatgrad_raise(pictures kernel data/pictures/resample)
flatgrad_room(data small data/samples data/task data/columns data/passages data/inputs
              ON arrays tables pictures text train explain USES ${json}
              LEAN data/columns/encode data/columns/training_tables data/inputs/predict
                   data/passages/passages data/passages/records data/passages/token_samples
                   data/samples/pictures data/samples/shards data/task/words)

flatgrad_room(runs small runs ON fg train USES PkgConfig::xxhash ${json})
