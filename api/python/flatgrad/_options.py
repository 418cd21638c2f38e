"""The keywords of each call, which docs/options.md describes. None leaves one out."""

# Generated from api/options/table.cc by tools/write_options.cc. Edit those, and not this file.
# fmt: off
# ruff: noqa: E501

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from flatgrad._arguments import Inputs, Path, Readable
from flatgrad._batches import Batches
from flatgrad._frames import DataFrame
from flatgrad._native import Cancellation


class LoadOptions(TypedDict, total=False):
    batch_axis: str | Sequence[str] | None
    lora: int | None
    lora_alpha: float | None
    lora_layers: str | Sequence[str] | None
    merge: bool | None
    new_head: int | None
    plugin: Path | Sequence[Path] | None
    seed: int | None
    to: str | None
    tokenizer: Path | None
    weights: Path | Sequence[Path] | None


class PredictOptions(TypedDict, total=False):
    chat_format: str | Sequence[str] | None
    dates: Literal["day-first", "month-first"] | None
    decimal: Literal["point", "comma"] | None
    device: str | None
    encoding: str | None
    header_row: int | None
    id: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    max_iterations: int | None
    max_length: int | None
    memory_limit: int | None
    output: str | Sequence[str] | None
    picture_size: int | None
    plain_text: bool | None
    precision: Literal["float32", "tf32", "bfloat16"] | None
    scaling: Literal["standard", "none", "unit", "signed", "imagenet"] | None
    separator: str | None
    target: str | Sequence[str] | None
    text: str | Sequence[str] | None
    threads: int | None
    tokenizer: Path | None


class EvaluateOptions(TypedDict, total=False):
    attach: Literal["cross-entropy", "binary-cross-entropy", "squared-error", "l1", "huber", "kl", "cosine", "next-token"] | None
    chat_format: str | Sequence[str] | None
    class_weights: Sequence[float] | None
    dates: Literal["day-first", "month-first"] | None
    decimal: Literal["point", "comma"] | None
    delta: float | None
    device: str | None
    encoding: str | None
    header_row: int | None
    id: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    ignore_index: int | None
    label_smoothing: float | None
    labels: str | None
    loss: str | Sequence[str] | None
    loss_name: str | None
    loss_weight: float | None
    max_iterations: int | None
    max_length: int | None
    memory_limit: int | None
    picture_size: int | None
    plain_text: bool | None
    precision: Literal["float32", "tf32", "bfloat16"] | None
    sample_weights: str | None
    scaling: Literal["standard", "none", "unit", "signed", "imagenet"] | None
    separator: str | None
    target: str | Sequence[str] | None
    text: str | Sequence[str] | None
    threads: int | None
    to: str | None
    tokenizer: Path | None


class GenerateOptions(TypedDict, total=False):
    cancel: Cancellation | None
    chat: bool | None
    chat_format: str | Sequence[str] | None
    device: str | None
    max_iterations: int | None
    max_tokens: int | None
    precision: Literal["float32", "tf32", "bfloat16"] | None
    repetition_penalty: float | None
    seed: int | None
    system: str | None
    temperature: float | None
    threads: int | None
    top_k: int | None
    top_p: float | None


class RunOptions(PredictOptions, total=False):
    cancel: Cancellation | None
    input: Inputs | Path | Sequence[Path] | None
    into: Inputs | None
    seed: int | None
    training_mode: bool | None


class JvpOptions(RunOptions, total=False):
    attach: Literal["cross-entropy", "binary-cross-entropy", "squared-error", "l1", "huber", "kl", "cosine", "next-token"] | None
    class_weights: Sequence[float] | None
    delta: float | None
    ignore_index: int | None
    label_smoothing: float | None
    labels: str | None
    loss: str | Sequence[str] | None
    loss_name: str | None
    loss_weight: float | None
    sample_weights: str | None
    to: str | None


class HvpOptions(JvpOptions, total=False):
    return_loss: bool | None
    upstream: Inputs | Path | Sequence[Path] | None


class JacobianOptions(RunOptions, total=False):
    freeze: str | Sequence[str] | None
    per_sample: bool | None
    train: str | Sequence[str] | None
    wrt: str | Sequence[str] | None


class HessianOptions(JacobianOptions, total=False):
    attach: Literal["cross-entropy", "binary-cross-entropy", "squared-error", "l1", "huber", "kl", "cosine", "next-token"] | None
    class_weights: Sequence[float] | None
    delta: float | None
    ignore_index: int | None
    label_smoothing: float | None
    labels: str | None
    loss: str | Sequence[str] | None
    loss_name: str | None
    loss_weight: float | None
    return_loss: bool | None
    sample_weights: str | None
    to: str | None


class GradOptions(HessianOptions, total=False):
    upstream: Inputs | Path | Sequence[Path] | None


class WithGradientsOptions(TypedDict, total=False):
    attach: Literal["cross-entropy", "binary-cross-entropy", "squared-error", "l1", "huber", "kl", "cosine", "next-token"] | None
    class_weights: Sequence[float] | None
    delta: float | None
    freeze: str | Sequence[str] | None
    ignore_index: int | None
    label_smoothing: float | None
    labels: str | None
    loss: str | Sequence[str] | None
    loss_name: str | None
    loss_weight: float | None
    output: str | Sequence[str] | None
    sample_weights: str | None
    to: str | None
    train: str | Sequence[str] | None
    wrt: str | Sequence[str] | None


class WithLossOptions(TypedDict, total=False):
    class_weights: Sequence[float] | None
    delta: float | None
    example: Inputs | None
    ignore_index: int | None
    label_smoothing: float | None
    labels: str | None
    loss_name: str | None
    loss_weight: float | None
    sample_weights: str | None
    to: str | None


class CheckOptions(WithGradientsOptions, total=False):
    against: Inputs | Path | Sequence[Path] | None
    chat_format: str | Sequence[str] | None
    dates: Literal["day-first", "month-first"] | None
    decimal: Literal["point", "comma"] | None
    device: str | None
    encoding: str | None
    extract: Path | None
    header_row: int | None
    id: str | Sequence[str] | None
    ieee: bool | None
    ignore: str | Sequence[str] | None
    input: Inputs | Path | Sequence[Path] | None
    max_iterations: int | None
    max_length: int | None
    picture_size: int | None
    plain_text: bool | None
    report: Path | None
    scaling: Literal["standard", "none", "unit", "signed", "imagenet"] | None
    separator: str | None
    target: str | Sequence[str] | None
    text: str | Sequence[str] | None
    threads: int | None
    tokenizer: Path | None
    tolerance: float | None
    upstream: Inputs | Path | Sequence[Path] | None


class ExplainOptions(TypedDict, total=False):
    baseline: Inputs | Path | Sequence[Path] | None
    chat_format: str | Sequence[str] | None
    dates: Literal["day-first", "month-first"] | None
    decimal: Literal["point", "comma"] | None
    device: str | None
    encoding: str | None
    header_row: int | None
    id: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    layer: str | None
    max_iterations: int | None
    max_length: int | None
    memory_limit: int | None
    method: Literal["saliency", "integrated-gradients", "gradcam"] | None
    output: str | Sequence[str] | None
    picture_size: int | None
    plain_text: bool | None
    save: Path | None
    scaling: Literal["standard", "none", "unit", "signed", "imagenet"] | None
    separator: str | None
    steps: int | None
    target: str | Sequence[str] | None
    target_class: str | int | None
    text: str | Sequence[str] | None
    threads: int | None
    tokenizer: Path | None
    tolerance: float | None
    top: int | None
    wrt: str | Sequence[str] | None


class TrainerOptions(TypedDict, total=False):
    accumulate: int | None
    beta1: float | None
    beta2: float | None
    checkpoint: Path | bytes | Readable | None
    clip_norm: float | None
    clip_value: float | None
    decay_epochs: float | None
    decay_factor: float | None
    decay_steps: float | None
    device: str | None
    epsilon: float | None
    freeze: str | Sequence[str] | None
    l1: float | None
    l2: float | None
    lora: int | None
    lora_alpha: float | None
    lora_layers: str | Sequence[str] | None
    loss: str | Sequence[str] | None
    lr: float | Mapping[str, float] | None
    max_iterations: int | None
    memory_limit: int | None
    momentum: float | None
    optimizer: Literal["sgd", "momentum", "nesterov", "adam", "adamw", "rmsprop", "adagrad", "adadelta", "adamax", "amsgrad", "nadam"] | None
    precision: Literal["float32", "tf32", "bfloat16"] | None
    schedule: Literal["constant", "step", "cosine", "linear", "plateau"] | None
    seed: int | None
    threads: int | None
    train: str | Sequence[str] | None
    training_mode: bool | None
    warmup: int | None
    weight_decay: float | Mapping[str, float] | None


class TrainOptions(EvaluateOptions, total=False):
    accumulate: int | None
    batch: int | None
    best_by: Literal["loss", "accuracy"] | None
    beta1: float | None
    beta2: float | None
    cancel: Cancellation | None
    category: str | Sequence[str] | None
    checkpoint: Path | None
    checkpoint_seconds: float | None
    checkpoint_steps: int | None
    clip_norm: float | None
    clip_value: float | None
    decay_epochs: float | None
    decay_factor: float | None
    decay_steps: float | None
    epochs: int | None
    epsilon: float | None
    freeze: str | Sequence[str] | None
    keep_best: bool | None
    l1: float | None
    l2: float | None
    layers: int | None
    lora: int | None
    lora_alpha: float | None
    lora_layers: str | Sequence[str] | None
    lr: float | Mapping[str, float] | None
    metrics: Path | None
    momentum: float | None
    mpi: bool | None
    optimizer: Literal["sgd", "momentum", "nesterov", "adam", "adamw", "rmsprop", "adagrad", "adadelta", "adamax", "amsgrad", "nadam"] | None
    patience: int | None
    report: Path | None
    schedule: Literal["constant", "step", "cosine", "linear", "plateau"] | None
    seed: int | None
    shuffle: bool | None
    train: str | Sequence[str] | None
    training_mode: bool | None
    validate: Inputs | Path | Sequence[Path] | DataFrame | Batches | None
    validation_split: float | None
    warmup: int | None
    weight_decay: float | Mapping[str, float] | None
    width: int | None


class SaveOptions(TypedDict, total=False):
    example: Inputs | None
    only_trained: bool | None
