"""Runs one request through an adapter that takes torch tensors, and builds the reply."""

from dataclasses import replace
from typing import Any

import torch

from . import _graphs
from ._invoke import NAMES, device_of, store
from ._lookups import Watched
from ._memory import Buffer, raw
from ._registry import Kernel, Unsupported, bind
from ._replies import done, reply_to
from ._timing import adapter_ms

__all__ = ["Buffer", "answer", "raw"]
Reply = tuple[dict[str, Any], list[torch.Tensor]]


def answer(kernel: Kernel, request: dict[str, Any], buffers: list[Buffer]) -> Reply:
    """The reply, and the tensors whose bytes follow it."""
    device = device_of(kernel)

    def run() -> Reply:
        try:
            _graphs.place(request.get("graph", {}), buffers, device)
        except (torch.OutOfMemoryError, OSError) as error:
            raise Unsupported(f"the tensors do not fit on {device}") from error
        return _run(kernel, request, buffers, device)

    return reply_to(kernel, request, run, lambda: _is_healthy(device))


def _run(
    kernel: Kernel, request: dict[str, Any], buffers: list[Buffer], device: torch.device
) -> Reply:
    def views(kind: str) -> dict[str, torch.Tensor]:
        return {name: buffers[view["buffer"]].view(view) for name, view in request[kind].items()}

    params, inputs = Watched(request["params"]), Watched(views("inputs"))
    call = bind(kernel, params, inputs, views("outputs"))
    reply: dict[str, Any] = {}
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

    looked_up = params.looked_up() | inputs.looked_up()
    reply |= done(kernel, request, returned, [bool(parts) for parts in changes], looked_up)
    reply["retyped"] = [(name, NAMES[tensor.dtype]) for name, tensor in retyped.items()]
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
