"""Counts the alarms of flatgrad.torch.check on sound models, small and with random weights."""

import importlib
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import transformers

from benchmarks.common.harness import Bench, Table
from benchmarks.common.module import flatgrad

importlib.import_module("flatgrad.torch")

Example = tuple[Any, dict[str, Any]]
SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}


def of_pictures(name: str, size: int, **options: Any) -> Example:
    model = timm.create_model(name, num_classes=10, **options)
    return model, {"x": torch.randn(4, 3, size, size)}


def of_texts(kind: str, head: str, **options: Any) -> Example:
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    ids, mask = torch.randint(3, 99, (2, 16)), torch.arange(16) < torch.tensor([[16], [11]])
    return model, {"input_ids": ids, "attention_mask": mask.long(), "labels": ids}


MODELS: dict[str, Callable[[], Example]] = {
    "RegNetY": partial(of_pictures, "regnety_002", 64, drop_path_rate=0.1),
    "DenseNet": partial(of_pictures, "densenet121", 64),
    "MobileViT": partial(of_pictures, "mobilevit_xxs", 64),
    "XCiT": partial(of_pictures, "xcit_nano_12_p16_224", 64),
    "MaxViT": partial(of_pictures, "maxvit_rmlp_pico_rw_256", 64, img_size=64),
    "ALBERT": partial(of_texts, "albert", "MaskedLM", embedding_size=16),
    "Gemma 2": partial(of_texts, "gemma2", "CausalLM", head_dim=8, num_key_value_heads=2),
    "Falcon": partial(of_texts, "falcon", "CausalLM"),
    "ModernBERT": partial(of_texts, "modernbert", "MaskedLM"),
    "Qwen3 MoE": partial(
        of_texts,
        "qwen3_moe",
        "CausalLM",
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
    ),
}


def table(bench: Bench) -> Table:
    transformers.logging.set_verbosity_error()
    yield ["Model, in training mode", "Faults", "Warnings", "Seconds"]
    for name in bench.picked(MODELS):
        torch.manual_seed(0)
        module, inputs = MODELS[name]()
        start = time.perf_counter()
        report = flatgrad.torch.check(module.train(), **inputs)
        kinds = Counter(warning["kind"] for warning in report.warnings)
        warnings = ", ".join(f"{count} `{kind}`" for kind, count in kinds.items()) or 0
        yield [name, len(report.faults), warnings, f"{time.perf_counter() - start:.1f}"]
        bench.expect(not report.faults, f"a false alarm on {name}: {report}")
