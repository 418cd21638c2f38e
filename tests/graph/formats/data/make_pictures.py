"""Writes the files in pictures/ with Pillow, as a second opinion on every format."""

import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path(__file__).parent / "pictures"
ORIENTATION = 0x0112
# For each EXIF orientation, what a camera does to the upright picture before it stores it.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}

# Red and green above, blue and white below.
corners = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8)
pixels = corners.repeat(16, 0).repeat(24, 1)
colour = Image.fromarray(pixels)
jpeg = {"quality": 95, "subsampling": 0, "optimize": True}

colour.save(FOLDER / "colour.png")
colour.save(FOLDER / "colour.jpg", **jpeg)
colour.save(FOLDER / "colour-progressive.jpg", progressive=True, **jpeg)
colour.convert("CMYK").save(FOLDER / "colour-cmyk.jpg", **jpeg)
colour.resize((384, 256), Image.Resampling.NEAREST).save(FOLDER / "colour-large.jpg", **jpeg)
palette = colour.quantize(4)
palette.save(FOLDER / "colour-palette.png", bits=2)
clear = np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])
clear[16:, 24:] = 0
Image.fromarray(clear).save(FOLDER / "colour-alpha.png")
Image.fromarray(clear).quantize(4).save(FOLDER / "colour-palette-alpha.png")
for code, change in STORED.items():
    exif = Image.Exif()
    exif[ORIENTATION] = code
    colour.transpose(change).save(FOLDER / f"colour-turned-{code}.jpg", exif=exif, **jpeg)
colour.transpose(STORED[8]).save(FOLDER / "colour-turned-8.png", exif=exif)

grey = colour.convert("L")
grey.save(FOLDER / "grey.png")
grey.save(FOLDER / "grey.jpg", **jpeg)
Image.fromarray(clear).convert("LA").save(FOLDER / "grey-alpha.png")
Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(FOLDER / "grey-16.png")

noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 23, 3), np.uint8))
noise.save(FOLDER / "noise.png")
noise.resize((7, 14), Image.Resampling.BILINEAR).save(FOLDER / "noise-resized.png")

# Hard edges, where filters overshoot.
edges = Image.fromarray(np.random.default_rng(1).integers(0, 2, (9, 23, 3), np.uint8) * 255)
edges.save(FOLDER / "noise-edges.png")
for resampling in Image.Resampling:
    cut = edges.resize((33, 13), resampling).crop((11, 1, 21, 11))
    cut.save(FOLDER / f"noise-edges-{resampling.name.lower()}.png")

# Its sides are just past multiples of 8, so a decoder that shrinks it leaves partial pixels.
wave = 127.5 + 127.5 * np.sin(np.arange(129) / 9)[:, None] * np.cos(np.arange(137) / 11)
Image.fromarray(wave.astype(np.uint8)).save(FOLDER / "noise-wave.jpg", quality=90)
Image.open(FOLDER / "noise-wave.jpg").resize((8, 8), Image.Resampling.BILINEAR).save(
    FOLDER / "noise-wave-resized.png"
)

Image.fromarray(np.array([[10, 20], [30, 4000]], np.uint16)).save(FOLDER / "noise-dim-16.png")

# Its rows repeat 520 bytes on, and the copy's zlib header claims a window of 256.
repeated = np.tile(np.random.default_rng(2).integers(0, 256, (8, 64), np.uint8), (2, 1))
Image.fromarray(repeated).save(FOLDER / "noise-repeated.png")
whole = (FOLDER / "noise-repeated.png").read_bytes()
chunk = b"IDAT\x08\x1d" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in repeated))[2:]
framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
(FOLDER / "noise-window.png").write_bytes(whole[: whole.index(b"IDAT") - 4] + framed + whole[-12:])
