# For packages.sh. The compiler of a subproject runs in the parent's build folder, where ccache would
# see other relative paths than in the main build, and compile everything again.
set(CMAKE_CXX_COMPILER_LAUNCHER env -C ${PROJECT_BINARY_DIR} ccache)
