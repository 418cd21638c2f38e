"""The option `mpi`. The test starts this file again on two ranks."""

import os
import shutil
import subprocess
import sys
import unittest

import numpy as np

import flatgrad

ON_ONE_HOST = (
    "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo --mca pml ob1 "
    "--mca btl self,vader --mca mpi_yield_when_idle 1"
)


def train(**options):
    x = np.random.default_rng(0).normal(size=(21, 2)).astype(np.float32)
    data = {"x": x, "target": x @ np.float32([2, 3])}
    return flatgrad.load("samples/line.json").train(data, epochs=2, batch=7, **options)


def as_a_rank(rank):
    alone = train(lr=0.1).model.parameters["w"]
    test = unittest.TestCase()
    with test.assertRaisesRegex(ValueError, "misspelt"):
        train(mpi=True, optimizer="misspelt")
    np.testing.assert_allclose(train(lr=0.1, mpi=True).model.parameters["w"], alone, 1e-5)
    # An error on one rank alone reaches the other, which would else wait for ever.
    with test.assertRaisesRegex(Exception, "no/folder"):
        train(mpi=True, metrics="no/folder")
    np.testing.assert_allclose(train(lr=0.1, mpi=True).model.parameters["w"], alone, 1e-5)
    print(f"rank {rank} agrees", flush=True)


class Mpi(unittest.TestCase):
    def test_without_mpirun_it_trains_alone(self):
        self.assertEqual(train(mpi=True).epochs[-1].loss, train().epochs[-1].loss)

    @unittest.skipUnless(shutil.which("mpirun"), "built without MPI")
    def test_each_rank_gets_the_weights_of_one_process_even_after_errors(self):
        command = ["mpirun", *ON_ONE_HOST.split(), "-n", "2", sys.executable, "-B", __file__]
        said = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        self.assertEqual(said.count("agrees"), 2)


if __name__ == "__main__":
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        as_a_rank(os.environ["OMPI_COMM_WORLD_RANK"])
    else:
        unittest.main()
