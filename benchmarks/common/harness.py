"""What every benchmark shares: its options, running and timing, and printing its table.

A benchmark is a function from a Bench to a Table. It starts in an empty folder of its own.
"""

import contextlib
import fnmatch
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"

Arrays = dict[str, np.ndarray]
Json = dict[str, Any]
Table = Iterator[list[Any] | str]  # Rows, of which the first is the head, and paragraphs.


def print_table(table: Table) -> None:
    starts = True
    for item in table:
        if isinstance(item, str):
            print(f"\n{item}", flush=True)
        else:
            line = f"| {' | '.join(map(str, item))} |"
            print(f"\n{line}\n{'| --- ' * len(item)}|" if starts else line, flush=True)
        starts = isinstance(item, str)


@dataclass(frozen=True)
class Finished:
    out: str
    err: str
    seconds: float
    cpu_seconds: float
    mib: float  # Resident at the peak.


def run(*parts: object, exits: Container[int] = (0,)) -> Finished:
    """Runs a command. A string is split at its spaces, and a list's words are kept whole."""
    words: list[str] = []
    for part in parts:
        split = part.split() if isinstance(part, str) else part
        words += map(str, split if isinstance(split, list) else [split])
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    # Through GNU time, since a child of this process would start with its resident size.
    command = ["/usr/bin/time", "--quiet", "--format=\n%M", *words]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    err, kib = done.stderr.rstrip().rsplit("\n", 1)
    if done.returncode not in exits:
        raise RuntimeError(f"{words[0]} ended with {done.returncode}: {err or done.stdout[-999:]}")
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Finished(done.stdout, err, seconds, cpu_seconds, int(kib) / 1024)


def run_program(name: str, *flags: object) -> str:
    """Builds one of programs/, and gives what it prints."""
    run("cmake --build", BUILD, "--target", name)
    return run("env --chdir", ROOT, BUILD / "benchmarks" / name, *flags).out


def google_benchmarks(name: str, *flags: object) -> list[Json]:
    return json.loads(run_program(name, "--benchmark_format=json", *flags))["benchmarks"]


def repeated(flag: str, names: Iterable[str]) -> list[str]:
    return [word for name in names for word in (flag, name)]


def read_metrics(path: str) -> list[Json]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def own_mib(kind: str) -> float:
    """A figure of this process's memory, as /proc names it."""
    return int(Path("/proc/self/status").read_text().split(f"{kind}:")[1].split()[0]) / 1024


def median_ms(call: Callable[[], object], seconds: float, at_least: int = 10) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < at_least:
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def worst_error(got: Arrays, want: Arrays, floor: float = 0) -> float:
    """The largest relative L2 error of any array; NaN if any holds one.

    An error is relative to its array's norm, or to `floor` times the largest norm if that is more.
    """
    if misshapen := [name for name in want if got[name].shape != want[name].shape]:
        raise ValueError(f"{misshapen[0]} has the shape {got[misshapen[0]].shape}")
    norms = {name: float(np.linalg.norm(value)) for name, value in want.items()}
    least = floor * max(norms.values())
    return float(np.max([np.linalg.norm(got[k] - want[k]) / max(norms[k], least) for k in want]))


@dataclass(frozen=True)
class Bench:
    """The options of `./dev bench`, and the ways to call the command."""

    flatgrad: Path
    baseline: Path | None
    only: list[str] | None
    peers: list[str] | None
    seconds: float
    rounds: int
    models: Path | None
    work: Path
    failures: list[str] = field(default_factory=list)

    def expect(self, holds: bool, failure: str) -> None:
        """A failure lets the tables go on, and ends the run with status 1."""
        if not holds:
            self.failures.append(failure)

    def picked(self, names: Iterable[str]) -> list[str]:
        patterns = self.only or ["*"]
        return [name for name in names if any(fnmatch.fnmatch(name, each) for each in patterns)]

    def folder(self, name: str, write: Callable[[], object]) -> "contextlib.chdir[Path]":
        """Enters a folder that is kept between runs, which `write` fills on its first use."""
        folder = self.work / name
        if not (folder / ".written").exists():
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
                write()
            (folder / ".written").touch()
        return contextlib.chdir(folder)

    def run(self, *parts: object, exits: Container[int] = (0,)) -> Finished:
        return run(self.flatgrad, *parts, exits=exits)

    def arrays(self, *parts: object) -> Arrays:
        """What `run` or `grad` writes."""
        self.run(*parts, "-o result.npz")
        arrays = dict(np.load("result.npz"))
        Path("result.npz").unlink()
        return arrays

    def timing(self, *parts: object) -> Json:
        """The fields of `bench --json`, and the process's `seconds` and `mib`."""
        done = self.run("bench", *parts, "--json --seconds", self.seconds)
        return json.loads(done.out) | {"seconds": done.seconds, "mib": done.mib}
