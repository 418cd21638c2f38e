"""Makes a wheel that needs only Python of one that needs the system's libraries.

usage: finish_wheel.py WHEEL FOLDER [PACKAGE...]

auditwheel copies the libraries in. Their notices join them, with those of nanobind and of the
further Debian packages, whose code is compiled in. It prints the new wheel's path.
"""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# As auditwheel's own, but the loader also finds the libraries where there is no /proc.
LAUNCHER = """#!python
import os
import sys
from importlib.util import find_spec

folder = os.path.dirname(find_spec("flatgrad").origin) + ".scripts"
os.execve(folder + "/flatgrad", sys.argv, os.environ | {"LD_ORIGIN_PATH": folder})
"""

INDEX = """This wheel holds code of the projects below, whose notices lie beside this file. Shared
libraries are separate files in flatgrad.libs, and may be replaced. Debian's archive has the source
of each of its packages, under the name and version that are given here.

"""


def run(*words: str | Path) -> str:
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def only(folder: Path, pattern: str) -> Path:
    (path,) = folder.glob(pattern)
    return path


def package_of(library: Path) -> str:
    """auditwheel puts a hash into each name. Its own bill of materials misses those from /lib."""
    name = re.sub(r"-[0-9a-f]{8}(?=\.)", "", library.name)
    return run("dpkg-query", "--search", f"*/{name}").partition(":")[0]


def add_notices(folder: Path, packages: set[str]) -> None:
    folder.mkdir(parents=True)
    lines = []
    for package in sorted(packages):
        notice = Path("/usr/share/doc", package, "copyright").read_text()
        (folder / f"{package}.txt").write_text(notice)
        # Debian keeps the common licences once, and its notices only point to them.
        for licence in Path("/usr/share/common-licenses").iterdir():
            if re.search(re.escape(str(licence)) + r"(?![-\w]|\.\d)", notice):
                shutil.copyfile(licence, folder / licence.name)
        form = "${Package}: source ${source:Package}, version ${source:Version}"
        lines.append(run("dpkg-query", "--show", f"--showformat={form}", package))
    nanobind = importlib.metadata.distribution("nanobind")
    notices = [file.read_text() for file in nanobind.files or [] if file.name == "LICENSE"]
    (folder / "nanobind.txt").write_text("\n".join(filter(None, notices)))
    header = Path(str(nanobind.locate_file("nanobind/ext/robin_map/include/tsl/robin_map.h")))
    (folder / "robin-map.txt").write_text(header.read_text().partition("#ifndef")[0])
    lines.append(f"nanobind: version {nanobind.version}, with its robin-map")
    (folder / "README.txt").write_text(INDEX + "\n".join(lines) + "\n")


def finish(wheel: Path, destination: Path, compiled_in: set[str], scratch: Path) -> Path:
    python = (sys.executable, "-m")
    # MPI must be the one whose mpirun starts the program, so it stays outside.
    run(*python, "auditwheel", "repair", "-z0", "--exclude", "libmpi*", "-w", scratch, wheel)
    run(*python, "wheel", "unpack", "--dest", scratch / "open", only(scratch, "*.whl"))
    root = only(scratch, "open/*")
    bundled = set(map(package_of, (root / "flatgrad.libs").iterdir()))
    add_notices(only(root, "*.dist-info") / "licenses/third-party", bundled | compiled_in)
    for module in list(root.glob("*.data/data/*/libflatgrad_mpi.so")):
        module.rename(root / "flatgrad.libs" / module.name)
    only(root, "*.data/scripts/flatgrad").write_text(LAUNCHER)
    (scratch / "done").mkdir()
    run(*python, "wheel", "pack", "--dest-dir", scratch / "done", root)
    done = only(scratch, "done/*.whl")
    destination.mkdir(parents=True, exist_ok=True)
    return Path(shutil.move(done, destination / done.name))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(finish(Path(sys.argv[1]), Path(sys.argv[2]), set(sys.argv[3:]), Path(temporary)))
