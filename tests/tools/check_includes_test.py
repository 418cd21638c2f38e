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
        headers = ["runtime/execute/sessions/request.h", "cli/files.h", "absl/types/span.h"]
        self.assertEqual(check("cli/a.cc", *headers).returncode, 0)

    def test_names_what_does_not(self):
        for path, header in [
            ("graph/a.h", "io/models/fg/fg.h"),
            ("ops/kernels/a.cc", "graph/tensor.h"),
            ("ops/families/a.cc", "runtime/execute/sessions/feed.h"),
            ("runtime/compile/a.cc", "runtime/train/trainer.h"),
            ("runtime/train/a.cc", "io/models/onnx/reader.h"),
            ("runtime/a.cc", "flatgrad/model.h"),
            ("cli/a.cc", "backends/cpu/plans/plan.h"),
            ("cli/a.cc", "cli/../ops/tracer.h"),
            ("bindings/c/a.cc", "runtime/execute/sessions/request.h"),
            ("include/flatgrad/a.h", "api/cpp/boundary.h"),
            ("samples/cpp/a.cc", "graph/graph.h"),
        ]:
            with self.subTest(path=path, header=header):
                result = check(path, "vector", header)
                self.assertEqual(result.returncode, 1)
                self.assertRegex(result.stderr, f"{path}:2: .* may not include {header}")

    def test_wants_a_row_for_a_new_folder(self):
        self.assertIn("no row", check("extras/a.cc").stderr)


if __name__ == "__main__":
    unittest.main()
