"""Captures an adapter's call in a CUDA graph, and replays it on new data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ._memory import Buffer
from ._registry import Unsupported


@dataclass
class Captured:
    graph: Any
    buffers: list[Buffer]
    returned: Any


_CAPTURED: dict[int, Captured] = {}


def place(order: dict[str, int], buffers: list[Buffer], device: torch.device) -> None:
    """Puts the buffers on the device: for a replay, where those of its capture are."""
    if order and device.type not in ("cpu", "cuda"):
        raise Unsupported(f"a call on {device.type} cannot be captured in a graph")
    if not order or order.get("capture") == 0:
        _CAPTURED.clear()
    if "replay" in order:
        for buffer, earlier in zip(buffers, _CAPTURED[order["replay"]].buffers, strict=True):
            buffer.replace(earlier)
    else:
        for buffer in buffers:
            buffer.place(device)


def run(order: dict[str, int], call: Callable[[], Any], buffers: list[Buffer], on_gpu: bool) -> Any:
    """Without a GPU there is no graph, but the tensors still keep their addresses."""
    if "capture" in order:
        graph, returned = _capture(call, buffers) if on_gpu else (None, None)
        _CAPTURED[order["capture"]] = Captured(graph, buffers, returned)
    if not order or not on_gpu:
        return call()
    captured = _CAPTURED[order.get("capture", order.get("replay", 0))]
    captured.graph.replay()
    return captured.returned


def _capture(call: Callable[[], Any], buffers: list[Buffer]) -> tuple[Any, Any]:
    # The first call may compile. The second shows whether it waits for the GPU, before that could
    # spoil a capture.
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    try:
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph):
            returned = call()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise Unsupported(f"the call cannot be captured in a CUDA graph: {cause}") from error
    for buffer in buffers:
        buffer.replace(buffer)
    return graph, returned
