"""The lint's check of includes, with the real table of layers."""

import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

TOOL = Path("tools/check_includes.py").resolve()


def check(path, *headers):
    with tempfile.TemporaryDirectory() as root:
        Path(root, "docs").mkdir()
        shutil.copy("docs/architecture.md", Path(root, "docs"))
        Path(root, path).parent.mkdir(parents=True)
        Path(root, path).write_text("".join(f'#include "{header}"\n' for header in headers))
        return subprocess.run(
            [sys.executable, TOOL, path], cwd=root, capture_output=True, text=True
        )


class CheckIncludes(unittest.TestCase):
    def test_passes_what_looks_down(self):
        headers = ["flatgrad/runtime/request.h", "flatgrad/cli/files.h", "absl/types/span.h"]
        self.assertEqual(check("cli/a.cc", *headers).returncode, 0)

    def test_names_what_does_not(self):
        for path, header in [
            ("graph/a.h", "flatgrad/graph/formats/fg.h"),
            ("ops/kernels/a.cc", "flatgrad/graph/tensor.h"),
            ("ops/families/a.cc", "flatgrad/runtime/feed.h"),
            ("runtime/compile/a.cc", "flatgrad/runtime/train/trainer.h"),
            ("runtime/train/a.cc", "flatgrad/graph/formats/onnx/reader.h"),
            ("runtime/a.cc", "flatgrad/model.h"),
            ("cli/a.cc", "flatgrad/runtime/compile/plan.h"),
            ("cli/a.cc", "flatgrad/cli/../ops/tracer.h"),
            ("bindings/c/a.cc", "flatgrad/runtime/request.h"),
            ("include/flatgrad/a.h", "flatgrad/api/boundary.h"),
            ("samples/cpp/a.cc", "flatgrad/graph/graph.h"),
        ]:
            with self.subTest(path=path, header=header):
                result = check(path, "vector", header)
                self.assertEqual(result.returncode, 1)
                self.assertRegex(result.stderr, f"{path}:2: .* may not include {header}")

    def test_wants_a_row_for_a_new_folder(self):
        self.assertIn("no row", check("extras/a.cc").stderr)


if __name__ == "__main__":
    unittest.main()
