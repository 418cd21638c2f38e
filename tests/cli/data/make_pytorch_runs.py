"""Writes pytorch_runs.npz and small_network.json, for train_test.cc. Needs PyTorch.

Beside the data, each array is named by some flags of `flatgrad train`, and holds the weights that
PyTorch has after the same 100 steps in float32.
"""

import json
from pathlib import Path

import numpy as np
import torch
from torch import optim
from torch.nn import functional, utils
from torch.optim import lr_scheduler as schedules


def warm_up(optimizer, then):
    first = schedules.LinearLR(optimizer, start_factor=1 / 10, total_iters=9)
    return schedules.SequentialLR(optimizer, [first, then], [10])


OPTIMIZERS = {
    "sgd": lambda w: optim.SGD(w, 0.01),
    "sgd --lr 0.05 --momentum 0.8 --weight-decay 0.02": lambda w: optim.SGD(
        w, 0.05, 0.8, weight_decay=0.02
    ),
    "momentum": lambda w: optim.SGD(w, 0.01, 0.9),
    "nesterov": lambda w: optim.SGD(w, 0.01, 0.9, nesterov=True),
    "adam": optim.Adam,
    "adam --lr 0.01 --beta1 0.8 --beta2 0.9 --epsilon 1e-3 --weight-decay 0.1": lambda w: (
        optim.Adam(w, 0.01, (0.8, 0.9), 1e-3, 0.1)
    ),
    "adamw --lr 0.01": lambda w: optim.AdamW(w, 0.01),
    "amsgrad --lr 0.01 --beta2 0.9": lambda w: optim.Adam(w, 0.01, (0.9, 0.9), amsgrad=True),
    "adamax": optim.Adamax,
    "rmsprop": optim.RMSprop,
    "adagrad": optim.Adagrad,
    "adadelta": optim.Adadelta,
}
SCHEDULES = {
    "step": lambda o: schedules.StepLR(o, 5),
    "step --decay-steps 30 --decay-factor 0.5": lambda o: schedules.StepLR(o, 30, 0.5),
    "step --decay-epochs 3 --decay-factor 0.7": lambda o: schedules.StepLR(o, 15, 0.7),
    "cosine --decay-factor 0.1": lambda o: schedules.CosineAnnealingLR(o, 100, 0.001),
    "cosine --warmup 10": lambda o: warm_up(o, schedules.CosineAnnealingLR(o, 90)),
    "constant --warmup 10": lambda o: schedules.LinearLR(o, start_factor=1 / 10, total_iters=9),
}
CLIPS = {
    "--clip-norm 0.3": lambda w: utils.clip_grad_norm_(w, 0.3),
    "--clip-value 0.05": lambda w: utils.clip_grad_value_(w, 0.05),
}

torch.manual_seed(0)
x, labels = torch.randn(38, 4), torch.randint(3, (38,))
first = {"a": torch.randn(4, 6) / 2, "b": torch.randn(6) / 2, "c": torch.randn(6, 3) / 2}


def run(make=OPTIMIZERS["nesterov"], schedule=None, clip=None):
    a, b, c = weights = [w.clone().requires_grad_() for w in first.values()]
    optimizer = make(weights)
    scheduler = schedule and schedule(optimizer)
    for batch in torch.arange(38).split(8) * 20:
        optimizer.zero_grad()
        functional.cross_entropy(torch.tanh(x[batch] @ a + b) @ c, labels[batch]).backward()
        if clip:
            clip(weights)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return torch.cat([w.detach().flatten() for w in weights]).numpy()


runs = {f"--optimizer {k}": run(make=v) for k, v in OPTIMIZERS.items()}
runs |= {f"--optimizer nesterov --schedule {k}": run(schedule=v) for k, v in SCHEDULES.items()}
runs |= {f"--optimizer nesterov {k}": run(clip=v) for k, v in CLIPS.items()}
folder = Path(__file__).parent
np.savez(folder / "pytorch_runs.npz", x=x.numpy(), labels=labels.numpy(), **runs)
graph = {
    "inputs": [{"name": "x", "dtype": "float32", "shape": [-1, 4]}, {"name": "labels"}],
    "parameters": [
        {"name": name, "dtype": "float32", "shape": list(w.shape), "values": w.flatten().tolist()}
        for name, w in first.items()
    ],
    "nodes": [
        {"op": "gemm", "inputs": ["x", "a", "b"], "outputs": ["sum"]},
        {"op": "tanh", "inputs": ["sum"], "outputs": ["hidden"]},
        {"op": "matmul", "inputs": ["hidden", "c"], "outputs": ["logits"]},
        {"op": "softmax_cross_entropy", "inputs": ["logits", "labels"], "outputs": ["loss"]},
    ],
    "losses": ["loss"],
}
(folder / "small_network.json").write_text(json.dumps(graph) + "\n")
