flatgrad_library(flatgrad_runtime -O2 *.cc autodiff/*.cc compile/*.cc debug/*.cc execute/*.cc
                 recognise/*.cc train/*.cc)
target_link_libraries(flatgrad_runtime PUBLIC flatgrad_ops absl::hash PRIVATE PkgConfig::xxhash)
