"""Finds the fastest of several ways to make one call."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._invoke import DTYPES
from .._timing import median_ms

Request = dict[str, Any]
Run = Callable[[], object]
# What sets each way apart, and the call.
Contenders = Iterable[tuple[str, Run]]


def fastest(
    name: str, contenders: Contenders, time: Callable[[Run], float] = median_ms
) -> tuple[float, str]:
    """The least time, and its settings. Settings that do not work here are passed over."""
    timed, failure = [], None
    for settings, run in contenders:
        try:
            timed.append((time(run), settings))
            outcome = f"{timed[-1][0]:.4f} ms"
        except Exception as error:
            failure, outcome = error, "fails: " + " ".join(str(error).split())[:200]
        print(f"  {name}, {settings}: {outcome}", file=sys.stderr)
    if not timed and failure:
        raise failure
    return min(timed)


def normal(dtype: str, *shape: int, device: str = "cuda") -> torch.Tensor:
    """Like the inputs of a case, FP8 values use most of their range."""
    if DTYPES[dtype].itemsize > 1:
        return torch.randn(shape, dtype=DTYPES[dtype], device=device)
    return (100 * torch.randn(shape, device=device)).clamp(-448, 448).to(DTYPES[dtype])
