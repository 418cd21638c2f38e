#!/bin/sh
# The built command, with --device cuda after each verb that takes it.
flatgrad=$(dirname "$0")/../../build/flatgrad
case $1 in
  run | grad | bench | train | check) exec "$flatgrad" "$@" --device cuda ;;
  *) exec "$flatgrad" "$@" ;;
esac
