#!/usr/bin/env bash
# Trains a network on Debian's Fashion-MNIST, saves it, loads it again and predicts with it.
set -euo pipefail

if (($# != 2)); then
  echo "usage: $0 FLATGRAD FOLDER   (./dev demo runs this)" >&2
  exit 2
fi
readonly FLATGRAD=$1 FOLDER=$2
readonly DATA=/usr/share/datasets/fashion-mnist
readonly PICTURES=$DATA/t10k-images-idx3-ubyte.gz LABELS=$DATA/t10k-labels-idx1-ubyte.gz
mkdir -p "$FOLDER"

show() {
  printf '\n$ %s\n' "$*"
  "$@"
}

show "$FLATGRAD" train "$(dirname "$0")/fashion_mnist.json" \
  --data pictures=$DATA/train-images-idx3-ubyte.gz --data labels=$DATA/train-labels-idx1-ubyte.gz \
  --validate pictures=$PICTURES --validate labels=$LABELS \
  --epochs 5 --batch 128 --optimizer adam --lr 0.001 \
  --metrics "$FOLDER/metrics.jsonl" --report "$FOLDER/losses.html" -o "$FOLDER/fashion_mnist.fg"
tail -n 1 "$FOLDER/metrics.jsonl" |
  LC_ALL=C awk -F '"accuracy": ' '{ printf "\nTest accuracy: %.2f%%\n", 100 * $2 }'

show "$FLATGRAD" run "$FOLDER/fashion_mnist.fg" -i pictures=$PICTURES -i labels=$LABELS \
  --output predicted --output labels
echo
echo "Those are the saved model's classes for the 10,000 test pictures, and the right ones:"
echo "0 T-shirt, 1 trousers, 2 pullover, 3 dress, 4 coat, 5 sandal, 6 shirt, 7 sneaker, 8 bag, 9 boot."
echo "$FOLDER/losses.html plots the training."
