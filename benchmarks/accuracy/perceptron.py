"""`train --data x.csv` with no model, beside scikit-learn's defaults on the same files.

Each table loses 8% of its cells, and gains an id and a column of dates that tell nothing. A score
is the accuracy or R² on 30% of the rows, as a mean over three splits. Times are of the CPU, for
reading the file and training.
"""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas
from sklearn import datasets, ensemble, impute, linear_model, neural_network, preprocessing
from sklearn.pipeline import make_pipeline

from benchmarks.common.harness import Bench, Table

SPLITS = 3
TABLES: dict[str, Callable[[], Any]] = {
    "iris": partial(datasets.load_iris, return_X_y=True),
    "wine": partial(datasets.load_wine, return_X_y=True),
    "breast_cancer": partial(datasets.load_breast_cancer, return_X_y=True),
    "digits": partial(datasets.load_digits, return_X_y=True),
    "diabetes": partial(datasets.load_diabetes, return_X_y=True),
    "moons": partial(datasets.make_moons, 600, noise=0.15, random_state=0),
    "friedman": partial(datasets.make_friedman1, 5000, noise=1, random_state=0),
    "large": partial(
        datasets.make_classification, 30_000, 30, n_informative=12, flip_y=0.1, random_state=0
    ),
}
PEERS = {  # A classifier, and a regressor.
    "Linear": (linear_model.LogisticRegression, linear_model.Ridge),
    "Perceptron": (neural_network.MLPClassifier, neural_network.MLPRegressor),
    "Boosted trees": (
        ensemble.HistGradientBoostingClassifier,
        ensemble.HistGradientBoostingRegressor,
    ),
}


def write(x: np.ndarray, y: np.ndarray, seed: int) -> None:
    random = np.random.default_rng(seed)
    frame = pandas.DataFrame(x).add_prefix("x").mask(random.random(x.shape) < 0.08)
    days = pandas.to_timedelta(random.integers(900, size=len(y)), "D")
    frame = frame.assign(seen=pandas.Timestamp("2020-01-01") + days, target=y)
    frame = frame.rename_axis("id").sample(frac=1, random_state=seed)
    frame[: len(y) * 7 // 10].to_csv("train.csv", float_format="%.6g")
    frame[len(y) * 7 // 10 :].to_csv("test.csv", float_format="%.6g")


def ours(bench: Bench) -> tuple[float, float]:
    seconds = bench.run("train --data train.csv --threads 1 -o model.fg").cpu_seconds
    scores = json.loads(bench.run("eval model.fg --data test.csv --json").out)
    return scores.get("accuracy", scores.get("r2")), seconds


def theirs(learner: Any, is_regression: bool) -> tuple[float, float]:
    """The peer is spared the id and the dates, and gets the gaps filled and everything scaled."""
    start, train = time.process_time(), pandas.read_csv("train.csv")
    mean, deviation = train["target"].agg(["mean", "std"]) if is_regression else (0, 1)
    model = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler(), learner())
    model.fit(train.filter(like="x"), (train["target"] - mean) / deviation)
    seconds, test = time.process_time() - start, pandas.read_csv("test.csv")
    return model.score(test.filter(like="x"), (test["target"] - mean) / deviation), seconds


def table(bench: Bench) -> Table:
    yield ["Table", "Rows", "flatgrad", *PEERS]
    np.random.seed(0)  # scikit-learn draws from it.
    for name in bench.picked(TABLES):
        x, y = TABLES[name]()
        is_regression, results = y.dtype.kind == "f", []
        for seed in range(SPLITS):
            write(x, y, seed)
            peers = [theirs(pair[is_regression], is_regression) for pair in PEERS.values()]
            results.append([ours(bench), *peers])
        cells = [f"{score:.3f} in {seconds:.2f} s" for score, seconds in np.mean(results, 0)]
        yield [name, f"{len(y):,}", *cells]
