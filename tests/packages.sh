#!/usr/bin/env bash
# Uses flatgrad as others get it, from a folder outside the checkout. `./dev test-packages` runs
# this after the main build, whose objects ccache then supplies to every build here.
#
#   tests/packages.sh [installed] [subdirectory] [trimmed] [missing] [wheel] [bare] [git]
#
# PYTHON names the interpreter. PyTorch, onnx and onnxruntime are installed unless it has them.
set -euo pipefail
CHECKOUT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
OUTSIDE=$(mktemp -d)
readonly CHECKOUT OUTSIDE
trap 'rm -rf "$OUTSIDE"' EXIT
cd "$OUTSIDE"
cp -r "$CHECKOUT/samples" .

# ccache only knows a compilation again if its paths, relative to these, and its flags are the same.
export CCACHE_BASEDIR=$CHECKOUT CMAKE_CXX_COMPILER_LAUNCHER=ccache CXX=c++ CMAKE_GENERATOR=Ninja
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
CMAKE_ARGS=-D$(grep FLATGRAD_WERROR: "$CHECKOUT/build/CMakeCache.txt")
export CMAKE_ARGS

quietly() {
  "$@" >"$OUTSIDE/log" 2>&1 || { cat "$OUTSIDE/log" >&2 && return 1; }
}

stripped_bytes() { strip -o "$OUTSIDE/stripped" "$1" && stat -c %s "$OUTSIDE/stripped"; }

at_most() { # WHAT BYTES LIMIT
  echo "$1: $2 bytes, of at most $3"
  (($2 <= $3))
}

show_system_libraries() {
  ldd "$1" | awk '$3 ~ /^\// && $1 !~ /^lib(c|m|stdc\+\+|gcc_s)\.so/ {print $3}' | xargs stat -L -c %s |
    awk '{sum += $1} END {print "  it loads " NR " libraries beyond the C and C++ runtimes: " sum " bytes"}'
}

build_samples() { # FOLDER TARGET CMAKE_OPTION...
  quietly cmake -S samples -B "$1" "${@:3}"
  quietly cmake --build "$1" --target "$2"
  quietly ctest --test-dir "$1" --output-on-failure --no-tests=error -R "${2#all}."'*'
}

installed() {
  quietly cmake --install "$CHECKOUT/build" --prefix elsewhere
  mv elsewhere prefix
  local library
  library=$(find "$PWD/prefix" -name libflatgrad.so)
  build_samples shared all -DCMAKE_PREFIX_PATH="$PWD/prefix"
  build_samples static sample_cpp_run -DCMAKE_PREFIX_PATH="$PWD/prefix" \
    -DFLATGRAD_SAMPLE_LIBRARY=flatgrad::static
  [[ $(ldd static/sample_cpp_run) != *libflatgrad* ]]
  quietly prefix/bin/flatgrad check samples/plugin/swish.json --plugin shared/libswish.so

  local -x PKG_CONFIG_PATH=${library%/*}/pkgconfig
  local -a shared_flags static_flags
  read -ra shared_flags <<<"$(pkg-config --cflags --libs flatgrad)"
  read -ra static_flags <<<"$(pkg-config --cflags --libs --static flatgrad)"
  local compile=(cc -std=c99 -Wall -Wextra -Werror -pedantic samples/c/train.c)
  "${compile[@]}" "${shared_flags[@]}" -lm -o c_shared
  "${compile[@]}" "${static_flags[@]/#-lflatgrad/-l:libflatgrad.a}" -o c_static
  (cd samples && LD_LIBRARY_PATH=${library%/*} quietly ../c_shared && quietly ../c_static)

  local library_bytes
  library_bytes=$(stripped_bytes "$library")
  at_most "the library" "$library_bytes" 12000000
  show_system_libraries "$library"
  at_most "what the command adds" $(($(stripped_bytes prefix/bin/flatgrad) - library_bytes)) 2000000
  show_system_libraries prefix/bin/flatgrad
}

subdirectory() {
  mkdir parent
  cat >parent/CMakeLists.txt <<TEXT
cmake_minimum_required(VERSION 3.25)
project(parent CXX)
add_subdirectory("$CHECKOUT" "$CHECKOUT/build-subdirectory")
add_executable(run ../samples/cpp/run.cc)
target_link_libraries(run PRIVATE flatgrad::static)
TEXT
  quietly cmake -S parent -B parent/build -DCMAKE_BUILD_TYPE=Release "$CMAKE_ARGS" \
    "-DCMAKE_PROJECT_flatgrad_INCLUDE=$CHECKOUT/tests/share_ccache.cmake"
  quietly cmake --build parent/build --target run
  (cd samples && quietly ../parent/build/run)
}

trimmed() {
  local build=$CHECKOUT/build-trimmed
  quietly cmake -S "$CHECKOUT" -B "$build" "$CMAKE_ARGS" -DFLATGRAD_KEEP=samples/fashion_mnist.json
  quietly cmake --build "$build"
  quietly cmake --install "$build" --prefix small
  local library name
  library=$(find "$PWD/small" -name libflatgrad.so)
  local -a flags
  read -ra flags <<<"$(PKG_CONFIG_PATH=${library%/*}/pkgconfig pkg-config --libs --static flatgrad)"
  c++ -std=c++20 -Ismall/include -c "$CHECKOUT/tests/api/trimmed/main.cc" -o trimmed_test.o
  for name in libflatgrad.{so,a}; do
    c++ trimmed_test.o "${flags[@]/#-lflatgrad/-l:$name}" "-Wl,-rpath,${library%/*}" -o trimmed_test
    ./trimmed_test samples/fashion_mnist.json
  done
  at_most "the library trimmed to the demo" "$(stripped_bytes "$library")" 2800000
  show_system_libraries "$library"
  [[ $(ldd "$library") != *@(protobuf|zip|jpeg|png|csv|utf8proc|pcre2)* ]]
}

missing() {
  if cmake -S "$CHECKOUT" -B lacking -DCMAKE_DISABLE_FIND_PACKAGE_{TBB,hwy}=ON >said 2>&1; then
    return 1
  fi
  grep 'apt-get install libtbb-dev libhwy-dev$' said
}

# Runs the main job in a virtual environment that has the package.
use_package() {
  quietly "$1/bin/python" samples/python/run_and_train.py
  quietly "$1/bin/python" samples/python/custom_op.py
  quietly "$1/bin/flatgrad" inspect samples/line.json
  [[ $(find "$1" -path '*/flatgrad/py.typed') && $(find "$1" -path '*/flatgrad/_native.pyi') ]]
}

build_wheel() {
  quietly "$CHECKOUT/dev" wheel || return
  echo "$CHECKOUT/$(tail -1 "$OUTSIDE/log")"
}

wheel() {
  "${PYTHON:-python3}" -m venv --system-site-packages with_torch
  local python=with_torch/bin/python file
  file=$(build_wheel)
  quietly $python -m pip install "$file" torch onnx onnxruntime pandas
  echo "the wheel: $(stat -c %s "$file") bytes"
  use_package with_torch
  quietly $python samples/pytorch/autograd_function.py .
  if with_torch/bin/flatgrad check checked.fg -i inputs.npz >said; then return 1; fi
  grep -q sample::Mish said
  quietly $python "$CHECKOUT/tests/api/import_orders.py"
  quietly $python "$CHECKOUT/tests/api/tables_test.py"
  quietly $python -m unittest discover "$CHECKOUT/tests/api" 'torch_*_test.py'
}

# The root has Debian's Python, and the C++ runtime that manylinux promises and NumPy needs too. It
# has no shell and no /proc.
bare() {
  local file
  file=$(PYTHON=/usr/bin/python3 build_wheel)
  quietly mmdebstrap --mode=chrootless --variant=extract --include=python3,libstdc++6 bookworm root
  quietly /usr/bin/python3 -m venv outside
  quietly outside/bin/pip download --dest root/wheels pip "$file"
  cp -r samples root/
  inside() { quietly env -i HOME=/tmp "$(command -v unshare)" --map-root-user --root=root "$@"; }
  inside /usr/bin/python3 -m venv --without-pip /env
  inside /env/bin/python "/wheels/$(basename root/wheels/pip-*.whl)/pip" install --no-index \
    --find-links /wheels flatgrad
  inside /env/bin/python samples/python/run_and_train.py
  printf 'size,kind\n1,small\n2,small\n8,large\n9,large\n' >root/sizes.csv
  inside /env/bin/flatgrad train --data sizes.csv -o sizes.fg
  inside /env/bin/flatgrad eval sizes.fg --data sizes.csv
  grep 'accuracy  100' log

  local -r packages=$(echo root/env/lib/python3*/site-packages)
  local library name notices
  notices=$(echo "$packages"/flatgrad-*.dist-info/licenses/third-party)
  for library in "$packages"/flatgrad.libs/*-*; do
    name=$(basename "$library" | sed -E 's/-[0-9a-f]{8}//; s/\.so.*/.so/')
    [[ $name != lib@(cu|nv|mpi)* ]]
    name=$(dpkg-query --search "/usr/lib/*/$name.*" "/lib/*/$name.*" 2>/dev/null | head -1 || true)
    [[ -s $notices/${name%%:*}.txt ]]
  done
}

git() {
  "${PYTHON:-python3}" -m venv new
  CCACHE_BASEDIR=$OUTSIDE TMPDIR=$OUTSIDE quietly new/bin/pip install "git+file://$CHECKOUT"
  use_package new
}

(($#)) || set -- installed subdirectory trimmed missing wheel bare git
for step; do
  echo "== $step"
  "$step"
done
echo "All passed."
