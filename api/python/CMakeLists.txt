# The package `flatgrad`. It is laid out in the build folder too, so that it can be imported there.
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "The Python module needs nanobind:\n"
                      "  ${Python_EXECUTABLE} -m pip install nanobind\n")
endif()

set(package ${PROJECT_BINARY_DIR}/bindings/python/flatgrad)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOMINSIZE NB_DOMAIN flatgrad
                    convert.cc custom_op.cc generate.cc gpu_array.cc layer.cc layer_graph.cc
                    module.cc recorded.cc tables.cc training.cc)
flatgrad_set_flags(_native fast)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(_native PRIVATE flatgrad_api dlpack::dlpack)
# It exports nothing of its own copy of the library, so that another copy may share the process.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed
                    LINKER:--gc-sections)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})

file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/flatgrad
     flatgrad/*.py flatgrad/torch/*.py flatgrad/*.pyi flatgrad/py.typed)
file(MAKE_DIRECTORY ${package}/torch)
foreach(name IN LISTS files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/flatgrad/${name} ${package}/${name} SYMBOLIC)
endforeach()

if(SKBUILD)
  install(TARGETS _native DESTINATION flatgrad)
  install(TARGETS flatgrad DESTINATION ${SKBUILD_SCRIPTS_DIR})
  if(TARGET flatgrad_mpi) # It goes where the command looks for it, above site-packages.
    install(TARGETS flatgrad_mpi DESTINATION ${SKBUILD_DATA_DIR}/${CMAKE_INSTALL_LIBDIR})
    flatgrad_search_path(flatgrad_mpi)
  endif()
  flatgrad_search_path(_native $ORIGIN/../../../../${CMAKE_INSTALL_LIBDIR})
else()
  flatgrad_search_path(_native ${PROJECT_BINARY_DIR})
endif()
