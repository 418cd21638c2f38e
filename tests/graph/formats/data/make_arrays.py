"""Write this folder's array files with NumPy and safetensors, as the readers' right answers."""

import gzip
import struct
import zipfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

HERE = Path(__file__).parent
DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
COUNTING = np.arange(24).reshape(2, 3, 4)

arrays = {dtype: COUNTING.astype(dtype) for dtype in DTYPES.split()}
save_file(arrays, HERE / "dtypes.safetensors", metadata={"format": "np"})
np.savez_compressed(HERE / "dtypes.npz", **arrays)
np.save(HERE / "plain.npy", arrays["float32"])

with zipfile.ZipFile(HERE / "layouts.npz", "w") as archive:
    for name, array, version in [
        ("big-endian", COUNTING.astype(">f4"), (1, 0)),
        ("fortran", np.asfortranarray(arrays["float32"]), (1, 0)),
        ("version 2, both", np.asfortranarray(COUNTING.astype(">f4")), (2, 0)),
        ("version 3, entrée/输出:0", arrays["float32"], (3, 0)),
    ]:
        with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
            np.lib.format.write_array(entry, array, version)

np.savez(
    HERE / "oddities.npz",
    scalar=np.float64(2.5),
    empty=np.zeros((0, 3), "int32"),
    bools=np.array([0, 1, 2, 255], "uint8").view("bool"),
    pickled=np.array([{}], object),
    words=np.array(["cat"]),
    complex=np.array([1j]),
    records=np.zeros(1, [("shape", "f4")]),
)

idx = struct.pack(">4B3I", 0, 0, 0x0D, 3, 2, 3, 4) + COUNTING.astype(">f4").tobytes()
members = [gzip.compress(part, mtime=0) for part in (idx[:100], idx[100:])]
(HERE / "two-members.idx.gz").write_bytes(b"".join(members))
