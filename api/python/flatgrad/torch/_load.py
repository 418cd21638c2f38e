"""flatgrad.torch.load: a module's forward pass as a model that trains as the module does."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from flatgrad import _native
from flatgrad._model import Model
from flatgrad._recorded import Origin
from flatgrad.torch._arguments import named_inputs, named_outputs
from flatgrad.torch._functions import Functions, step_for_hook
from flatgrad.torch._memory import Value
from flatgrad.torch._nodes import Nodes
from flatgrad.torch._places import origin_of_function, refusal
from flatgrad.torch._tape import Tape
from flatgrad.torch._tensors import dtype_name, from_array, is_plain, replaced
from flatgrad.torch._translate import Translation, guarded


def load(module: Callable[..., Any], /, *inputs: Any, **keyword_inputs: Any) -> Model:
    """Runs a module, or any function, on example inputs, and gives a model that does the same.

    The model has a copy of the weights, under the module's names. Its gradients follow detach,
    no_grad, requires_grad, padding_idx, ties, hooks and each autograd.Function's own backward.
    The module is left as it was.
    """
    with Tape() as tape:
        if isinstance(module, nn.Module):
            tape.add_module(module)
        # One tensor may be given twice, as `input_ids` and as `labels`, and is then two inputs.
        args, kwargs = replaced((inputs, keyword_inputs), Tensor, _own_copy)
        given = {name: tape.add_input(name, x) for name, x in named_inputs(module, args, kwargs)}
        with _as_if_exporting():
            result = tape.record(lambda: module(*args, **kwargs))
        outputs = {name: tape.value_of(y) for name, y in named_outputs(result).items()}
        if not outputs:
            raise ValueError(f"the result is {type(result).__name__}, which holds no tensor.")
        loading = _Loading(tape)
        model = loading.model_of(given, outputs)
        if not loading.nodes.is_random:
            _compare(model, given, dict(zip(model.outputs, outputs.values(), strict=True)))
        return model


def _own_copy(tensor: Tensor) -> Tensor:
    """The module may write into it, unless the original is a leaf of autograd's."""
    if not is_plain(tensor):
        return tensor
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return copy if tensor.is_leaf else copy.clone()


@contextlib.contextmanager
def _as_if_exporting() -> Iterator[None]:
    """Libraries then take no shortcut that depends on elements, such as dropping a full mask."""
    was_compiling, torch.compiler._is_compiling_flag = torch.compiler.is_compiling(), True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = was_compiling


def _compare(model: Model, inputs: dict[str, Value], outputs: dict[str, Value]) -> None:
    results = model.run({name: value.read().cpu() for name, value in inputs.items()})
    for name, value in outputs.items():
        got, expected = from_array(results[name]).double(), value.read().cpu().double()
        tolerance = 1e-3 if value.alias.element_size() > 2 else 0.05
        size = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        if got.shape != expected.shape or not got.allclose(
            expected, 0, tolerance * size + 1e-6, True
        ):
            words = f'for the example inputs, the model\'s "{name}" is not what PyTorch gives.'
            warnings.warn(words, stacklevel=3)


class _Loading:
    def __init__(self, tape: Tape) -> None:
        self.nodes = Nodes()
        self._tape = tape
        self._functions = Functions(tape, self.nodes, self._name_of_stored)
        self._translation = Translation(tape, self.nodes, self._functions.call)
        self._translation.on_value = self._apply_hooks
        self._stored: dict[int, str] = {}  # By a tensor's id.
        self._buffers: list[str] = []

    def model_of(self, inputs: dict[str, Value], outputs: dict[str, Value]) -> Model:
        tape, g, translation = self._tape, self.nodes, self._translation
        self._refuse_hooks_on_nodes()
        for name, value in inputs.items():
            g.builder.input(name, tuple(value.alias.shape), dtype_name(value.alias.dtype))
            translation.names[value] = name
        self._store_tensors(tape.behind(list(outputs.values())))
        for _, value in tape.leaves:
            self._apply_hooks(value)
        names = translation.write(list(outputs.values()))
        g.start(Origin(), [])
        for (name, value), written in zip(outputs.items(), names, strict=True):
            own = f"output.{name}" if name in g.builder else name
            g.builder.output(guarded(g, written), name=own)
            is_loss = name == "loss" or (len(outputs) == 1 and value.alias.dim() == 0)
            if is_loss and value.alias.is_floating_point():
                g.builder.loss(own)
        tied = {
            alias: self._stored[key]
            for key, (_, *aliases) in tape.names.items()
            for alias in aliases
            if key in self._stored
        }
        model = self._functions.bind(g.builder.build())
        return Model(_native.with_module_tensors(model._model, self._buffers, tied))

    def _refuse_hooks_on_nodes(self) -> None:
        for module in self._tape.modules:
            for hook in (*module._backward_hooks.values(), *module._backward_pre_hooks.values()):
                words = "a module's backward hook cannot be loaded. Remove it, or hook a tensor."
                raise refusal(origin_of_function(hook), words)

    def _store_tensors(self, needed: set[Value]) -> None:
        """A parameter that no output depends on is frozen, as PyTorch gives it no gradient."""
        tape, builder, names = self._tape, self.nodes.builder, self._translation.names
        for tensor in filter(is_plain, tape.parameters + tape.buffers):
            if not tape.knows(tensor):
                tape.value_of(tensor)
        transient = {
            id(module._buffers.get(key))
            for module in tape.modules
            for key in module._non_persistent_buffers_set
        }
        for tensor, value in tape.leaves:
            is_own, trains = id(tensor) in tape.names, tensor.requires_grad and tensor.is_leaf
            if value in names or tensor.is_complex() or not (is_own or trains):
                continue
            name = tape.names[id(tensor)][0] if is_own else self.nodes.fresh("parameter")
            name = f"module.{name}" if name in builder else name
            store = builder.parameter if trains and value in needed else builder.constant
            names[value] = self._stored[id(tensor)] = str(store(name, value.read().cpu()))
            if not trains:
                self._translation.steady.add(value)
            if store == builder.constant and id(tensor) not in transient:
                self._buffers.append(name)
            self._warn_of_update(name, value)

    @staticmethod
    def _warn_of_update(name: str, value: Value) -> None:
        is_tracked = name.rpartition(".")[2] in (
            "running_mean",
            "running_var",
            "num_batches_tracked",
        )
        if value.overwrite is not None and not is_tracked:
            warnings.warn(
                f'{value.overwrite.origin.source}: the module updates "{name}" in each call, but '
                "the model starts each from its present value.",
                stacklevel=5,
            )

    def _name_of_stored(self, tensor: Tensor, reader: Origin) -> str | None:
        if id(tensor) not in self._stored and self._tape.knows(tensor):
            value = self._tape.value_of(tensor)
            if value.memory.is_new or value in self._translation.names:
                raise refusal(reader, "its backward reads a tensor that it was not given.")
        return self._stored.get(id(tensor))

    def _apply_hooks(self, value: Value) -> None:
        """The first hook to run on the gradient lies furthest from the value."""
        names = self._translation.names
        for hook in reversed(self._tape.hooks):
            if hook.value is value and value in names and (step := step_for_hook(hook)):
                self.nodes.start(step.origin, [value.geometry])
                names[value] = self._functions.call(step, [names[value]])[0]
