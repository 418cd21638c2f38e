# The two libraries that others link to, flatgrad::flatgrad and flatgrad::static. Both are made of
# the objects of the internal libraries, which the command and the Python module use too.

# Sets `libraries` to `roots` and the internal libraries below them, and `system_libraries`
# to the files and flags that they link to.
function(flatgrad_gather roots)
  set(waiting ${roots})
  set(libraries "")
  while(waiting)
    list(POP_FRONT waiting item)
    string(REGEX REPLACE "^\\$<LINK_ONLY:(.*)>$" "\\1" item "${item}")
    if(item IN_LIST seen)
      continue()
    endif()
    list(APPEND seen ${item})
    if(NOT TARGET ${item})
      if(item MATCHES "^[-/]")
        list(APPEND system_libraries ${item})
      elseif(item MATCHES "^[A-Za-z0-9_+]+$")
        list(APPEND system_libraries -l${item})
      endif()
      continue()
    endif()
    get_target_property(imported ${item} IMPORTED)
    get_target_property(type ${item} TYPE)
    if(NOT imported)
      list(APPEND libraries ${item})
    elseif(NOT type STREQUAL "INTERFACE_LIBRARY")
      get_target_property(file ${item} LOCATION)
      list(APPEND system_libraries ${file})
    endif()
    get_target_property(below ${item} INTERFACE_LINK_LIBRARIES)
    if(below)
      list(APPEND waiting ${below})
    endif()
  endwhile()
  return(PROPAGATE libraries system_libraries)
endfunction()

block(PROPAGATE flatgrad_system_libraries)
  flatgrad_gather(flatgrad_api)
  # A C program's linker does not add the last two by itself.
  set(flatgrad_system_libraries -Wl,--as-needed ${system_libraries} -lstdc++ -lm)
  if(FLATGRAD_KEEP)
    flatgrad_add_trimmed("${libraries}")
  else()
    list(TRANSFORM libraries REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
    add_library(flatgrad_shared SHARED ${objects} ${FLATGRAD_LAPACK_OBJECT})
    add_library(flatgrad_static STATIC ${objects} ${FLATGRAD_LAPACK_OBJECT})
  endif()
endblock()

set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(flatgrad_shared PRIVATE
  LINKER:--version-script=${exports} LINKER:--gc-sections LINKER:-z,pack-relative-relocs
  # The program brings the sanitizers' runtime.
  $<$<NOT:$<BOOL:${FLATGRAD_SANITIZE}>>:LINKER:--no-undefined>)
set_target_properties(flatgrad_shared PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${exports}
  EXPORT_NAME flatgrad)
flatgrad_search_path(flatgrad_shared $ORIGIN)
set_target_properties(flatgrad_static PROPERTIES EXPORT_NAME static)

foreach(library flatgrad_shared flatgrad_static)
  set_target_properties(${library} PROPERTIES
    OUTPUT_NAME flatgrad LINKER_LANGUAGE CXX
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  target_include_directories(${library} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_compile_features(${library} INTERFACE cxx_std_20)
  target_link_libraries(${library} INTERFACE
    absl::inlined_vector absl::span absl::statusor dlpack::dlpack
    PRIVATE ${flatgrad_system_libraries})
endforeach()
add_library(flatgrad::flatgrad ALIAS flatgrad_shared)
add_library(flatgrad::static ALIAS flatgrad_static)
