"""The lint's check of includes, with the real table of rooms."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

TOOL = Path("tools/check_includes.py").resolve()


def check(path, *lines, more_rows=""):
    with tempfile.TemporaryDirectory() as root:
        Path(root, "docs").mkdir()
        page = Path("docs/architecture.md").read_text()
        Path(root, "docs/architecture.md").write_text(page + more_rows)
        Path(root, path).parent.mkdir(parents=True)
        Path(root, path).write_text("\n".join(lines))
        return subprocess.run(
            [sys.executable, TOOL, path], cwd=root, capture_output=True, text=True
        )


class CheckIncludes(unittest.TestCase):
    def test_passes_what_looks_down(self):
        headers = ["ops/language/op.h", "ops/families/b.h", "graph/tensor.h", "absl/types/span.h"]
        result = check("ops/families/a.cc", *(f'#include "{header}"' for header in headers))
        self.assertEqual(result.stderr, "")
        self.assertEqual(result.returncode, 0)

    def test_names_what_does_not(self):
        for path, header in [
            ("graph/a.h", "io/models/fg/fg.h"),
            ("ops/primitives/a.cc", "ops/language/op.h"),
            ("ops/families/a.cc", "backends/cpu/kernels/gemm.h"),
            ("runtime/compile/a.cc", "runtime/execute/sessions/session.h"),
            ("runtime/execute/plans/a.cc", "runtime/execute/flow/loop.h"),
            ("runtime/train/step/a.cc", "io/files/input_file.h"),
            ("backends/cpu/plans/a.cc", "ops/language/op.h"),
            ("io/models/fg/a.cc", "io/models/model_file.h"),
            ("cli/a.cc", "graph/graph.h"),
            ("cli/a.cc", "cli/../graph/graph.h"),
            ("cli/a.cc", "console.h"),
            ("include/flatgrad/a.h", "api/cpp/boundary.h"),
        ]:
            with self.subTest(path=path, header=header):
                result = check(path, "#include <vector>", f'#include "{header}"')
                self.assertEqual(result.returncode, 1)
                self.assertRegex(result.stderr, f"{path}:2: .* may not include {header}")

    def test_wants_a_place_for_a_new_folder_or_a_loose_file(self):
        for path in ["extras/a.cc", "graph/extras/a.cc", "ops/a.cc"]:
            self.assertIn("no place", check(path).stderr)

    def test_keeps_devices_out_of_the_ops(self):
        self.assertIn("back end", check("ops/families/a.cc", "// A packed weight.").stderr)

    def test_refuses_a_table_that_allows_a_cycle_or_loose_files(self):
        result = check("cli/a.cc", more_rows="\n| `runtime/late/` | | | |\n| `cli/more/` | | | |")
        self.assertIn("the parts of runtime/ do not stand together", result.stderr)
        self.assertIn("cli/ has loose files", result.stderr)


if __name__ == "__main__":
    unittest.main()
