"""flatgrad.torch.Layer: a graph file as a module of PyTorch's."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack

from flatgrad import _model, _native
from flatgrad._arguments import Path, Readable
from flatgrad.torch._slices import Slices
from flatgrad.torch._tensors import from_array


def _capsules(tensors: Sequence[Tensor]) -> list[Any]:
    return [to_dlpack(tensor.resolve_neg().contiguous()) for tensor in tensors]


def _forward(halfway: _native.Halfway, operands: Sequence[Tensor]) -> list[Tensor]:
    return [from_array(array) for array in halfway.forward(_capsules(operands))]


def _start(ctx: Any, passes: _native.Passes, outputs: int, *operands: Tensor) -> tuple[Tensor, ...]:
    ctx.passes, ctx.halfway = passes, _native.Halfway(passes)
    results = _forward(ctx.halfway, operands)
    ctx.save_for_backward(*operands)
    ctx.mark_non_differentiable(*results[outputs:])
    return tuple(results)


def _finish(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
    operands = ctx.saved_tensors
    # A graph outlives its backward pass, and would hold the memory that the next step needs.
    halfway, ctx.halfway = ctx.halfway, None
    if halfway is None:
        halfway = _native.Halfway(ctx.passes)
        _forward(halfway, operands)
    floats = [upstreams[index] for index in ctx.passes.floats]
    gradients = iter(halfway.backward(_capsules([*operands, *floats])))
    return tuple(from_array(next(gradients)) if wanted else None for wanted in ctx.needs_input_grad)


class LayerFunction(torch.autograd.Function):
    forward = staticmethod(_start)
    backward = staticmethod(torch.autograd.function.once_differentiable(_finish))


class _Graph:
    """What a layer's copies share."""

    def __init__(self, model: _model.Model) -> None:
        self.native = _native.Layer(model._model)
        self.inputs = self.native.inputs()
        self.outputs = self.native.outputs()
        self.shapes = [model.inputs[name].shape for name in self.inputs]
        self.has_statistics = self.native.has_statistics()
        self.can_slice: dict[tuple[int, ...], bool] = {}  # By the inputs that hold samples.
        self.passes: dict[tuple[bool, ...], _native.Passes] = {}

    def __deepcopy__(self, memo: Any) -> _Graph:
        return self


class Layer(nn.Module):
    """A model or its file as a module, whose parameters flatgrad reads in place.

    It takes the model's inputs in order or by name. It returns the output, or a tuple of the
    outputs and any stored losses. The constructor's keywords are those of `flatgrad.load`.
    """

    def __init__(self, model: _model.Model | Path | bytes | Readable, **options: Any) -> None:
        super().__init__()
        if not isinstance(model, _model.Model):
            model = _model.load(model, **options)
        elif options:
            raise TypeError("a model that is loaded already takes no options.")
        self._graph = _Graph(model)
        self._places: list[tuple[nn.Module, str, bool]] = []  # And whether each is transposed.
        for name, trains, is_transposed, array in self._graph.native.weights_of(model._model):
            tensor = from_array(array).T.contiguous() if is_transposed else from_array(array)
            owner, key = self._place_for(name)
            if trains:
                owner.register_parameter(key, nn.Parameter(tensor, tensor.is_floating_point()))
            else:
                owner.register_buffer(key, tensor)
            self._places.append((owner, key, is_transposed))
        self.train(self._graph.native.trains())

    def _place_for(self, name: str) -> tuple[nn.Module, str]:
        """Dots make submodules, so that the state_dict has the names of the exported module."""
        *path, key = (part or "_" for part in name.split("."))
        owner: nn.Module = self
        for part in path:
            while hasattr(owner, part) and part not in owner._modules:
                part += "_"
            if part not in owner._modules:
                owner.add_module(part, nn.Module())
            owner = owner._modules[part]
        while hasattr(owner, key):
            key += "_"
        return owner, key

    def _weights(self) -> list[Tensor]:
        return [getattr(owner, key) for owner, key, _ in self._places]

    def _bind(self, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> list[Tensor]:
        names = self._graph.inputs
        if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
            given = [f"{len(args)} without a name"] * bool(args) + list(kwargs)
            raise TypeError(
                f"the inputs are {', '.join(names)}, but it got {', '.join(given) or 'none'}."
            )
        inputs = [*args, *(kwargs[name] for name in names[len(args) :])]
        for name, tensor in zip(names, inputs, strict=True):
            if not isinstance(tensor, Tensor):
                raise TypeError(f'input "{name}" must be a tensor, not {type(tensor).__name__}.')
        return inputs

    def forward(self, /, *args: Tensor, **kwargs: Tensor) -> Any:
        inputs, graph = self._bind(args, kwargs), self._graph
        slices = Slices(graph.shapes, inputs)
        results = slices.run(self._run) if self._may_slice(slices) else self._run(inputs)
        return results[0] if len(results) == 1 else tuple(results)

    def _may_slice(self, slices: Slices) -> bool:
        """A batch norm that trains would see other samples than those of the batch."""
        known = self._graph.can_slice
        if not slices.applies or (self.training and self._graph.has_statistics):
            return False
        if slices.sampled not in known:
            run = functools.partial(self._run, training=False)
            known[slices.sampled] = slices.keeps_samples_apart(run)
        return known[slices.sampled]

    def _run(self, inputs: Sequence[Tensor], training: bool | None = None) -> Sequence[Tensor]:
        operands = [*inputs, *self._weights()]
        training = self.training if training is None else training
        is_tracked = torch.is_grad_enabled()
        wanted = [is_tracked and tensor.requires_grad for tensor in operands]
        graph, key = self._graph, (training, *wanted)
        if key not in graph.passes:
            graph.passes[key] = graph.native.prepare(_capsules(operands), wanted, training)
        passes, count = graph.passes[key], len(graph.outputs)
        if passes.is_random:
            operands.append(torch.randint(1 << 53, ()))
        if any(wanted):
            results = LayerFunction.apply(passes, count, *operands)
        else:
            results = _forward(_native.Halfway(passes), operands)
        for index, statistic in zip(passes.updated, results[count:], strict=True):
            operands[index].data.copy_(statistic)  # No gradient in training mode depends on it.
        return results[:count]

    def to_model(self) -> _model.Model:
        """Gives the model with a copy of the present weights, to save or to serve."""
        pairs = zip(self._weights(), self._places, strict=True)
        weights = [tensor.T if is_transposed else tensor for tensor, (*_, is_transposed) in pairs]
        return _model.Model(self._graph.native.with_weights(_capsules(weights)))

    def extra_repr(self) -> str:
        return f"{', '.join(self._graph.inputs)} -> {', '.join(self._graph.outputs)}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Layer:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_graph": self.to_model()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_graph": _Graph(state["_graph"])})
