cmake_minimum_required(VERSION 3.25)
project(flatgrad VERSION 0.1.0 LANGUAGES C CXX)

option(FLATGRAD_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FLATGRAD_BUILD_BENCHMARKS "Offer the micro-benchmark targets" ${PROJECT_IS_TOP_LEVEL})
option(FLATGRAD_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(PkgConfig REQUIRED)
find_package(absl REQUIRED)
find_package(TBB REQUIRED)
find_package(hwy REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

include(cmake/targets.cmake)

add_subdirectory(graph)
add_subdirectory(ops)
if(FLATGRAD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
