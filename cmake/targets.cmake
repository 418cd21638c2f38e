# What every flatgrad target shares: the include root and the compiler's flags.

# An include reads "flatgrad/graph/tensor.h", whatever the checkout's folder is called.
set(FLATGRAD_INCLUDE_ROOT ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${FLATGRAD_INCLUDE_ROOT}/flatgrad)
foreach(folder graph ops runtime cli tests benchmarks)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${FLATGRAD_INCLUDE_ROOT}/flatgrad/${folder}
       SYMBOLIC)
endforeach()

# flatgrad_configure(TARGET LEVEL): LEVEL is the optimisation flag of a release build. Loops over
# data get -O3. Code that runs once for a graph gets less, which halves its build time and size.
function(flatgrad_configure target level)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${FLATGRAD_INCLUDE_ROOT}>)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wshadow -Wno-missing-field-initializers -Wno-psabi
    # GCC 12 takes every copy of an empty absl::InlinedVector for a read of uninitialised memory.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>
    $<$<BOOL:${FLATGRAD_WERROR}>:-Werror>
    # A contraction that the compiler chooses would make bits depend on inlining.
    -ffp-contract=off -fno-math-errno
    $<$<CONFIG:Release>:${level}>)
endfunction()

# flatgrad_library(NAME LEVEL GLOB...): a static library of the sources that the globs match.
function(flatgrad_library name level)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(${name} STATIC ${sources})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON
                        CXX_VISIBILITY_PRESET hidden)
  flatgrad_configure(${name} ${level})
endfunction()
