#!/usr/bin/env python3
"""Check that cut and bit-flipped copies of good models get an answer or exit status 2.

Each copy goes through inspect, run and grad, under limits of time and memory. So do copies of the
model's .fg and JSON forms. A file inputs.npz beside a model is fed to it.
"""

import argparse
import io
import os
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

MEMORY_BYTES = 2_000_000 * 1024  # As `ulimit -v 2000000`.
CPU_SECONDS = 10  # Of all threads together, so a busy machine changes nothing.
STALLED_SECONDS = 300
END_BYTES = 8192  # A large file has its structure at the ends, and weights in between.
SMALL_NUMBER = re.compile(rb"[^\0]\0{7}|\xff{8}|(?<=[\[ ])\d+(?=[,\]}])")  # In binary, or JSON.


def set_limits() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(STALLED_SECONDS)


def call(*command: str | Path) -> tuple[int, float]:
    """Return the exit status, which is negative for a signal, and the CPU seconds."""
    before = os.times()
    done = subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, preexec_fn=set_limits
    )
    after = os.times()
    user = after.children_user - before.children_user
    return done.returncode, user + after.children_system - before.children_system


def place_to_flip(data: bytes, dice: random.Random) -> int:
    """Choose a byte: anywhere, near an end, or in what looks like a size or a count."""
    numbers = list(SMALL_NUMBER.finditer(data)) if dice.random() < 0.5 else []
    if numbers:
        return dice.randrange(*dice.choice(numbers).span())
    reach = dice.choice([len(data), min(len(data), END_BYTES)])
    return dice.randrange(-reach, reach)


def damaged(data: bytes, dice: random.Random) -> bytes:
    """Cut the data or flip up to three bits. Half the time, an archive's CRCs stay right."""
    if data.startswith(b"PK") and dice.random() < 0.5:
        packed = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(packed, "w") as new:
            victim = dice.choice(old.namelist())
            for name in old.namelist():
                entry = old.read(name)
                new.writestr(name, damaged(entry, dice) if name == victim else entry)
        return packed.getvalue()
    if not data or dice.random() < 0.1:
        return data[: dice.randint(0, len(data))]
    copy = bytearray(data)
    for _ in range(dice.choice([1, 1, 1, 2, 3])):
        copy[place_to_flip(data, dice)] ^= 1 << dice.randrange(8)
    return bytes(copy)


def verbs_for(program: Path, model: Path, scratch: Path) -> dict[str, list[str | Path]]:
    """Find flags with which the good model runs and, if it can be, is differentiated."""
    inputs, results = model.with_name("inputs.npz"), scratch / "results.npz"
    run: list[str | Path] = ["-i", inputs, "-o", results] if inputs.exists() else ["-o", results]
    if call(program, "run", model, *run)[0] != 0:
        return {}
    verbs: dict[str, list[str | Path]] = {"inspect": [], "run": run}
    with zipfile.ZipFile(results) as archive:
        outputs = [name.removesuffix(".npy") for name in archive.namelist()]
    for flags in (["--loss", name, *wrt] for name in outputs for wrt in ([], ["--wrt", "*"])):
        if call(program, "grad", model, *run, *flags)[0] == 0:
            return verbs | {"grad": [*run, *flags]}
    return verbs


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    longest: float = 0

    def add(self, status: int, seconds: float) -> bool:
        outcome = {0: "answers", 2: "refusals"}.get(status, "failures")
        self.counts[outcome] += 1
        self.longest = max(self.longest, seconds)
        return outcome != "failures"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the flatgrad command")
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--copies", type=int, default=20, help="of each form of each model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, default=Path("build/damaged"), help="for what fails")
    args = parser.parse_args()
    program = args.program.resolve()
    dice = random.Random(args.seed)
    tallies: dict[str, Tally] = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        copy = scratch / "copy"
        for number, model in enumerate(args.models):
            verbs = verbs_for(program, model, scratch)
            if not verbs:
                print(f"skipping {model}, which does not run as it is")
                continue
            forms = {".fg": scratch / "good.fg", ".json": scratch / "good.json"}
            for converted in forms.values():
                subprocess.run([program, "convert", model, converted], check=True)
            for suffix, form in (forms | {model.suffix: model}).items():
                good, tally = form.read_bytes(), tallies.setdefault(suffix, Tally())
                for trial in range(args.copies):
                    copy.write_bytes(damaged(good, dice))
                    tally.counts["copies"] += 1
                    for verb, flags in verbs.items():
                        status, seconds = call(program, verb, copy, *flags)
                        if not tally.add(status, seconds):
                            args.keep.mkdir(parents=True, exist_ok=True)
                            kept = args.keep / f"{args.seed}-{number}-{trial}{suffix}"
                            kept.write_bytes(copy.read_bytes())
                            print(f"status {status}:", verb, kept, *flags, flush=True)
    for suffix, tally in sorted(tallies.items()):
        kinds = ("copies", "answers", "refusals", "failures")
        counts = ", ".join(f"{tally.counts[kind]} {kind}" for kind in kinds)
        print(f"{suffix}: {counts}; the longest call took {tally.longest:.2f} s")
    return 1 if any(tally.counts["failures"] for tally in tallies.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
