"""A quantised TFLite classifier, from pictures to a fine-tuned file."""

import struct
import tempfile
import unittest
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import flatgrad

MODELS = zipfile.Path("tests/io/models/tflite/data/litert.zip")


def write_png(path, pixels):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">2I5B", 8, 8, 8, 2, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, data, b"IEND"))))


class Classifier(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.random = np.random.default_rng(0)

    def test_a_picture_is_scaled_as_the_metadata_says_and_then_quantised(self):
        pixels = self.random.integers(0, 256, (8, 8, 3), np.uint8)
        write_png(self.folder / "one.png", pixels)
        real = (pixels[None] - 127.5) / 127.5
        steps = np.round(128 * real).clip(-128, 127)
        for kind, fed in ("float32", real), ("int8", steps), ("uint8", steps + 128):
            model = flatgrad.load((MODELS / f"classifier {kind}.tflite").read_bytes())
            answer = model.predict(self.folder / "one.png")
            *_, scores = sorted(model.run({"t1_1": fed.astype(kind)}).items())
            assert_array_equal(answer.outputs[scores[0]], scores[1])
            self.assertEqual(
                answer.answers[0].label, ["north", "east", "south", "west"][scores[1].argmax()]
            )

    def test_a_new_head_is_trained_and_written_with_its_labels(self):
        colours = {"blue": (20, 20, 220), "red": (220, 20, 20)}
        for name, colour in colours.items():
            for index in range(8):
                pixels = colour + self.random.integers(-20, 21, (8, 8, 3))
                write_png(self.folder / name / f"{index}.png", pixels.astype(np.uint8))
        model = flatgrad.load((MODELS / "classifier int8.tflite").read_bytes(), new_head=2)
        model.train(self.folder, epochs=30, lr=0.02).model.save(path := self.folder / "new.tflite")
        self.assertEqual(zipfile.Path(path, "labels.txt").read_text(), "blue\nred\n")
        answers = (
            flatgrad.load(path).predict([self.folder / name / "0.png" for name in colours]).answers
        )
        self.assertEqual([answer.label for answer in answers], list(colours))
        self.assertGreater(min(answer.probability for answer in answers), 0.9)


if __name__ == "__main__":
    unittest.main()
