"""Opens, runs and resumes the files of release 1.1, and compares with results.json."""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np

import flatgrad

SETTINGS = {"epochs": 6, "batch": 8, "lr": 0.02, "seed": 7, "validation_split": 0.25}
BATCH = {"input_ids": np.int64([[5, 6, 7, 8]]), "labels": np.int64([[-100, 6, 7, 8]])}


def table_answers():
    model = flatgrad.load("orders.fg")
    answers = model.predict("new_orders.csv").answers
    return {
        "table features": model.predict("new_orders.csv", output="x").outputs["x"],
        "table ids": [answer.ids["order_id"] for answer in answers],
        "table labels": [answer.label for answer in answers],
        "table probabilities": [answer.probability for answer in answers],
    }


def picture_answers():
    model = flatgrad.load("pictures.json")
    return {
        "picture pixels": model.predict("picture.png", output="pixels").outputs["pixels"],
        "picture label": model.predict("picture.png").answers[0].label,
    }


def chat_answers(folder):
    model = flatgrad.load("chat.fg")
    answer = model.generate("Name BIRDS")
    model.save(folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    return {
        "chat answer": [answer.text, answer.end],
        "chat prompt tokens": answer.prompt_tokens,
        "chat logits": model.run(["hello wren"], output="logits")["logits"],
        "adapter rank and alpha": [config["r"], config["lora_alpha"]],
        **flatgrad.load_arrays(folder / "adapter_model.safetensors"),
    }


def run_results(result):
    weights = {f"run {name}": array for name, array in result.model.parameters.items()}
    history = [[now.step, now.loss, now.validation_loss, now.lr] for now in result.epochs]
    return {"run history": history, **weights}


def resumed_run(folder):
    steps = []
    result = flatgrad.load("orders.fg").train(
        "orders.csv",
        checkpoint=shutil.copy("run.ckpt", folder),
        on_step=lambda now: steps.append(now.step),
        **SETTINGS,
    )
    assert steps == list(range(9, 19))
    return run_results(result)


def trainer_results(trainer):
    return {"trainer losses": [trainer.step(BATCH) for _ in range(6)], "trainer rate": trainer.lr}


if __name__ == "__main__":
    warnings.simplefilter("error")  # As for a setting that seems to have changed.
    with tempfile.TemporaryDirectory() as scratch:
        got = table_answers() | picture_answers() | chat_answers(Path(scratch))
        got |= resumed_run(scratch)
    trainer = flatgrad.Trainer(flatgrad.load("trainer.ckpt"), checkpoint="trainer.ckpt")
    got |= trainer_results(trainer)
    recorded = json.loads(Path("results.json").read_text())
    assert got.keys() == recorded.keys()
    for name, want in recorded.items():
        if np.asarray(want).dtype.kind == "f":
            np.testing.assert_allclose(np.ravel(got[name]), want, 1e-3, 1e-4, err_msg=name)
        else:
            assert got[name] == want, f"{name} is {got[name]}, and was {want}"
