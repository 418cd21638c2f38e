# Finds the system's libraries. If any are missing, one error names the packages to install.

set(CMAKE_FIND_PACKAGE_TARGETS_GLOBAL ON)
set(flatgrad_missing "")

# flatgrad_need(CONDITION PACKAGE...): notes Debian's packages unless the condition holds.
macro(flatgrad_need condition)
  if(NOT (${condition}))
    list(APPEND flatgrad_missing ${ARGN})
  endif()
endmacro()

macro(flatgrad_find name)
  find_package(${name} QUIET)
  flatgrad_need(${name}_FOUND ${ARGN})
endmacro()

# The same through pkg-config, as the target PkgConfig::NAME.
macro(flatgrad_find_module name module)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(${name} QUIET IMPORTED_TARGET GLOBAL ${module})
  endif()
  flatgrad_need(${name}_FOUND ${ARGN})
endmacro()

flatgrad_find(PkgConfig pkg-config)
flatgrad_find(absl libabsl-dev)
flatgrad_find(FlatBuffers libflatbuffers-dev)
flatgrad_need("TARGET;flatbuffers::flatc" flatbuffers-compiler flatbuffers-compiler-dev)
flatgrad_find(TBB libtbb-dev)
flatgrad_find(hwy libhwy-dev)
flatgrad_find_module(xxhash libxxhash libxxhash-dev)
flatgrad_find(dlpack libdlpack-dev)
find_library(lapack_LIBRARY lapack_pic)
flatgrad_need(lapack_LIBRARY liblapack-dev)

flatgrad_find(nlohmann_json nlohmann-json3-dev)
flatgrad_find(Protobuf libprotobuf-dev)
if(Protobuf_FOUND) # ONNX's targets refer to protobuf's.
  find_package(ONNX QUIET)
endif()
flatgrad_need(ONNX_FOUND libonnx-dev)
flatgrad_find_module(libdeflate libdeflate libdeflate-dev)
flatgrad_find_module(libzip libzip libzip-dev)
flatgrad_find_module(libexif libexif libexif-dev)
flatgrad_find_module(libjpeg libjpeg libjpeg-dev)
flatgrad_find_module(libpng libpng libpng-dev)
flatgrad_find_module(libutf8proc libutf8proc libutf8proc-dev)
flatgrad_find_module(libpcre2 libpcre2-8 libpcre2-dev)
find_library(libcsv_LIBRARY csv)
flatgrad_need(libcsv_LIBRARY libcsv-dev)

if(FLATGRAD_BUILD_COMMAND)
  flatgrad_find(CLI11 libcli11-dev)
endif()
if(FLATGRAD_BUILD_PYTHON)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
  flatgrad_need(Python_FOUND python3-dev)
endif()
if(FLATGRAD_BUILD_TESTS)
  find_package(GTest QUIET)
  flatgrad_need("TARGET;GTest::gmock" libgtest-dev libgmock-dev)
endif()

if(flatgrad_missing)
  list(JOIN flatgrad_missing " " packages)
  message(FATAL_ERROR "flatgrad needs system libraries that are not installed. On Debian or Ubuntu:\n"
                      "  sudo apt-get install ${packages}\n")
endif()
