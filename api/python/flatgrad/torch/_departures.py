"""Holds the gradients of a real backward pass against those of each step alone.

They part if something has come between the two passes: a write to a saved tensor that autograd did
not see, a checkpoint that computes other values, state that calls share, or a hook on a node.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from flatgrad._recorded import Departure
from flatgrad.torch._memory import Write
from flatgrad.torch._steps import Custom, Op, Step
from flatgrad.torch._tensors import as_real


def _tolerance(tensor: Tensor) -> float:
    return 1e-4 if tensor.element_size() > 2 else 0.05


def between(
    index: int, got: Tensor, expected: Tensor, words: str, noise: float = 0
) -> Departure | None:
    """At their widest gap, if that is more than rounding. What is not finite is told elsewhere."""
    got, expected = as_real(got), as_real(expected)
    if torch.equal(got, expected):
        return None
    gaps = (got.double() - expected).abs_().nan_to_num_(0, 0).flatten()
    element = int(gaps.argmax())
    size = float(expected.abs().nan_to_num_(0, 0).max())
    if float(gaps[element]) <= _tolerance(got) * size + noise:
        return None
    pair = (float(each.flatten()[element]) for each in (got, expected))
    return Departure(index, words, "", element, *pair)


def overwrite_of(step: Step) -> Write | None:
    """A later write to what the step may have saved."""
    own = step.written if isinstance(step, Op) else []
    read = [value for index, value in enumerate(step.inputs) if index not in own]
    return next((value.overwrite for value in step.outputs + read if value.overwrite), None)


def saved_by(step: Step) -> str:
    return (
        f"This line overwrites a tensor that the op at {step.origin.source} needs for its gradient."
    )


def _can_repeat(step: Step) -> bool:
    """A view saves nothing, and a write into one would take a copy of all its base."""
    if isinstance(step, Op):
        return step.view is None and not step.function.is_view
    return isinstance(step, Custom)


def of_step(
    step: Step, upstreams: Sequence[Tensor | None], gradients: Sequence[Tensor | None]
) -> tuple[list[int], list[Departure]]:
    """The inputs whose gradients agree, and those that do not. None if it cannot be repeated."""
    if not _can_repeat(step):
        return [], []
    operands = [value.read() for value in step.inputs]
    wanted = [gradient is not None for gradient in gradients]

    def again(scale: float) -> tuple[list[Tensor], list[Tensor | None]]:
        shares = isinstance(step, Op) and scale == 1
        scaled = upstreams if shares else [None if u is None else u * scale for u in upstreams]
        return step.differentiate(operands, scaled, wanted)

    try:
        results, alone = again(1)
    except Exception:  # It needs something that only its first run had.
        return [], []
    pairs = enumerate(zip(gradients, alone, strict=True))
    compared = {
        index: (got, torch.zeros_like(got) if expected is None else expected)
        for index, (got, expected) in pairs
        if got is not None
    }
    apart = [index for index, pair in compared.items() if between(index, *pair, "")]
    if not apart:
        return list(compared), []
    for result, value in zip(results, step.outputs, strict=True):
        if result.is_floating_point() and between(0, result, value.read(), ""):
            return [], []
    # A gradient that is only rounding noise changes with the last bits of its upstream.
    others = again(1.3)[1]
    write = overwrite_of(step)
    words = saved_by(step) if write else "That is what this op gives if it runs alone."
    departures = []
    for index in apart:
        (got, expected), other = compared[index], others[index]
        spread = 0 if other is None else as_real(other) / 1.3 - as_real(expected)
        noise = float(torch.as_tensor(spread).abs().nan_to_num(0, 0).max())
        if departure := between(index, got, expected, words, 10 * noise):
            departures.append(
                departure._replace(pattern="overwritten" if write else "not_repeatable")
            )
    return [index for index in compared if index not in apart], departures
