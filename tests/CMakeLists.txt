# flatgrad_test(NAME SOURCES glob... LINK target...): one program for a folder of tests. It runs
# in the root of the checkout, so that it finds files by relative paths.
function(flatgrad_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINK" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${ARG_SOURCES})
  if(NOT sources)
    return()
  endif()
  add_executable(${name} ${sources})
  flatgrad_configure(${name} test)
  target_link_libraries(${name} PRIVATE ${ARG_LINK} GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1 WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

# flatgrad_python_test(NAME SCRIPT FOLDER [ARGUMENT...]), if the Python module is built.
function(flatgrad_python_test name script folder)
  if(FLATGRAD_BUILD_PYTHON)
    add_test(NAME ${name} COMMAND Python::Interpreter -B ${script} ${ARGN} WORKING_DIRECTORY ${folder})
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77
                         ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/bindings/python)
  endif()
endfunction()

flatgrad_room(test_support lean support ON debug fg)
target_link_libraries(flatgrad_test_support PUBLIC GTest::gtest)

flatgrad_test(graph_test SOURCES base/*.cc graph/*.cc LINK flatgrad_transform flatgrad_files TBB::tbb)
flatgrad_test(ops_test SOURCES ops/*.cc ops/families/*.cc LINK flatgrad_test_support)

flatgrad_test(runtime_test SOURCES runtime/*.cc runtime/transform/*.cc runtime/compile/*.cc
              runtime/execute/*.cc LINK flatgrad_test_support)
flatgrad_test(train_test SOURCES runtime/train/*.cc runtime/transform/heads/*.cc
              LINK flatgrad_runs TBB::tbb)
flatgrad_test(generate_test SOURCES runtime/generate/*.cc LINK flatgrad_generate)
flatgrad_test(debug_test SOURCES runtime/debug/*.cc LINK flatgrad_test_support TBB::tbb)

flatgrad_test(kernels_test SOURCES backends/cpu/kernels/*.cc LINK flatgrad_kernels)
flatgrad_test(backends_test SOURCES backends/*.cc backends/cpu/*.cc LINK flatgrad_test_support flatgrad_reference)
if(FLATGRAD_HAS_CUDA) # Most of its tests skip themselves where there is no GPU.
  flatgrad_test(cuda_test SOURCES backends/cuda/*.cc LINK flatgrad_test_support flatgrad_reference)
endif()

flatgrad_test(formats_test SOURCES io/files/*.cc io/arrays/*.cc io/models/*.cc LINK flatgrad_models)
flatgrad_test(kit_test SOURCES io/models/kit/*.cc LINK flatgrad_kit flatgrad_test_support)
flatgrad_test(onnx_test SOURCES io/models/onnx/*.cc io/models/onnx/file/*.cc
              io/models/onnx/module/*.cc io/models/onnx/rules/*.cc io/models/onnx/meaning/*.cc
              io/models/onnx/writing/*.cc
              LINK flatgrad_models flatgrad_adapters flatgrad_test_support onnx_proto)
flatgrad_test(onnx_flow_test SOURCES io/models/onnx/flow/*.cc
              LINK flatgrad_test_support flatgrad_models onnx onnx_proto)
flatgrad_test(saved_onnx_test SOURCES io/exports/*.cc
              LINK flatgrad_test_support flatgrad_exports flatgrad_models onnx onnx_proto)
flatgrad_test(samediff_test SOURCES io/models/samediff/*.cc io/models/samediff/*/*.cc
              LINK flatgrad_models flatgrad_test_support flatbuffers::flatbuffers)
flatgrad_test(tflite_test SOURCES io/models/tflite/*.cc
              LINK flatgrad_models flatgrad_test_support flatbuffers::flatbuffers)
flatgrad_test(data_test SOURCES io/data/*.cc LINK flatgrad_data flatgrad_models TBB::tbb)

flatgrad_test(cli_test SOURCES cli/*.cc LINK flatgrad_command)
add_dependencies(cli_test flatgrad)
target_compile_definitions(cli_test PRIVATE FLATGRAD_PROGRAM="$<TARGET_FILE:flatgrad>")

add_executable(write_options ../tools/write_options.cc)
flatgrad_configure(write_options lean)
target_link_libraries(write_options PRIVATE flatgrad_command)
add_test(NAME options_are_current COMMAND write_options --check WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

add_subdirectory(fuzz)

# The public API, through the shared library as its users see it.
flatgrad_test(api_test SOURCES api/*.cc LINK flatgrad::flatgrad TBB::tbb)
add_dependencies(api_test swish)
target_compile_definitions(api_test PRIVATE FLATGRAD_PLUGIN="$<TARGET_FILE:swish>"
                           FLATGRAD_LIBRARY="$<TARGET_FILE:flatgrad_shared>")
add_test(NAME exports_test COMMAND tests/api/exports.sh $<TARGET_FILE:flatgrad_shared>
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
foreach(binary flatgrad flatgrad_shared flatgrad_mpi _native)
  if(TARGET ${binary})
    add_test(NAME search_path_of_${binary} COMMAND tests/cli/search_path.sh $<TARGET_FILE:${binary}>
             WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  endif()
endforeach()
add_test(NAME sample_plugin WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
         COMMAND flatgrad check samples/plugin/swish.json --plugin $<TARGET_FILE:swish>)
if(FLATGRAD_BUILD_PYTHON)
  file(GLOB scripts CONFIGURE_DEPENDS api/*_test.py tools/*_test.py ../samples/python/*.py)
  foreach(script IN LISTS scripts)
    cmake_path(GET script STEM name)
    flatgrad_python_test(${name}.py ${script} ${PROJECT_SOURCE_DIR})
  endforeach()
endif()
flatgrad_python_test(manual_test ${CMAKE_CURRENT_SOURCE_DIR}/docs/manual.py ${PROJECT_SOURCE_DIR}
                     $<TARGET_FILE:flatgrad> $<TARGET_FILE:flatgrad_shared>)
flatgrad_python_test(report_page_test tests/runtime/debug/page_test.py ${PROJECT_SOURCE_DIR}
                     $<TARGET_FILE:flatgrad>)
if(TEST report_page_test) # It is skipped without Chromium, which `./dev test-report` installs.
  set_tests_properties(report_page_test PROPERTIES SKIP_RETURN_CODE 77)
endif()
add_subdirectory(releases)

foreach(name cuda_test backends_test gpu_test.py)
  if(TEST ${name})
    set_tests_properties(${name} PROPERTIES LABELS gpu)
    set_property(TEST ${name} APPEND PROPERTY
                 ENVIRONMENT FLATGRAD_KERNEL_CACHE=${PROJECT_BINARY_DIR}/kernels)
  endif()
endforeach()
