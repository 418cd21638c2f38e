"""Records a forward pass, as PyTorch runs it, in pure steps over values that never change.

A write in place gives its tensor a new value. Other tensors on that storage get theirs when they
are next read: a view from its base, as in autograd, and any other from the write.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from flatgrad._recorded import Origin
from flatgrad.torch import _steps
from flatgrad.torch._intercept import intercepting
from flatgrad.torch._memory import Edge, Geometry, Memory, Value
from flatgrad.torch._places import Places, origin_of_function, refusal
from flatgrad.torch._state import RandomState, keep_module, keep_tensor
from flatgrad.torch._steps import Hook, Operand, Step
from flatgrad.torch._tensors import is_plain, replaced, tensors_in

_LIBRARY_PREFIX = "GeneratedBackwardFor_"  # torch.library's Functions only hold one op.


def edge_of(tensor: Tensor) -> Edge | None:
    if not tensor.requires_grad:
        return None
    return (id(tensor), 0) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


@functools.cache
def _written_arguments(function: Any) -> list[tuple[int, str]]:
    """The schema of a batch norm does not tell of its statistics."""
    if torch.Tag.inplace_view in function.tags:
        return []
    return [
        (index, argument.name)
        for index, argument in enumerate(function._schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or argument.name in ("running_mean", "running_var")
    ]


def _targets(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    places = _written_arguments(function)
    if not places:
        return []
    names = [argument.name for argument in function._schema.arguments]
    if "running_mean" in names and not dict(zip(names, args, strict=False)).get("training", True):
        return []
    found = tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in places])
    return [tensor for tensor in found if is_plain(tensor)]


class Tape:
    """Its values can be read within its context. On leaving, the run's changes are undone."""

    def __init__(self, outside: Origin | None = None, *, opens_functions: bool = False) -> None:
        """Ops with no line of the user's get `outside`. An opened Function is the ops in it."""
        self._opens_functions = opens_functions
        self.steps: list[Step] = []
        self.leaves: list[tuple[Tensor, Value]] = []
        self.hooks: list[Hook] = []
        self.modules: list[nn.Module] = []
        self.names: dict[int, list[str]] = {}  # By id, of the modules' tensors. Ties have several.
        self.parameters: list[Tensor] = []
        self.buffers: list[Tensor] = []
        self.places = Places(outside)
        self._values: dict[int, tuple[Tensor, Value]] = {}  # By id.
        self._memories: dict[int, Memory] = {}
        # By id, the copies with which PyTorch applies a pending conjugation below autograd.
        self._resolved: dict[int, Tensor] = {}
        self._scratch: set[int] = set()  # The storages that were made inside a Function.
        self._reads: dict[int, Tensor] | None = None  # Inside a Function, what it has read.
        self._is_paused = False
        self._is_validating = False
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Tape:
        self._undo.enter_context(torch.inference_mode(False))
        self._undo.enter_context(torch.enable_grad())
        self._undo.callback(RandomState(python=True).restore)
        self._undo.callback(torch.clear_autocast_cache)
        torch.clear_autocast_cache()
        return self

    def __exit__(self, *_: object) -> None:
        for memory in self._memories.values():
            memory.written = None  # A cycle would hold the storage until the next collection.
            if not memory.is_new:
                memory.undo()
        self._undo.close()
        self.places.bottom = None

    def record(self, run: Callable[[], Any]) -> Any:
        self.places.bottom = sys._getframe()
        with intercepting(self):
            return run()

    @property
    def is_recording(self) -> bool:
        return not self._is_paused and self._reads is None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self._is_paused = was_paused

    @contextlib.contextmanager
    def only_validating(self) -> Iterator[None]:
        """For a function of PyTorch's that reads elements just to raise an error."""
        self._is_validating = True
        try:
            yield
        finally:
            self._is_validating = False

    # Values.

    def add_input(self, name: str, tensor: Tensor) -> Value:
        value = self.value_of(tensor)
        value.name = value.name or name
        return value

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._values

    def value_of(self, tensor: Tensor) -> Value:
        """Its present one, which then knows its edge."""
        known = self._values.get(id(tensor))
        if known is None:
            value = self._meet(tensor)
        elif known[1].overwrite is None:
            value = known[1]
        elif tensor._base is not None and id(tensor._base) in self._values:
            value = self._derive(_steps.Window, "as_strided", tensor, tensor._base)
        elif known[1].is_spared():
            value = known[1]
            value.version = len(value.memory.writes)
        else:
            value = self._overwritten(tensor, known[1], known[1].memory.written)
        value.edge = value.edge or edge_of(tensor)
        return value

    def _meet(self, tensor: Tensor) -> Value:
        memory = self._memories.get(_key(tensor))
        if memory is not None and memory.is_new:  # Another object, for elements that are known.
            return self._derive(_steps.Window, "alias", tensor, memory.first, is_tracked=False)
        value = self._bind(tensor, is_new=False)
        self.leaves.append((tensor, value))
        if id(tensor) not in self.names:
            keep_tensor(tensor, self._undo)
        if tensor.is_leaf and (hooks := tensor._backward_hooks):
            self._undo.callback(hooks.update, dict(hooks))
            for key, function in hooks.items():
                hooks[key] = Hook(value, function, origin_of_function(function))
                self.hooks.append(hooks[key])
        return value

    def _memory_of(self, tensor: Tensor, is_new: bool) -> Memory:
        key = _key(tensor)
        if key not in self._memories:
            self._memories[key] = Memory(tensor, is_new)
        return self._memories[key]

    def _bind(self, tensor: Tensor, is_new: bool = True) -> Value:
        memory = self._memory_of(tensor, is_new)
        value = Value(tensor.detach(), memory, len(memory.writes))
        self._values[id(tensor)] = tensor, value
        return value

    def _read(self, step: Step, tensor: Tensor) -> Operand:
        step.inputs.append(self.value_of(tensor))
        step.edges.append(edge_of(tensor))
        return Operand(len(step.inputs) - 1)

    def _read_arguments(self, step: _steps.Called, arguments: Any) -> None:
        def read(tensor: Tensor) -> Any:
            if not tensor.requires_grad:
                tensor = self._resolved.get(id(tensor), tensor)
            if is_plain(tensor):
                return self._read(step, tensor)
            if tensor.requires_grad and torch.is_grad_enabled():
                raise _refusal_of_kind(step, tensor)
            return tensor  # A constant, such as a graph's sparse matrix.

        step.arguments = replaced(arguments, Tensor, read)

    def _finish(self, step: Step, results: Sequence[Tensor]) -> None:
        for result in results:
            if is_plain(result):
                continue
            if step.is_tracked and any(step.edges):
                raise _refusal_of_kind(step, result)
            return self._add_escape(step)  # It is a constant to the steps that read it.
        step.outputs = [self._bind(result) for result in results]
        self.steps.append(step)

    def _add_escape(self, step: Step, result: Any = None) -> None:
        escape = _steps.Escape(op=step.op, origin=step.origin, result=result)
        escape.inputs, escape.edges = step.inputs, step.edges
        self.steps.append(escape)

    def _derive(self, kind: type[Step], op: str, tensor: Tensor, of: Tensor, **more: Any) -> Value:
        step = kind(op=op, origin=self.places.here(), **more)
        self._read(step, of)
        self._finish(step, [tensor])
        return step.outputs[0]

    def _overwritten(self, tensor: Tensor, before: Value, written: Value | None) -> Value:
        write = before.memory.writes[-1] if before.overwrite else None
        inputs = [before] if written is None else [before, written]
        origin = self.places.here() if write is None else write.origin
        step = _steps.Overwritten(op="overwrite", origin=origin, inputs=inputs)
        before.edge = before.edge or edge_of(tensor)
        step.edges = [before.edge, None][: len(inputs)]
        self._finish(step, [tensor])
        return step.outputs[0]

    def _note_writes(self, targets: Sequence[Tensor], origin: Origin) -> None:
        for target in targets:
            if _key(target) in self._memories or _key(target) not in self._scratch:
                self._memory_of(target, is_new=False).note_write(target, origin)

    # What `intercepting` reports.

    def on_module(self, module: nn.Module) -> None:
        if id(module) not in self.places.paths:
            with self.paused():
                self.add_module(module, self._new_path(module))
        self.places.running.append(module)

    def _new_path(self, module: nn.Module) -> str:
        """For one that belongs to no other."""
        kind, taken = type(module).__name__, set(self.places.paths.values())
        return next(p for n in range(len(taken) + 1) if (p := f"{kind}{n or ''}") not in taken)

    def add_module(self, root: nn.Module, path: str = "") -> None:
        for name, module in root.named_modules(prefix=path, remove_duplicate=False):
            for kind, own in (
                (self.parameters, module._parameters),
                (self.buffers, module._buffers),
            ):
                for key, tensor in own.items():
                    self._add_tensor(f"{name}.{key}" if name else key, tensor, kind)
            if id(module) not in self.places.paths:
                self.places.paths[id(module)] = name
                self.modules.append(module)
                keep_module(module, self._undo)

    def _add_tensor(self, name: str, tensor: Tensor | None, kind: list[Tensor]) -> None:
        if tensor is None:
            return
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f'"{name}" has no elements yet. Run the module once, and try again.')
        if id(tensor) not in self.names:
            kind.append(tensor)
            if id(tensor) not in self._values:
                keep_tensor(tensor, self._undo)
        self.names.setdefault(id(tensor), []).append(name)

    def on_op(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_paused:
            return function(*args, **kwargs)
        if isinstance(function, torch._ops.HigherOrderOperator):
            words = f"{function.name()} runs graphs of its own, and so cannot be captured."
            raise refusal(self.places.here(), words)
        with self.paused():
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, torch.Generator):
                    self._undo.callback(argument.set_state, argument.get_state())
            if self._reads is not None:
                return self._inner_op(function, args, kwargs, self._reads)
            return self._op(function, args, kwargs)

    def _inner_op(self, function: Any, args: Any, kwargs: Any, reads: dict[int, Tensor]) -> Any:
        operands = list(filter(is_plain, tensors_in((args, kwargs))))
        for tensor in operands:
            if id(tensor) in self._values or id(tensor) in self.names:
                reads[id(tensor)] = tensor
        if targets := _targets(function, args, kwargs):
            self._note_writes(targets, self.places.here())
        result = function(*args, **kwargs)
        self._scratch |= {_key(y) for y in tensors_in(result) if is_plain(y)} - {
            *map(_key, operands)
        }
        return result

    def _op(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        origin = self.places.here()
        step = _steps.Op(op=function._schema.name, origin=origin, function=function)
        step.is_tracked = torch.is_grad_enabled()
        name = function._opname
        if name.startswith("new_") or name.endswith("_like"):  # It reads no element.
            step.arguments = (args, kwargs)
        else:
            self._read_arguments(step, (args, kwargs))
        if torch.Tag.nondeterministic_seeded in function.tags:
            step.random = RandomState(python=False)
        targets = _targets(function, args, kwargs)
        roots = self._prepare_writes(step, targets)
        result = function(*args, **kwargs)
        results = tensors_in(result)
        if name == "clone" and step.is_tracked and (args[0].is_conj() or args[0].is_neg()):
            self._resolved |= {id(result): args[0]} if args[0].requires_grad else {}
        if not results and not targets:
            if result is not None and not self._is_validating:
                self._add_escape(step, result)
            return result
        if step.view is None:
            self._finish(step, results + [x for x in roots if all(x is not y for y in results)])
        else:
            self._finish(step, roots)
        for index, root in zip(step.written, roots, strict=True):
            written = self._values[id(root)][1]
            written.memory.written = written
            if root.requires_grad and not step.is_tracked:
                self._overwritten(root, step.inputs[index], written)
        return result

    def _prepare_writes(self, step: _steps.Op, targets: list[Tensor]) -> list[Tensor]:
        """Gives the tensors that get new values."""
        step.written = [step.inputs.index(self._values[id(target)][1]) for target in targets]
        roots = targets
        if len(targets) == 1 and (base := targets[0]._base) is not None:
            if base.dtype != targets[0].dtype:
                raise refusal(step.origin, f"{step.op} writes into a view of another dtype.")
            step.view, roots = Geometry.of(targets[0]), [base]
            step.inputs[step.written[0]] = self.value_of(base)
            step.edges[step.written[0]] = edge_of(base)
        self._note_writes(targets, step.origin)
        return roots

    def on_function(self, cls: Any, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._opens_functions or cls.__name__.startswith(_LIBRARY_PREFIX):
            return apply(*args, **kwargs)
        if cls is CheckpointFunction and any(x.requires_grad for x in tensors_in(args)):
            return args[0](*args[2:])  # Its backward would be a second run of autograd's engine.
        with self.paused():
            operands = tensors_in(args)
            device = operands[0].device.type if operands else "cpu"
            autocast = {
                "device_type": device,
                "enabled": torch.is_autocast_enabled(device),
                "dtype": torch.get_autocast_dtype(device),
            }
            step = _steps.Custom(
                op=cls.__name__,
                origin=self.places.here(),
                is_tracked=torch.is_grad_enabled(),
                random=RandomState(python=True),
                function=cls,
                autocast=autocast,
            )
            self._read_arguments(step, (args, kwargs))
            step.given = len(step.inputs)
        reads = self._reads = {}
        try:
            result = apply(*args, **kwargs)
        finally:
            self._reads = None
        with self.paused():
            given = {id(tensor) for tensor in operands}
            for key, tensor in reads.items():
                if key not in given:
                    step.inputs.append(self.value_of(tensor))
                    step.edges.append(None)
                    step.captured.append(tensor)
            self._finish(step, tensors_in(result))
        return result

    def on_hook(self, tensor: Tensor, hook: Any) -> Any:
        with self.paused():
            watched = Hook(self.value_of(tensor), hook, self.places.here())
            handle = tensor.register_hook(watched)
        self.hooks.append(watched)
        self._undo.callback(handle.remove)
        return handle

    def on_set_data(self, tensor: Tensor, data: Tensor) -> None:
        with self.paused():
            before, written = self.value_of(tensor), self.value_of(data)
            tensor.data = data
            self._overwritten(tensor, before, written)

    def on_escape(self, op: str, tensors: Sequence[Tensor], result: Any = None) -> None:
        with self.paused():
            step = _steps.Escape(op=op, origin=self.places.here(), result=result)
            for tensor in filter(is_plain, tensors):
                self._read(step, tensor)
        self.steps.append(step)

    # For those who read the tape.

    def behind(self, values: Sequence[Value]) -> set[Value]:
        """Those values, and all that they depend on."""
        needed = set(values)
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
        return needed

    def owners(self) -> dict[Edge, Value]:
        """For each edge, the first value that had it. Any later one only passes gradients on."""
        owners: dict[Edge, Value] = {}
        made = (value for step in self.steps for value in step.outputs)
        for value in (*(value for _, value in self.leaves), *made):
            if value.edge is not None:
                owners.setdefault(value.edge, value)
        return owners


def _refusal_of_kind(step: Step, tensor: Tensor) -> NotImplementedError:
    words = f"{step.op} works on a {tensor.type()} that is not dense, which cannot be captured."
    return refusal(step.origin, words)
