#!/bin/sh
# Fails if any of the given binaries would look for libraries in the working folder, as the loader
# does for an entry of its search path that is empty or relative.
for file; do
  listing=$(readelf --dynamic "$file") || exit 1
  if echo "$listing" | sed -n 's/.*R\(UN\)\?PATH.*\[\(.*\)\]/\2/p' | tr : '\n' | grep -qv '^[/$]'; then
    echo "$file: its search path holds the working folder"
    exit 1
  fi
done
