"""Importing this ends a test as skipped, unless PyTorch is installed."""

import importlib.util
import sys

if importlib.util.find_spec("torch") is None:
    print("Skipped: it needs PyTorch.")
    sys.exit(77)

import torch
import torch.utils.checkpoint

import flatgrad.torch

__all__ = ["flatgrad", "torch"]
