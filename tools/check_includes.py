"""Holds C and C++ files to the table of layers in docs/architecture.md.

usage: check_includes.py FILE...    from the root of the checkout
"""

import re
import sys
from pathlib import Path, PurePosixPath

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')
ROW = re.compile(r"\| (`[^|]+/`) \|[^|]*\|([^|]*)\|")
GENERATED = {"flatgrad/kept.h", "flatgrad/op_families.inc"}

Layers = dict[str, list[str]]  # What each folder may include, beside itself.


def read_layers(page: str) -> Layers:
    layers: Layers = {}
    for folders, allowed in ROW.findall(page.partition("## Layers")[2].partition("\n## ")[0]):
        for folder in re.findall("`(.+?)`", folders):
            layers[folder] = re.findall("`(.+?)`", allowed)
    return layers


def layer_of(path: str, layers: Layers) -> str:
    return max((folder for folder in layers if path.startswith(folder)), key=len, default="")


def may_include(layer: str, written: str, layers: Layers) -> bool:
    if ".." in written:
        return False
    if not written.startswith("flatgrad/") or written in GENERATED:
        return True
    header = written.removeprefix("flatgrad/")
    if "/" not in header:
        header = "include/" + written
    return layer_of(header, layers) in [layer, *layers[layer]] or any(
        PurePosixPath("/", header).match("/" + pattern) for pattern in layers[layer]
    )


def faults_in(path: str, text: str, layers: Layers) -> list[str]:
    layer = layer_of(path, layers)
    if not layer:
        return [f"{path}: its folder has no row in the table of layers"]
    return [
        f"{path}:{number}: {layer} may not include {found[1]}"
        for number, line in enumerate(text.splitlines(), 1)
        if (found := INCLUDE.match(line)) and not may_include(layer, found[1], layers)
    ]


def main(paths: list[str]) -> None:
    layers = read_layers(Path("docs/architecture.md").read_text("utf-8"))
    faults = [
        fault for path in paths for fault in faults_in(path, Path(path).read_text("utf-8"), layers)
    ]
    if faults:
        sys.exit("\n".join([*faults, "The layers are in docs/architecture.md."]))


if __name__ == "__main__":
    main(sys.argv[1:])
