"""Holds C and C++ files to the table of rooms in docs/architecture.md.

usage: check_includes.py FILE...    from the root of the checkout
"""

import re
import sys
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

INCLUDE = re.compile(r'\s*#\s*(?:include|define HWY_TARGET_INCLUDE)\s*(?:"(.+?)"|<(flatgrad/.+?)>)')
ROW = re.compile(r"^\| `(\S+/)` \|[^|]*\|([^|]*)\|([^|]*)\|", re.MULTILINE)
LIBRARIES = ("absl/", "flatbuffers/", "hwy/", "onnx/")
BESIDE_THE_ROOMS = ("benchmarks/", "samples/", "tests/", "tools/")
KNOW_NO_DEVICE = ("graph/", "ops/", "runtime/transform/")
DEVICE_WORD = re.compile(r"highway|hwy|tbb|thread|(?<![a-z])(pre)?pack(ed|ing)", re.IGNORECASE)


@dataclass
class Place:
    path: str  # A folder, or the stem of a front door: a loose file beside folders.
    room: str
    may_include: tuple[str, ...]


def read_places(page: str) -> list[Place]:
    """Every place where a file may lie, lowest first."""
    return [
        Place(room + part, room, (room, *re.findall("`(.+?)`", allowed)))
        for room, parts, allowed in ROW.findall(page)
        for part in re.findall("`(.+?)`", parts) or [""]
    ]


def faults_of_table(places: list[Place]) -> list[str]:
    """Places that stand in one order can form no cycle, but the folders around them could."""
    paths = [place.path for place in places]
    around = {path[: end + 1] for path in paths for end in range(len(path) - 1) if path[end] == "/"}
    faults = [f"{folder} has loose files beside its folders" for folder in around & set(paths)]
    for folder in around:
        if sum(inside for inside, _ in groupby(path.startswith(folder) for path in paths)) > 1:
            faults.append(f"the parts of {folder} do not stand together")
    return faults


def rank_of(path: str, places: list[Place]) -> int | None:
    names = (path.rpartition("/")[0] + "/", path.rpartition(".")[0])
    return next((rank for rank, place in enumerate(places) if place.path in names), None)


def faults_in(path: str, text: str, places: list[Place]) -> list[str]:
    if path.startswith(BESIDE_THE_ROOMS):
        return []
    rank = rank_of(path, places)
    if rank is None:
        return [f"{path}: the table of rooms has no place for it"]
    faults = []
    for number, line in enumerate(text.splitlines(), 1):
        if path.startswith(KNOW_NO_DEVICE) and (word := DEVICE_WORD.search(line)):
            faults.append(f'{path}:{number}: "{word[0]}" is a matter for a back end')
        if not (found := INCLUDE.match(line)) or (found[1] or "").startswith(LIBRARIES):
            continue
        header = re.sub("^flatgrad/", "include/flatgrad/", found[1] or found[2])
        below = rank if header.endswith(".inc") else rank_of(header, places)  # A generated list.
        if below is None or below > rank or not header.startswith(places[rank].may_include):
            faults.append(f"{path}:{number}: {places[rank].path} may not include {header}")
    return faults


def main(paths: list[str]) -> None:
    places = read_places(Path("docs/architecture.md").read_text("utf-8"))
    faults = faults_of_table(places)
    for path in paths:
        faults += faults_in(path, Path(path).read_text("utf-8"), places)
    if faults:
        sys.exit("\n".join([*faults, "The table of rooms is in docs/architecture.md."]))


if __name__ == "__main__":
    main(sys.argv[1:])
