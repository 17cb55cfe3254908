"""Runs one failing call. It needs PyTorch and whatever the kernel needs, and exits 1 if wrong."""

import base64
import importlib.util
import json
import sys
import types
import zlib
from typing import Any

import torch


class Unsupported(Exception):
    """The kernel does not serve the call."""


_KERNELS: dict[tuple[str, str], tuple[Any, str | None]] = {}


def _kernel(op: str, device: str | None = None, **declared: Any) -> Any:
    def register(function: Any) -> Any:
        # The adapter's own function comes after one of the same name that it imports.
        _KERNELS[op, function.__name__] = function, device
        return function

    return register


# The adapter below imports this stand-in, and through it any ready adapter that is installed.
_installed = importlib.util.find_spec("kernproof")
_stand_in = sys.modules["kernproof"] = types.ModuleType("kernproof")
vars(_stand_in).update(kernel=_kernel, Unsupported=Unsupported)
_stand_in.__path__ = list(_installed.submodule_search_locations or []) if _installed else []

# ADAPTER

_HEADER, _BLOB = zlib.decompress(base64.b64decode("DATA")).split(b"\n", 1)
CALL = json.loads(_HEADER)
_TYPES = {"f64": "double", "f32": "float", "f16": "half", "bf16": "bfloat16", "u8": "uint8"}
_TYPES |= {"e4m3fnuz": "float8_e4m3fnuz"}
_TYPES |= {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "i64": "long", "i32": "int"}


def _stored(span: list[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(_BLOB[span[0] :][: span[1]]), dtype=dtype)


def _buffers(device: str) -> dict[int, torch.Tensor]:
    buffers = {}
    for index, shape in CALL["buffers"].items():
        buffer = buffers[int(index)] = torch.zeros(shape["bytes"], dtype=torch.uint8, device=device)
        for start, span in shape["extents"]:
            buffer[start : start + span[1]] = _stored(span, torch.uint8)
    return buffers


def _views(buffers: dict[int, torch.Tensor], kind: str) -> dict[str, torch.Tensor]:
    def tensor(view: dict[str, Any]) -> torch.Tensor:
        dtype = getattr(torch, _TYPES.get(view["dtype"], "uint16"))
        elements = buffers[view["buffer"]].view(dtype)
        return elements.as_strided(view["shape"], view["strides"], view["offset"] // dtype.itemsize)

    return {name: tensor(view) for name, view in CALL[kind].items()}


def _repeats(broken: dict[str, Any], output: torch.Tensor) -> bool:
    """Whether a selection holds the entries of the wrong row again, in any order."""
    wrong = _stored(broken["row"], torch.float64)
    got = output.cpu().double().flatten()[broken["start"] :][: len(wrong)]
    same = bool(got.sort().values.nan_to_num().equal(wrong.sort().values.nan_to_num()))
    print(broken["finding"] if same else "the wrong row is gone; kernproof can judge the new one")
    return same


def _is_right(check: dict[str, Any], output: torch.Tensor) -> bool:
    if "broken" in check:
        return not (check["broken"] and _repeats(check["broken"], output))
    want = _stored(check["values"], torch.float64).view(len(check["starts"]), -1)
    places = torch.tensor(check["starts"])[:, None] + torch.arange(want.shape[1])
    got, want = output.cpu().double().flatten()[places.flatten()], want.flatten()
    same = (got == want) | (want.isnan() & (got.isnan() | check["nan_is_free"]))
    error = (got - want).abs().nan_to_num(torch.inf).masked_fill(same, 0)
    bound = _stored(check["bounds"], torch.float32)
    for at in (error > bound).nonzero().flatten()[:5]:
        index = [int(i) for i in torch.unravel_index(places.flatten()[at], output.shape)]
        print(f"{check['name']}{index} is {got[at]:.6g}, expected {want[at]:.6g} ± {bound[at]:.2g}")
    if rms := check["rms"]:
        sigma = _stored(rms["sigmas"], torch.float32)
        used = (error / sigma)[sigma > 0].square().mean().sqrt() / rms["limit"]
        print(f"{check['name']}: the RMS error is {used:.2f} times its limit")
    return not (error > bound).any() and not (rms and used > 1)


def _reproduce() -> bool:
    function, device = _KERNELS[CALL["op"], CALL["function"]]
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    buffers, before = _buffers(device), _buffers(device)
    outputs = _views(buffers, "outputs")
    arguments = [CALL["params"], _views(buffers, "inputs"), outputs]
    with torch.no_grad():
        returned = function(*arguments[: min(function.__code__.co_argcount, 3)]) or {}
    results = outputs | {name: torch.as_tensor(x) for name, x in returned.items() if x is not None}

    right = True
    for check in CALL["checks"]:
        right &= results[check["name"]].shape == outputs[check["name"]].shape
        right = right and _is_right(check, results[check["name"]])
    for name, output in _views(before, "outputs").items():
        if CALL["outputs"][name] not in CALL["inputs"].values():
            output.copy_(outputs[name])
    for kind in "inputs", "outputs":
        for name, view in CALL[kind].items():
            in_place = view in CALL["inputs"].values() and view in CALL["outputs"].values()
            if not in_place and not buffers[view["buffer"]].equal(before[view["buffer"]]):
                print(f"stray write in or around `{name}`")
                right = False
    return right


if __name__ == "__main__":
    _passed = _reproduce()
    print("the result is right" if _passed else "the result is wrong")
    sys.exit(not _passed)
