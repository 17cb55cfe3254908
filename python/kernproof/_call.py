"""Runs one request through an adapter, and builds the reply."""

import inspect
import json
import os
import traceback
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from . import _graphs
from ._memory import NAMES, Buffer
from ._registry import Kernel, Unsupported
from ._timing import median_ms

Reply = tuple[dict[str, Any], list[torch.Tensor]]


class Misfit(Exception):
    """The adapter returned something that cannot be an output."""


def device_of(kernel: Kernel) -> torch.device:
    return torch.device(kernel.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def answer(kernel: Kernel, request: dict[str, Any], buffers: list[Buffer]) -> Reply:
    """The reply, and the tensors whose bytes follow it."""
    device = device_of(kernel)
    try:
        if not request["outputs"]:
            return {"status": "done", "result": _result(kernel, request["params"])}, []
        try:
            _graphs.place(request.get("graph", {}), buffers, device)
        except (torch.OutOfMemoryError, OSError) as error:
            raise Unsupported(f"the tensors do not fit on {device}") from error
        return _run(kernel, request, buffers, device)
    except Unsupported as refusal:
        return {"status": "unsupported", "reason": str(refusal) or "no reason given"}, []
    except Misfit as misfit:
        return {"status": "wrong", "reason": str(misfit)}, []
    except (Exception, SystemExit) as error:
        return {"status": "failed", "reason": describe(error), "healthy": _is_healthy(device)}, []


def describe(error: BaseException) -> str:
    """One line, then the traceback from the adapter's first frame on."""
    frames = error.__traceback__
    while frames and _is_harness(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    headline = f"{type(error).__name__}: {error}".splitlines()[0]
    details = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return headline[:300] if details == headline else f"{headline[:300]}\n{details[-6000:]}"


def _is_harness(file: str) -> bool:
    return os.path.dirname(file) == os.path.dirname(__file__) or "importlib" in file


def _result(kernel: Kernel, params: dict[str, Any]) -> dict[str, Any]:
    """Of an operation without tensors, for which a refusal is a result."""
    takes_tensors = len(inspect.signature(kernel.function).parameters) > 1
    try:
        result = kernel.function(params, {}) if takes_tensors else kernel.function(params)
    except ValueError as refusal:
        return {"error": str(refusal)}
    if not isinstance(result, Mapping):
        raise Misfit(f"the adapter returned a {type(result).__name__}, not a dict")
    try:
        return dict(json.loads(json.dumps(dict(result), allow_nan=False, default=_as_list)))
    except (TypeError, ValueError) as error:
        raise Misfit(f"the result is not JSON: {error}") from error


def _as_list(array: Any) -> Any:
    if not hasattr(array, "tolist"):
        raise TypeError(f"it holds a {type(array).__name__}")
    return array.tolist()


def _run(
    kernel: Kernel, request: dict[str, Any], buffers: list[Buffer], device: torch.device
) -> Reply:
    def views(kind: str) -> dict[str, torch.Tensor]:
        return {name: buffers[view["buffer"]].view(view) for name, view in request[kind].items()}

    arguments = [dict(request["params"]), views("inputs"), views("outputs")]
    call = partial(kernel.function, *arguments[: 3 if _takes_outputs(kernel) else 2])
    reply: dict[str, Any] = {"status": "done"}
    if callable(kernel.precision):
        reply["precision"] = dict(kernel.precision(request["params"], views("inputs")))
    with torch.no_grad():
        returned = _graphs.run(request.get("graph", {}), call, buffers, device.type == "cuda")
        _synchronize(device)
        retyped = _store(returned, views("outputs"))
        changes = [buffer.changes() for buffer in buffers]
        if request["time"] and device.type == "cuda":
            reply["ms"] = median_ms(call)

    def is_omitted(name: str, view: dict[str, Any]) -> bool:
        in_place = view in request["inputs"].values()
        return not (in_place or changes[view["buffer"]] or (returned or {}).get(name) is not None)

    reply["buffers"] = [index for index, parts in enumerate(changes) if parts]
    reply["retyped"] = [(name, NAMES[tensor.dtype]) for name, tensor in retyped.items()]
    reply["omitted"] = [name for name, view in request["outputs"].items() if is_omitted(name, view)]
    return reply, [part for parts in changes for part in parts] + list(retyped.values())


def _takes_outputs(kernel: Kernel) -> bool:
    parameters = list(inspect.signature(kernel.function).parameters.values())[2:3]
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return any(
        p.kind in positional and (p.default is p.empty or p.name == "outputs") for p in parameters
    )


def _store(returned: Any, offered: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies results into their buffers. Returns those whose type is not their buffer's."""
    if returned is not None and not isinstance(returned, Mapping):
        example = f'{{"{max(offered, key=lambda name: offered[name].dim())}": tensor}}'
        raise Misfit(f"the adapter returned a {type(returned).__name__}, not a dict like {example}")
    retyped = {}
    for name, value in (returned or {}).items():
        if name not in offered:
            raise Misfit(f"`{name}` is no output; the outputs are {', '.join(offered)}")
        if value is None:
            continue
        if not isinstance(value, torch.Tensor) and not hasattr(value, "__dlpack__"):
            raise Misfit(f"`{name}` is a {type(value).__name__}, not a tensor")
        tensor = value if isinstance(value, torch.Tensor) else torch.from_dlpack(value)
        buffer = offered[name]
        if tensor.shape != buffer.shape:
            raise Misfit(f"`{name}` has shape {list(tensor.shape)}; expected {list(buffer.shape)}")
        if tensor.dtype not in NAMES:
            raise Misfit(f"`{name}` has type {tensor.dtype}; expected {NAMES[buffer.dtype]}")
        if tensor.dtype != buffer.dtype:
            retyped[name] = tensor.detach().cpu().contiguous()
        elif (tensor.data_ptr(), tensor.stride()) != (buffer.data_ptr(), buffer.stride()):
            # The result may be another view of the same memory.
            buffer.copy_(tensor.clone())
    return retyped


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def _is_healthy(device: torch.device) -> bool:
    try:
        _synchronize(device)
    except RuntimeError:
        return False
    return True
