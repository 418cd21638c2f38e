# find_package(flatgrad) gives flatgrad::flatgrad, which is the shared library, and flatgrad::static.
include(CMakeFindDependencyMacro)
find_dependency(absl)
find_dependency(dlpack)
include(${CMAKE_CURRENT_LIST_DIR}/flatgrad-targets.cmake)
