#!/usr/bin/env bash
# A script of version 1 of the command. Its arguments are the command and the plugin.
set -euxo pipefail
readonly FLATGRAD=$1 PLUGIN=$2 KEPT=$PWD
cd "$(mktemp -d)"
trap 'rm -r "$PWD"' EXIT

exits_with() {
  local status=0
  "$FLATGRAD" "${@:2}" >said || status=$?
  ((status == $1))
}
has_fields() { for field in "${@:2}"; do grep -q "\"$field\":" "$1"; done; }

exits_with 0 train "$KEPT/network.json" --data "$KEPT/table.csv" --epochs 20 --batch 8 --lr 0.05 \
  --optimizer adam --seed 1 --no-shuffle --validation-split 0.25 --checkpoint run \
  --metrics metrics --threads 1 -o trained.fg
has_fields metrics epoch step loss validation_loss accuracy lr seconds
exits_with 0 convert trained.fg trained.json
exits_with 0 inspect trained.json
exits_with 0 run trained.json -i "$KEPT/table.csv" -o answers.csv
sed -n 2p answers.csv | grep -q low
sed -n 3p answers.csv | grep -q high
exits_with 0 grad trained.fg -i "$KEPT/table.csv" --loss loss --wrt 'w*' -o gradients.npz
exits_with 0 bench trained.fg -i "$KEPT/table.csv" --grad --loss loss --seconds 0 --json
has_fields said median_ms first_result_ms calls fastest_ms
exits_with 0 ops matmul --json
has_fields said name synonyms doc inputs outputs attrs dtypes partner optional many type required default

cat >root.json <<'JSON'
{"parameters": [{"name": "x", "dtype": "float32", "shape": [2], "values": [4, 0]}],
 "nodes": [{"op": "kept::power", "inputs": ["x"], "outputs": ["y"], "attrs": {"exponent": 0.5}}],
 "outputs": ["y"]}
JSON
exits_with 0 grad root.json --plugin "$PLUGIN" --emit gradients.fg
exits_with 1 check root.json --plugin "$PLUGIN" --json
has_fields said faults warnings node op kind pass message verdicts right wrong at_kink cannot_tell
exits_with 2 run root.json -o never.npz
[[ ! -e never.npz ]]
