"""Runs one request through an adapter, and builds the reply."""

import inspect
import json
import os
import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from . import _graphs, _untested
from ._invoke import NAMES, Misfit, bind, device_of, store, takes_outputs
from ._lookups import Watched
from ._memory import Buffer
from ._registry import Kernel, Unavailable, Unsupported
from ._timing import adapter_ms

Reply = tuple[dict[str, Any], list[torch.Tensor]]


def answer(kernel: Kernel, request: dict[str, Any], buffers: list[Buffer]) -> Reply:
    """The reply, and the tensors whose bytes follow it."""
    device = device_of(kernel)
    _untested.take()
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
    if isinstance(error, Unavailable):
        return str(error)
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

    params, inputs = Watched(request["params"]), Watched(views("inputs"))
    call = bind(kernel, params, inputs, views("outputs"))
    reply: dict[str, Any] = {"status": "done"}
    if callable(kernel.precision):
        reply["precision"] = dict(kernel.precision(request["params"], views("inputs")))
    with torch.no_grad():
        returned = _graphs.run(request.get("graph", {}), call, buffers, device.type == "cuda")
        _synchronize(device)
        retyped = store(returned, views("outputs"))
        changes = [buffer.changes() for buffer in buffers]
        if request["time"] and device.type == "cuda":
            planner = replace(kernel, function=kernel.plan)
            plan = bind(planner, dict(request["params"]), views("inputs"), views("outputs"))
            reply["ms"] = adapter_ms(plan)

    def is_omitted(name: str, view: dict[str, Any]) -> bool:
        if view in request["inputs"].values() or (returned or {}).get(name) is not None:
            return False
        # A right result may have the bytes that its buffer started with, such as all -1.
        may_be_written = takes_outputs(kernel) and name not in request.get("optional", [name])
        return not (may_be_written or changes[view["buffer"]])

    # The first release's runner sends no `optional`, and refuses keys that it does not know.
    if "optional" in request:
        reply["not_tested"] = _untested.take()
        reply["looked_up"] = sorted(params.looked_up() | inputs.looked_up())
    reply["buffers"] = [index for index, parts in enumerate(changes) if parts]
    reply["retyped"] = [(name, NAMES[tensor.dtype]) for name, tensor in retyped.items()]
    reply["omitted"] = [name for name, view in request["outputs"].items() if is_omitted(name, view)]
    return reply, [part for parts in changes for part in parts] + list(retyped.values())


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def _is_healthy(device: torch.device) -> bool:
    try:
        _synchronize(device)
    except RuntimeError:
        return False
    return True
