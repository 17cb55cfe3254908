"""A call in a model, said in the terms of an operation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]
Params = dict[str, Any]


class NotJudged(Exception):
    """A call was seen, and cannot be judged. The message says why."""


@dataclass
class Reading:
    """It is made before the call, and copies what the call could overwrite."""

    op: str
    inputs: Tensors
    params: Params
    outputs: Callable[[Any], Tensors]
    """Takes what the call returned."""
    kernel: object
    """Calls with the same kernel and type share their measured precision."""
    rerun: Callable[[Tensors, Params], Tensors] | None = None
    """Calls the kernel on other values, for the probes. It changes nothing in the model."""
    stock: Callable[[], Any] | None = None
    """Makes the call on the CPU, with the library's own plain code. If that fails too, the module
    has another formula than the operation."""
    batch: int | None = None
    """The number of sequences of an attention call, if they all have one length."""
    precision: Params = field(default_factory=dict)
    """What the module's code is known to round, where no probe measures it."""


@dataclass(frozen=True)
class Reader:
    op: str
    read: Callable[..., Reading]
    """Takes the function that is being called, and then its arguments."""


def need(holds: Any, reason: str) -> None:
    if not holds:
        raise NotJudged(reason)


def plain(x: Any) -> torch.Tensor:
    """The tensor itself, outside of autograd."""
    need(type(x) in (torch.Tensor, torch.nn.Parameter), f"it takes a {type(x).__name__}")
    need(not x.is_meta and not x.is_nested, "a tensor is nested, or has no values")
    return x.detach()


def snapshot(x: Any) -> torch.Tensor:
    return plain(x).clone(memory_format=torch.contiguous_format)


def rows(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1])


def as_multiplied(x: torch.Tensor) -> torch.Tensor:
    """An operand as a matrix product gets it, which under autocast is in 16 bits."""
    device = x.device.type
    if torch.is_autocast_enabled(device) and x.is_floating_point():
        return x.to(torch.get_autocast_dtype(device))
    if x.dtype == torch.float32 and device == "cuda":
        setting = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
        is_tf32 = setting == "tf32" if setting else torch.backends.cuda.matmul.allow_tf32
        need(not is_tf32, "TF32 is on, and no precision describes it")
    return x


def first(result: Any) -> torch.Tensor:
    return plain(result[0] if isinstance(result, tuple | list) else result)
