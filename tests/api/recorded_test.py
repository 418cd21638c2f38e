"""The debugger on another engine's run, here a small one in NumPy. It needs no PyTorch."""

import tempfile
import unittest
from pathlib import Path

import numpy as np

from flatgrad._recorded import NO_ARRAY, Array, Backward, Call, Flat, Origin, RecordedRun, Summary

SQUARE = ("square", np.square, lambda x, upstream: 2 * x * upstream)
ROOT = ("root", np.sqrt, lambda x, upstream: upstream / (2 * np.sqrt(x)))
RELU = ("relu", lambda x: np.maximum(x, 0), lambda x, upstream: upstream * (x > 0))
WRONG = ("cube", lambda x: x**3, lambda x, upstream: -3 * x**2 * upstream)
CUT = ("cut", np.copy, None)


def summary_of(array):
    finite = array[np.isfinite(array)]
    extremes = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    zeros, bad = int((finite == 0).sum()), array.size - finite.size
    return Summary(*extremes, float(np.linalg.norm(finite)), zeros, bad)


def check_chain(start, ops, page=b""):
    """Op number i stands on line i of chain.py. Gives the report, and the arrays that it read."""
    arrays, fetched = [], set()

    def fetch(index):
        fetched.add(index)
        return arrays[index]

    def again(call, wanted, operands):
        return [np.asarray(ops[call][2 if wanted else 1](*operands))]

    def add(name, array, of=NO_ARRAY):
        arrays.append(array)
        run.arrays.append(Array(name, "float32", array.shape, summary_of(array), of))
        if of != NO_ARRAY:
            run.arrays[of].gradient = len(arrays) - 1
        return len(arrays) - 1

    run = RecordedRun(wrt=[0], ends=[len(ops)])
    run.fetch, run.run = fetch, again
    add("w", np.float32(start))
    with np.errstate(all="ignore"):
        for at, (name, forward, backward) in enumerate(ops):
            origin = Origin(f"chain.py:{at}", "net", f"x = {name}(x)  # </script>")
            output = add(name, forward(arrays[at]))
            flat = Flat.AT_ZERO if name == "relu" else Flat.UNSTATED
            carries = [backward is not None]
            run.calls.append(
                Call(name, name, origin, [at], [output], carries, flat, is_judged=name == "cube")
            )
        upstream = add("", np.ones_like(arrays[-1]), len(ops))
        for at in reversed(range(len(ops))):
            if ops[at][2] is None:
                break
            gradient = add("", ops[at][2](arrays[at], arrays[upstream]), at)
            run.backward.append(Backward(at, False, [upstream], [gradient]))
            upstream = gradient
        return run.check("chain", page), fetched


def places(findings):
    return [(finding["kind"], finding["source"]) for finding in findings]


class RecordedRunTest(unittest.TestCase):
    def test_a_sound_run_is_judged_by_its_summaries(self):
        report, fetched = check_chain([1, 2, 3], [SQUARE, ROOT, SQUARE])
        self.assertEqual((report.faults, report.warnings, fetched), ([], [], set()))

    def test_a_wrong_partner_is_found_by_finite_differences(self):
        report, _ = check_chain([1, 2, 3], [SQUARE, WRONG, ROOT])
        self.assertEqual(places(report.faults), [("wrong_gradient", "chain.py:1")])
        self.assertEqual(report.faults[0]["pattern"], "flipped_sign")

    def test_a_nan_is_followed_to_its_start_in_either_pass(self):
        for start, way in (([1, 0], "backward"), ([1, -1], "forward")):
            report, _ = check_chain(start, [(*WRONG[:2], SQUARE[2]), ROOT, SQUARE])
            [fault] = [each for each in report.faults if each["kind"] == "non_finite"]
            self.assertEqual((fault["source"], fault["pass"]), ("chain.py:1", way))

    def test_warnings_name_their_lines(self):
        report, _ = check_chain([1, 2], [SQUARE, CUT, SQUARE])
        self.assertEqual(places(report.warnings), [("no_gradient", "chain.py:1")])
        report, _ = check_chain(-np.ones(16), [RELU])
        self.assertIn(("dead_units", "chain.py:0"), places(report.warnings))

    def test_the_page_keeps_code_as_text(self):
        with tempfile.TemporaryDirectory() as folder:
            page = Path(folder, "report.html")
            check_chain([1, 2], [WRONG], bytes(page))
            self.assertIn("x = cube(x)  # \\u003c/script>", page.read_text())


if __name__ == "__main__":
    unittest.main()
