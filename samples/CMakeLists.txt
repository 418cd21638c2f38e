# The samples, as a user's project builds them. On its own, this finds an installed flatgrad.
cmake_minimum_required(VERSION 3.25)
project(flatgrad_samples LANGUAGES C CXX)

if(NOT TARGET flatgrad::flatgrad)
  find_package(flatgrad 1.1 REQUIRED)
endif()
set(FLATGRAD_SAMPLE_LIBRARY flatgrad::flatgrad CACHE STRING "Or flatgrad::static")
set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
add_compile_options(-Wall -Wextra -Wpedantic -Wno-missing-field-initializers)
# GCC 12 takes a copy of a short absl::InlinedVector for a read of uninitialised memory.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>
                    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
enable_testing()

# Each one checks its own results, and runs in this folder.
file(GLOB programs CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} cpp/*.cc c/*.c)
foreach(source IN LISTS programs)
  string(REGEX REPLACE "(.*)/(.*)\\..*" "sample_\\1_\\2" name ${source})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${FLATGRAD_SAMPLE_LIBRARY} m)
  add_test(NAME ${name} COMMAND ${name} ${PROJECT_BINARY_DIR}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()

# A plugin needs the header, and not the library.
add_library(swish MODULE plugin/swish.c)
target_include_directories(swish PRIVATE
  $<TARGET_PROPERTY:flatgrad::flatgrad,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(swish PRIVATE m)
