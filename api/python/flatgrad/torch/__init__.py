"""Checks and loads PyTorch's modules as they are, and makes a graph file one of them.

    print(flatgrad.torch.check(module, x))      # Which line gives the NaN, or the wrong gradient?
    model = flatgrad.torch.load(module, x)      # A flatgrad.Model that trains as the module does.
    layer = flatgrad.torch.Layer("model.onnx")  # A torch.nn.Module.

Only this package needs PyTorch. docs/pytorch.md describes it.
"""

from flatgrad.torch._check import check
from flatgrad.torch._layer import Layer
from flatgrad.torch._load import load

__all__ = ["Layer", "check", "load"]
