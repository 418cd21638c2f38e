# Debian's static FlatBuffers is not position-independent, so no shared library can hold it.
# .fg and its JSON form: all that an embedder of finished models needs.
flatgrad_library(flatgrad_formats -O2 fg*.cc raw_tensor.cc text.cc signature/*.cc)
add_dependencies(flatgrad_formats flatgrad_schema)
target_link_libraries(flatgrad_formats PUBLIC flatgrad_graph
                      PRIVATE flatbuffers::flatbuffers_shared nlohmann_json::nlohmann_json
                      PkgConfig::xxhash)

# Other people's formats, and telling all formats apart.
flatgrad_library(flatgrad_foreign -O2
  *_file.cc gzip.cc weight_shards.cc zip.cc arrays/*.cc onnx/*.cc onnx/module/*.cc pictures/*.cc samediff/*.cc tables/*.cc)
add_dependencies(flatgrad_foreign flatgrad_schema)
target_link_libraries(flatgrad_foreign PUBLIC flatgrad_formats
                      PRIVATE nlohmann_json::nlohmann_json PkgConfig::libdeflate PkgConfig::libzip)
# Only ONNX's protobuf classes: libonnx itself would register every op's schema at start-up.
target_link_libraries(flatgrad_foreign PRIVATE onnx_proto)
target_link_libraries(flatgrad_foreign PRIVATE PkgConfig::libexif PkgConfig::libjpeg
                      PkgConfig::libpng PkgConfig::libutf8proc ${libcsv_LIBRARY})
# GCC vectorises the loops over pixels only at this level.
set_source_files_properties(pictures/resample.cc PROPERTIES
                            COMPILE_OPTIONS $<$<CONFIG:Release>:-O3> SKIP_PRECOMPILE_HEADERS ON)
