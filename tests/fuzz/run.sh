#!/usr/bin/env bash
# usage: tests/fuzz/run.sh BUILD SECONDS TARGET...
# Fuzzes each built target for so much CPU time, from the root of the checkout. The seeds, the corpus
# that grows from them, the logs and the findings are all in BUILD/fuzz.
set -euo pipefail

readonly BUILD=$1 CPU_SECONDS=$2 WORK=$1/fuzz

# The files that the tests keep.
kept_seeds() {
  case $1 in
    fg) echo '*.fg' ;;
    json) echo '*.json' ;;
    checkpoint) echo '*.ckpt' ;;
    numpy) echo '*.np[yz]' ;;
    text) echo '*.tokenizer' ;;
    picture) echo '*.[jp][pn]g' ;;
    *) echo "*.$1" ;;
  esac
}

export FLATGRAD_FUZZ_SEEDS=$WORK/seeds # A target may add its own as it starts.
status=0
for target in "${@:3}"; do
  mkdir -p "$WORK"/{seeds,corpus}/"$target" "$WORK/findings"
  find tests samples -name "$(kept_seeds "$target")" -exec cp --backup=numbered -t "$WORK/seeds/$target" {} +
  log=$WORK/$target.log
  if prlimit --cpu="$CPU_SECONDS": "$BUILD/tests/fuzz/${target}_fuzzer" -timeout=60 -max_len=32768 \
    -entropic=0 -print_final_stats=1 -artifact_prefix="$WORK/findings/$target-" \
    "$WORK"/{corpus,seeds}/"$target" >"$log" 2>&1; then
    echo "$target: no finding in $(awk '/number_of_executed_units/ {print $2}' "$log") inputs"
  else
    tail -n 100 "$log" >&2
    echo "$target: FAILED; see $log" >&2
    status=1
  fi
done
exit $status
