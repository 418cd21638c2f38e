flatgrad_library(flatgrad_runtime -O2 *.cc autodiff/*.cc compile/*.cc debug/*.cc execute/*.cc flow/*.cc
                 recognise/*.cc train/*.cc)
target_link_libraries(flatgrad_runtime PUBLIC flatgrad_ops flatgrad_formats absl::hash
                      PRIVATE PkgConfig::xxhash)

# The debugger's report is one page, built into the library.
find_package(nlohmann_json REQUIRED)
foreach(part html css js)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS debug/report/page.${part})
  file(READ debug/report/page.${part} page_${part})
endforeach()
configure_file(debug/report/report_page.h.in report/report_page.h @ONLY)
set_source_files_properties(debug/result_json.cc PROPERTIES
                            INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}/report)
target_link_libraries(flatgrad_runtime PRIVATE absl::str_format
                      $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# GCC 12 merges the methods of absl::InlinedVectors of different sizes, and then warns of their bounds.
file(GLOB flow_sources flow/*.cc)
set_source_files_properties(${flow_sources} PROPERTIES COMPILE_OPTIONS -Wno-array-bounds)

add_subdirectory(train/mpi)

# Users' files as a graph's inputs. It is apart, since it needs the readers of foreign formats.
flatgrad_library(flatgrad_data -O2 data/*.cc)
target_link_libraries(flatgrad_data PUBLIC flatgrad_runtime flatgrad_foreign
                      PRIVATE nlohmann_json::nlohmann_json)
