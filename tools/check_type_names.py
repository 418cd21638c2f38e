"""Finds types that two C++ files define under one name, in one namespace.

usage: check_type_names.py FILE...

No compiler sees both, and the linker then silently gives them one destructor.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

NAMESPACE = re.compile(r"namespace ([\w:]*) ?\{$")
TYPE = re.compile(r"(?:struct|class|union) (?:\S+ )??(\w+)(?: final)?(?: : | \{)")


def types_in(text: str) -> Iterator[str]:
    """Relies on clang-format, which indents all but a namespace's own members."""
    namespaces: list[str] = []
    for line in text.splitlines():
        if opened := NAMESPACE.match(line):
            namespaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif namespaces and all(namespaces) and (found := TYPE.match(line)):
            yield "::".join([*namespaces, found[1]])


def main(paths: list[str]) -> None:
    homes: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        for name in types_in(Path(path).read_text("utf-8")):
            homes[name].add(path)
    faults = [
        f"{name} is defined in {' and '.join(sorted(files))}"
        for name, files in homes.items()
        if len(files) > 1
    ]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main(sys.argv[1:])
