"""Functions of transformers that a kernel of the hub may replace."""

import inspect
from typing import Any

import torch


def is_function(module: Any) -> bool:
    """The package `kernels` makes a module of each such function."""
    return type(module).__name__ == "Func" and isinstance(module, torch.nn.Module)


def function_of(called: Any) -> Any:
    if not is_function(called):
        return called
    return inspect.getclosurevars(type(called).forward).nonlocals["func"]
