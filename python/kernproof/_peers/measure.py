"""Every peer by its name, and how it is timed."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from .._timing import median_host_ms
from . import attention
from .contest import Contenders, Request, fastest, normal
from .limits import limits


def topk(request: Request) -> Contenders:
    given = request["inputs"]["logits"]
    run = partial(torch.topk, normal(given["dtype"], *given["shape"]), request["params"]["k"])
    for in_order in False, True:
        yield f"sorted={in_order}", partial(run, sorted=in_order)


def scaled_mm(request: Request) -> Contenders:
    inputs = request["inputs"]
    a, w = (normal("e4m3", *inputs[name]["shape"]) for name in "aw")
    a_scale, w_scale = (
        torch.rand(inputs[name]["shape"], device="cuda") / 100 for name in ("a_scale", "w_scale")
    )
    # cuBLAS takes block scales only in this layout, and only with promoted sums.
    operands = a, w.T, a_scale.T.contiguous().T, w_scale.T
    yield "1 x 128 and 128 x 128", partial(torch._scaled_mm, *operands, out_dtype=torch.bfloat16)


def seconds_at_fp8_rate(request: Request) -> float:
    rate = limits().fp8_flop
    if rate is None:
        raise RuntimeError("this GPU has no FP8 tensor cores")
    return float(request["flop"] / rate)


def seconds_to_read_experts(request: Request) -> float:
    weights = (given for name, given in request["inputs"].items() if name.startswith(("w1", "w2")))
    return float(sum(given["used_bytes"] for given in weights) / limits().bytes)


KERNELS: dict[str, Callable[[Request], Contenders]] = {
    "cudnn": attention.cudnn,
    "flex": attention.flex,
    "modelopt": attention.modelopt,
    "torch-f64": attention.f64_on_cpu,
    "torch-scaled-mm": scaled_mm,
    "torch-topk": topk,
}
BASELINES: dict[str, Callable[[Request], float]] = {
    "copy": lambda request: request["bytes"] / limits().bytes,
    "cublas-bf16": lambda request: request["flop"] / limits().bf16_flop,
    "cublas-fp8": seconds_at_fp8_rate,
    "read-experts": seconds_to_read_experts,
}


def measure(request: Request, gpu: int, reply: dict[str, Any]) -> None:
    """Fills in the reply step by step, so that a peer that fails leaves the limits in it."""
    peer, name = request["peer"], f"{request['id']} with {request['peer']}"
    reply["version"] = f"PyTorch {torch.__version__}"
    if request["threads"]:
        torch.set_num_threads(request["threads"])
        reply["ms"], reply["settings"] = fastest(name, KERNELS[peer](request), median_host_ms)
        return
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch has no CUDA device")
    torch.cuda.set_device(gpu)
    reply["version"] += f", cuDNN {torch.backends.cudnn.version()}"
    reply["limits"] = asdict(limits())
    if peer in BASELINES:
        reply["ms"] = 1e3 * BASELINES[peer](request)
    elif peer is not None:
        reply["ms"], reply["settings"] = fastest(name, KERNELS[peer](request))
