# What every flatgrad target shares: the include root and the compiler's flags.

# An include's path starts at the checkout's root, or here for a header that the build writes.
set(FLATGRAD_GENERATED ${PROJECT_BINARY_DIR}/generated)

if(FLATGRAD_KEEP) # The compiler then sees the whole library, and drops all that nothing reaches.
  set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)
  add_compile_definitions(FLATGRAD_TRIMMED)
endif()

# How a release build optimises each kind of code.
set(FLATGRAD_LEVEL_kernel -O3)  # Loops that must be vectorised.
set(FLATGRAD_LEVEL_fast -O2)    # Other loops over bytes or elements.
set(FLATGRAD_LEVEL_lean -O2)    # Work for each call, row or line of a program.
set(FLATGRAD_LEVEL_small -Os)   # Work for each graph or run.
set(FLATGRAD_LEVEL_test -O0)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Inlining only tiny functions, with no padding or cold parts, makes code a quarter smaller.
  list(APPEND FLATGRAD_LEVEL_lean --param=max-inline-insns-single=12 --param=max-inline-insns-auto=6
       -fno-reorder-blocks-and-partition -freorder-blocks-algorithm=simple
       -fno-align-functions -fno-align-jumps -fno-align-labels)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64") # Or it copies with `rep movsb`, which is slow to start.
    list(APPEND FLATGRAD_LEVEL_small -mstringop-strategy=libcall)
  endif()
endif()

function(flatgrad_set_flags target level)
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${FLATGRAD_GENERATED})
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wshadow -Wno-missing-field-initializers -Wno-psabi
    # GCC 12 takes every copy of an empty absl::InlinedVector for a read of uninitialised memory.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>
    # Clang warns of a call inside libstdc++ 12's own stable_sort.
    $<$<CXX_COMPILER_ID:Clang>:-Wno-error=deprecated-declarations>
    # Up to 512 MB, GCC then spends no time on collecting its garbage, which helps large files.
    $<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=524288>
    $<$<BOOL:${FLATGRAD_WERROR}>:-Werror>
    # A contraction that the compiler chooses would make bits depend on inlining.
    -ffp-contract=off -fno-math-errno -fPIC
    # The linker can then drop each function that nothing names.
    -ffunction-sections -fdata-sections $<$<COMPILE_LANGUAGE:CXX>:-fvisibility-inlines-hidden>
    "$<$<CONFIG:Release>:${FLATGRAD_LEVEL_${level}}>")
  if(FLATGRAD_SANITIZE)
    flatgrad_sanitize(${target} ${level})
  endif()
endfunction()

# Parsing these is two fifths of the time that a file takes, so each level precompiles them once.
# Every file pays for the templates that these use, so a header that few need does not belong here.
set(FLATGRAD_COMMON_HEADERS
  <algorithm> <cmath> <deque> <functional> <map> <memory> <optional> <variant>
  <absl/container/flat_hash_map.h> <absl/container/flat_hash_set.h>
  <absl/container/inlined_vector.h> <absl/functional/function_ref.h> <absl/status/statusor.h>
  <absl/strings/match.h> <absl/strings/str_cat.h> <absl/strings/str_join.h>)

# flatgrad_configure(TARGET LEVEL [HEADER...]): the headers are heavy ones that most of its files
# include.
function(flatgrad_configure target level)
  flatgrad_set_flags(${target} ${level})
  if(FLATGRAD_SANITIZE)
    return()
  elseif(ARGN)
    target_precompile_headers(${target} PRIVATE ${FLATGRAD_COMMON_HEADERS} ${ARGN})
    return()
  endif()
  set(headers flatgrad_headers_${level})
  if(NOT TARGET ${headers})
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cc CONTENT "")
    add_library(${headers} OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/empty.cc)
    flatgrad_set_flags(${headers} ${level})
    target_link_libraries(${headers} PRIVATE absl::base)
    target_precompile_headers(${headers} PRIVATE ${FLATGRAD_COMMON_HEADERS})
    if(level STREQUAL "test")
      target_link_libraries(${headers} PRIVATE GTest::gmock)
      target_precompile_headers(${headers} PRIVATE <gmock/gmock.h> <gtest/gtest.h> <random>)
    endif()
  endif()
  target_precompile_headers(${target} REUSE_FROM ${headers})
endfunction()

# flatgrad_raise(ROOM LEVEL STEM...): compiles those sources of the room at another level.
function(flatgrad_raise room level)
  get_target_property(folder flatgrad_${room} SOURCE_DIR)
  foreach(stem IN LISTS ARGN)
    if(NOT EXISTS ${folder}/${stem}.cc)
      message(FATAL_ERROR "${folder} has no ${stem}.cc")
    endif()
    set_source_files_properties(${folder}/${stem}.cc TARGET_DIRECTORY flatgrad_${room} PROPERTIES
      COMPILE_OPTIONS "$<$<CONFIG:Release>:${FLATGRAD_LEVEL_${level}}>" SKIP_PRECOMPILE_HEADERS ON)
  endforeach()
endfunction()

# flatgrad_room(NAME LEVEL FOLDER... [ON ROOM...] [USES LIBRARY...] [PRECOMPILE HEADER...]
# [LEAN STEM...]): the static library flatgrad_NAME, of the sources in those folders, which stands on
# those rooms. LEAN names the sources of a small room that work for each call or row.
function(flatgrad_room name level)
  cmake_parse_arguments(ARG "" "" "ON;USES;PRECOMPILE;LEAN" ${ARGN})
  list(TRANSFORM ARG_UNPARSED_ARGUMENTS APPEND /*.cc OUTPUT_VARIABLE globs)
  file(GLOB sources CONFIGURE_DEPENDS ${globs})
  add_library(flatgrad_${name} STATIC ${sources})
  # A trimmed library is compiled for size, but for the rooms with loops over data.
  if(FLATGRAD_KEEP AND NOT name MATCHES "^(kernels|tables|pictures)$")
    set(level small)
  elseif(NOT FLATGRAD_KEEP)
    flatgrad_raise(${name} lean ${ARG_LEAN})
  endif()
  flatgrad_configure(flatgrad_${name} ${level} ${ARG_PRECOMPILE})
  list(TRANSFORM ARG_ON PREPEND flatgrad_)
  target_link_libraries(flatgrad_${name} PUBLIC ${ARG_ON} PRIVATE ${ARG_USES})
endfunction()

# flatgrad_camel_case(some_name VARIABLE): sets the variable to SomeName.
function(flatgrad_camel_case stem variable)
  string(REPLACE "_" ";" words ${stem})
  set(name "")
  foreach(word IN LISTS words)
    string(SUBSTRING ${word} 0 1 first)
    string(SUBSTRING ${word} 1 -1 rest)
    string(TOUPPER ${first} first)
    string(APPEND name ${first}${rest})
  endforeach()
  set(${variable} ${name} PARENT_SCOPE)
endfunction()

# flatgrad_list(OUTPUT FOLDER): writes a row FLATGRAD_ENTRY(some_name, SomeName) for each source
# some_name.cc in the folder, so that adding a file is all it takes.
function(flatgrad_list output folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  set(rows "")
  foreach(path IN LISTS sources)
    cmake_path(GET path STEM stem)
    flatgrad_camel_case(${stem} name)
    string(APPEND rows "FLATGRAD_ENTRY(${stem}, ${name})\n")
  endforeach()
  file(CONFIGURE OUTPUT ${FLATGRAD_GENERATED}/${output} CONTENT "${rows}")
endfunction()

# flatgrad_search_path(TARGET [FOLDER...]): where a target that is installed finds the MPI module,
# in the build folder too. To leave room for changing the path while it installs, CMake would pad it
# with empty entries, each of which the loader takes for the working folder.
function(flatgrad_search_path target)
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${ARGN})
  set_target_properties(${target} PROPERTIES
                        BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
endfunction()
