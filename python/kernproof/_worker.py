"""Serves an adapter over the worker protocol: `python -m kernproof._worker TARGET`."""

import contextlib
import faulthandler
import importlib
import inspect
import json
import os
import sys
from types import ModuleType
from typing import Any, BinaryIO

from . import _origin
from ._floors import require_torch
from ._load import load
from ._registry import NUMPY, Kernel, Unavailable
from ._replies import describe

PROTOCOL = 1
LARGE_REQUEST_BYTES = 1 << 30
TYPE_NAMES = {
    "float64": "f64",
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e4m3fnuz": "e4m3fnuz",
    "float8_e5m2": "e5m2",
    "int64": "i64",
    "int32": "i32",
}


def main(target: str) -> None:
    requests, replies = _take_pipes()
    faulthandler.enable()
    try:
        before = set(sys.modules)
        kernels = load(target)
        # Some libraries, such as Cython, put objects there that are not modules.
        added = (module for name, module in list(sys.modules.items()) if name not in before)
        loaded = [module for module in added if isinstance(module, ModuleType)]
        servers = {op: _server(kernel) for op, kernel in kernels.items()}
        # The first release's runner does not set this, and refuses keys that it does not know.
        origin = _origin.describe(target, loaded) if "KERNPROOF_RUNNER" in os.environ else {}
        _send(replies, _greeting(kernels) | origin)
    except (Exception, SystemExit) as error:
        reason = describe(error)
        if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "torch":
            reason = f"{sys.executable}: {error}; install PyTorch there, or set KERNPROOF_PYTHON"
        elif isinstance(error, ModuleNotFoundError) and target.startswith("kernproof.adapters."):
            reason = f"{error}; install the library with its dependencies"
        return _send(replies, {"protocol": PROTOCOL, "unavailable": reason})

    while line := requests.readline():
        request = json.loads(line)
        if request["op"] in kernels:
            server = servers[request["op"]]
            buffers = [server.Buffer(shape, requests) for shape in request["buffers"]]
            reply, payload = server.answer(kernels[request["op"]], request, buffers)
            _send(replies, reply, *map(server.raw, payload))
            # Free the device's memory before the next request takes its own.
            del buffers, payload
        else:
            for shape in request["buffers"]:
                requests.read(sum(end - start for start, end in shape["extents"]))
            reason = f"there is no kernel for {request['op']}"
            _send(replies, {"status": "unsupported", "reason": reason})
        if (
            sum(shape["bytes"] for shape in request["buffers"]) > LARGE_REQUEST_BYTES
            and "torch" in sys.modules
        ):
            _release_gpu_memory()


def _server(kernel: Kernel) -> Any:
    """The module that makes the kernel's calls. Only the one for torch tensors imports torch."""
    if kernel.device == NUMPY:
        return importlib.import_module("._numpy_call", __package__)
    require_torch()
    return importlib.import_module("._call", __package__)


def _release_gpu_memory() -> None:
    """PyTorch would keep a huge pool for later, and starve the other workers on the GPU."""
    import torch

    # After a fault of the GPU this fails too, and the runner is replacing the worker anyway.
    with contextlib.suppress(RuntimeError):
        torch.cuda.empty_cache()


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Moves the protocol off descriptors 0 and 1, so that no print or read can disturb it."""
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return pipes


def _greeting(kernels: dict[str, Kernel]) -> dict[str, Any]:
    def declare(kernel: Kernel) -> dict[str, Any]:
        code = getattr(inspect.unwrap(kernel.function), "__code__", None)
        return {
            "precision": {} if callable(kernel.precision) else dict(kernel.precision),
            "fixed": dict(kernel.fixed),
            "supports": {key: list(map(_spell, served)) for key, served in kernel.supports.items()},
            "source": code and (code.co_filename, kernel.function.__name__),
        }

    operations = {op: declare(kernel) for op, kernel in kernels.items()}
    with_torch = [kernel for kernel in kernels.values() if kernel.device != NUMPY]
    place = _torch_devices(with_torch) if with_torch else {"device": "cpu, NumPy"}
    return {"protocol": PROTOCOL, **place, "operations": operations}


def _torch_devices(kernels: list[Kernel]) -> dict[str, Any]:
    import torch

    from . import _hardware
    from ._invoke import device_of

    def name(device: torch.device) -> str:
        if device.type != "cuda":
            return str(device)
        if not torch.cuda.is_available():
            raise Unavailable("the adapter asks for a CUDA device, and PyTorch has none")
        return str(torch.cuda.get_device_name(device))

    devices = sorted({name(device_of(kernel)) for kernel in kernels})
    gpus = [device for device in map(device_of, kernels) if device.type in _hardware.GPU_TYPES]
    return {
        "hardware": _hardware.describe(gpus[0]) if gpus else None,
        "device": f"{' and '.join(devices)}, PyTorch {torch.__version__}",
    }


def _spell(value: Any) -> Any:
    """kernproof's name for a torch type; other values pass through."""
    return TYPE_NAMES.get(str(value).removeprefix("torch."), value)


def _send(replies: BinaryIO, message: dict[str, Any], *payload: memoryview) -> None:
    def fallback(value: Any) -> Any:
        return value.item() if hasattr(value, "item") else _spell(str(value))

    sys.stderr.flush()
    line = json.dumps(message, default=fallback, allow_nan=False, ensure_ascii=False)
    replies.writelines([line.encode(errors="replace"), b"\n", *payload])
    replies.flush()


if __name__ == "__main__":
    main(sys.argv[1])
