"""The `kernel` decorator, and what it records."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Precision = Mapping[str, Any] | Callable[[dict[str, Any], dict[str, Any]], Mapping[str, Any]]


class Unsupported(Exception):
    """Raise this, with the reason, for a call that the kernel does not serve."""


class Unavailable(ImportError):
    """A library that an adapter needs is missing. The message says what to install."""


@dataclass(frozen=True)
class Kernel:
    op: str
    function: Callable[..., Any]
    device: str | None
    precision: Precision
    fixed: Mapping[str, Any]
    supports: Mapping[str, list[Any]]


KERNELS: list[Kernel] = []


def kernel(
    op: str,
    *,
    device: str | None = None,
    precision: Precision | None = None,
    fixed: Mapping[str, Any] | None = None,
    supports: Mapping[str, Any] | None = None,
) -> Callable[[Function], Function]:
    """Registers `function(params, tensors)` or `function(params, tensors, outputs)` for `op`.

    device: where the tensors are put; by default "cuda" if torch has it, else "cpu".
    precision: what the kernel rounds, or a function of `params` and `tensors` that says so.
    fixed: parameters that the kernel cannot vary. They replace the case's.
    supports: the values that it serves, such as {"head_size": [128]}.
    """
    if not isinstance(op, str):
        raise TypeError('name the operation: @kernproof.kernel("attention")')
    served = {key: _as_list(values) for key, values in (supports or {}).items()}

    def register(function: Function) -> Function:
        KERNELS.append(Kernel(op, function, device, precision or {}, fixed or {}, served))
        return function

    return register


def _as_list(values: Any) -> list[Any]:
    several = isinstance(values, Iterable) and not isinstance(values, str)
    return list(values) if several else [values]
