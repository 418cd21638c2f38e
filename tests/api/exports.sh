#!/usr/bin/env bash
# exports.sh LIBRARY: fails unless it exports each function of c_api.h, and else only what the C++
# headers mark FLATGRAD_API. It runs in the root of the checkout.
set -euo pipefail
exported=$(nm --dynamic --defined-only --demangle --without-symbol-versions --format=just-symbols "$1" |
  grep -v ^FLATGRAD_)

diff <(grep '^flatgrad_' <<<"$exported" | sort) \
  <(grep -oP '^FLATGRAD_API .*\Kflatgrad_\w+(?=\()' include/flatgrad/c_api.h |
    grep -v flatgrad_plugin_op | sort)

public=$(grep -hoP '^(class|struct) FLATGRAD_API \K\w+|^FLATGRAD_API absl::\S+ \K\w+' include/flatgrad/*.h)
! grep -vE "^flatgrad_|^flatgrad::(${public//$'\n'/|})(\(|\[|::~?\w+(\(|\[))" <<<"$exported"
