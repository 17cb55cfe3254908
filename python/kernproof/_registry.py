"""The `kernel` decorator, and what it records."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Precision = Mapping[str, Any] | Callable[[dict[str, Any], dict[str, Any]], Mapping[str, Any]]


class Unsupported(Exception):
    """Raise this, with the reason, for a call that the kernel does not serve."""


class Unavailable(ImportError):
    """A library that an adapter needs is missing. The message says what to install."""


class Misfit(Exception):
    """The adapter returned something that cannot be an output."""


@dataclass(frozen=True)
class Kernel:
    op: str
    function: Callable[..., Any]
    """Makes the whole call."""
    plan: Callable[..., Any]
    """The adapter itself, which may stop before the kernel and return a function that runs it."""
    device: str | None
    precision: Precision
    fixed: Mapping[str, Any]
    supports: Mapping[str, list[Any]]


KERNELS: list[Kernel] = []
NUMPY = "numpy"


def kernel(
    op: str,
    *,
    device: str | None = None,
    precision: Precision | None = None,
    fixed: Mapping[str, Any] | None = None,
    supports: Mapping[str, Any] | None = None,
) -> Callable[[Function], Function]:
    """Registers `function(params, tensors)` or `function(params, tensors, outputs)` for `op`.

    It returns its outputs, or only plans the call and returns a function that runs the kernel.

    device: where the tensors are put; by default "cuda" if torch has it, else "cpu". With
        "numpy" they are NumPy arrays, and torch is not needed.
    precision: what the kernel rounds, or a function of `params` and `tensors` that says so.
    fixed: parameters that the kernel cannot vary. They replace the case's.
    supports: the values that it serves, such as {"head_size": [128]} or
        {"head_size": {"multiple_of": 64}}.
    """
    if not isinstance(op, str):
        raise TypeError('name the operation: @kernproof.kernel("attention")')
    served = {key: _as_list(values) for key, values in (supports or {}).items()}

    def register(function: Function) -> Function:
        whole = _with_run(function)
        KERNELS.append(Kernel(op, whole, function, device, precision or {}, fixed or {}, served))
        return function

    return register


def keep_only(*functions: Callable[..., Any]) -> None:
    """Picks among the registered kernels of ready adapters, where an operation has several."""

    def is_dropped(kernel: Kernel) -> bool:
        is_ready = kernel.function.__module__.startswith("kernproof.adapters.")
        return is_ready and kernel.plan not in functions

    KERNELS[:] = [kernel for kernel in KERNELS if not is_dropped(kernel)]


def bind(
    kernel: Kernel, params: dict[str, Any], inputs: dict[str, Any], outputs: dict[str, Any]
) -> Callable[[], Any]:
    arguments = [params, inputs, outputs]
    return functools.partial(kernel.function, *arguments[: 3 if takes_outputs(kernel) else 2])


def takes_outputs(kernel: Kernel) -> bool:
    parameters = list(inspect.signature(kernel.function).parameters.values())[2:3]
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return any(
        p.kind in positional and (p.default is p.empty or p.name == "outputs") for p in parameters
    )


def results(returned: Any, offered: dict[str, Any]) -> dict[str, Any]:
    """The outputs that an adapter has returned."""
    if returned is not None and not isinstance(returned, Mapping):
        example = f'{{"{max(offered, key=lambda name: offered[name].ndim)}": tensor}}'
        raise Misfit(f"the adapter returned a {type(returned).__name__}, not a dict like {example}")
    for name in returned or {}:
        if name not in offered:
            raise Misfit(f"`{name}` is not an output; the outputs are {', '.join(offered)}")
    return {name: value for name, value in (returned or {}).items() if value is not None}


def _with_run(plan: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plan)
    def whole(*arguments: Any) -> Any:
        planned = plan(*arguments)
        return planned() if callable(planned) else planned

    return whole


def _as_list(values: Any) -> list[Any]:
    several = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    return list(values) if several else [values]
