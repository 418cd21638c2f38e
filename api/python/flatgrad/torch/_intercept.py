"""Hands a tape what one thread does in PyTorch, for as long as a context lasts.

The dispatcher shows each op below autograd, so PyTorch builds its own graph as ever. What it does
not show is met further up: autograd.Functions, hooks, and elements that leave for Python.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from flatgrad.torch._tensors import tensors_in

if TYPE_CHECKING:
    from flatgrad.torch._tape import Tape

_ESCAPES = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__}
_PRINTS = {Tensor.__repr__, Tensor.__format__}
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_SET_DATA = Tensor.data.__set__

_tapes: dict[int, Tape] = {}  # By thread.
_lock = threading.Lock()


class _Ops(TorchDispatchMode):
    supports_higher_order_operators = True  # So that the tape can refuse one with its line.

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.tape.on_op(func, args, kwargs or {})


class _Calls(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs = self.tape, kwargs or {}
        if not tape.is_recording:
            return func(*args, **kwargs)
        if func is Tensor.register_hook:
            return tape.on_hook(*args, **kwargs)
        if func == _SET_DATA:
            return tape.on_set_data(*args)
        if func in _PRINTS or func in _ESCAPES:
            with tape.paused():
                result = func(*args, **kwargs)
            if func in _ESCAPES:
                tape.on_escape(func.__name__, args[:1], result)
            return result
        if func in _FROM_LISTS and (
            held := tensors_in([a for a in args if isinstance(a, list | tuple)])
        ):
            tape.on_escape("tensor", held)
        if func is nn.functional.one_hot and (args[1:] or [kwargs.get("num_classes", -1)])[0] > 0:
            with tape.only_validating():
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """It stands below Function.apply, so it also sees a name that was bound to that earlier."""
    apply: Callable[..., Any] = super(_SingleLevelFunction, cls).apply
    tape = _tapes.get(threading.get_ident())
    if tape is None or not tape.is_recording:
        return apply(*args, **kwargs)
    return tape.on_function(cls, apply, args, kwargs)


@contextlib.contextmanager
def intercepting(tape: Tape) -> Iterator[None]:
    thread = threading.get_ident()

    def enter(module: nn.Module, *_: Any) -> None:
        if threading.get_ident() == thread:
            tape.on_module(module)

    def leave(module: nn.Module, *_: Any) -> None:
        if threading.get_ident() == thread and tape.places.running[-1:] == [module]:
            tape.places.running.pop()

    with _lock:
        if thread in _tapes:
            raise RuntimeError("a module that is being checked or loaded cannot do so in its turn.")
        _tapes[thread] = tape
        _SingleLevelFunction.apply = classmethod(_apply)
    try:
        with (
            nn.modules.module.register_module_forward_pre_hook(enter),
            nn.modules.module.register_module_forward_hook(leave, always_call=True),
            torch.jit.optimized_execution(
                False
            ),  # It would join many ops in one of autograd's nodes.
            _Calls(tape),
            _Ops(tape),
        ):
            yield
    finally:
        with _lock:
            del _tapes[thread]
            if not _tapes:
                del _SingleLevelFunction.apply
