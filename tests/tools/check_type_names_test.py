"""The lint's search for two types of one name."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path


def check(*files):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.h") for index in range(len(files))]
        for path, (namespace, body) in zip(paths, files, strict=True):
            path.write_text(f"namespace {namespace}{{\n{body}\n}}  // namespace\n")
        command = [sys.executable, "tools/check_type_names.py", *paths]
        return subprocess.run(command, capture_output=True, text=True)


class CheckTypeNames(unittest.TestCase):
    def test_names_a_type_that_is_defined_twice(self):
        done = check(("a ", "struct Walk {};"), ("a ", "class Walk final : public Base {};"))
        self.assertEqual(done.returncode, 1)
        self.assertIn("a::Walk is defined in", done.stderr)

    def test_passes_declarations_and_other_scopes(self):
        bodies = ["struct Walk {};", "struct Walk;", "struct Outer {\n  struct Walk {};\n};"]
        others = [(namespace, "struct Walk {};") for namespace in ["b ", "", ""]]
        self.assertEqual(check(*[("a ", body) for body in bodies], *others).returncode, 0)


if __name__ == "__main__":
    unittest.main()
