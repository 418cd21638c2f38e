# One build under ASan and UBSan serves both the tests and the fuzzers. It wants Clang, and the build
# type None, which leaves assertions on.

add_link_options(-fsanitize=address,undefined)

# flatgrad_sanitize(TARGET LEVEL), with the level of flatgrad_configure.
function(flatgrad_sanitize target level)
  target_compile_definitions(${target} PRIVATE _GLIBCXX_ASSERTIONS)
  target_compile_options(${target} PRIVATE -fsanitize=address -gline-tables-only)
  if(level STREQUAL "test")
    return()
  endif()
  # ASan already finds what the checks of null and of object sizes would.
  target_compile_options(${target} PRIVATE -O1 -fsanitize=undefined -fno-sanitize-recover=all
                         -fno-sanitize=null,object-size,vptr,function)
  # A kernel's branches follow sizes and numbers, which would only distract a fuzzer.
  if(NOT level STREQUAL "kernel")
    target_compile_options(${target} PRIVATE -fsanitize=fuzzer-no-link)
  endif()
endfunction()
