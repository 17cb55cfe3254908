"""The RMS norm and the gated activations, also with their fused FP8 quantizers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm import _custom_ops as ops

import kernproof
from kernproof.adapters._gpu import aligned, need_e4m3, packed
from kernproof.adapters._shared import E4M3, Params, Run, Tensors, need

KERNELS: Any = torch.ops._C
GROUP_SIZES = 64, 128
LEAST_SCALE = 1 / (448 * 512)
"""The fused quantizers floor each scale at this."""


def quantizer_of(params: Params, tensors: Tensors, columns: int) -> str:
    """`static`, `token` or `group`."""
    settings = params["quantize"]
    need_e4m3(E4M3)
    is_plain = settings["format"] == "e4m3fn" and not settings["pow2_scale"]
    need(is_plain and not settings["fp8_max"] and not settings["amax_limit"], "this quantizer")
    kind = settings["granularity"]
    if "scale" in tensors:
        need(kind == "tensor", "given scales for parts of a tensor")
        return "static"
    size = settings["group_size"]
    is_grouped = kind == "group" and size in GROUP_SIZES and columns % size == 0
    need(kind == "token" or is_grouped, "these cells")
    need(abs(settings["min_scale"] / LEAST_SCALE - 1) < 1e-6, "another floor for its scales")
    return str(kind)


@kernproof.kernel(
    "rms_norm",
    device="cuda",
    supports={
        "gated": False,
        "norm_weight": ["shared", "none"],
        "weight_offset": 0,
        "side_dtype": None,
        "residual_dtype": None,
    },
)
def rms_norm(params: Params, tensors: Tensors) -> Run:
    x, eps = aligned(tensors["x"]), params["eps"]
    weight = packed(tensors["weight"]) if "weight" in tensors else None
    # The kernels work in place, and a case's inputs must stay as they are.
    outputs = {"residual": packed(tensors["residual"]).clone()} if "residual" in tensors else {}
    residual = outputs.get("residual")
    if params["quantize"]:
        need(weight is not None and x.dim() == 2, "a quantizer with heads, or without a weight")
        quantize = plan_quantized_norm(params, tensors, packed(x), weight, residual)
        return lambda: outputs | dict(zip(("q", "scale"), quantize(), strict=True))

    y = outputs["y"] = packed(x).clone()

    def run() -> Tensors:
        if residual is None:
            ops.rms_norm(y, x, weight, eps)
        else:
            ops.fused_add_rms_norm(y.flatten(0, -2), residual.flatten(0, -2), weight, eps)
        return outputs

    return run


def plan_quantized_norm(
    params: Params, tensors: Tensors, x: torch.Tensor, weight: Any, residual: Any
) -> Callable[[], tuple[torch.Tensor, torch.Tensor]]:
    kind, eps = quantizer_of(params, tensors, x.shape[1]), params["eps"]
    if kind == "token":
        return partial(ops.rms_norm_dynamic_per_token_quant, x, weight, eps, E4M3, None, residual)
    if kind == "group":
        cell = [1, params["quantize"]["group_size"]]
        return partial(ops.rms_norm_per_block_quant, x, weight, eps, E4M3, cell, None, residual)
    q, scale = torch.empty_like(x, dtype=E4M3), packed(tensors["scale"])

    def run() -> tuple[torch.Tensor, torch.Tensor]:
        if residual is None:
            KERNELS.rms_norm_static_fp8_quant(q, x, weight, scale, eps)
        else:
            KERNELS.fused_add_rms_norm_static_fp8_quant(q, x, residual, weight, scale, eps)
        return q, scale

    return run


@kernproof.kernel("gated_activation", device="cuda")
def gated_activation(params: Params, tensors: Tensors) -> Run:
    x, limit = packed(tensors["x"]), params["limit"]
    is_silu, has_halves = params["activation"] == "silu", params["layout"] == "halves"
    is_plain = has_halves and (limit, params["alpha"], params["up_offset"]) == (None, 1, 0)
    if params["quantize"]:
        need(is_silu and is_plain, "a quantizer after anything but the plain SiLU")
        return plan_quantized_silu(params, tensors, x)
    options: tuple[float, ...] = ()
    if is_plain:
        kernel = getattr(KERNELS, f"{params['activation']}_and_mul")
    elif has_halves:
        need(is_silu and limit, "factors without a limit, or a limit without SiLU")
        kernel = KERNELS.silu_and_mul_with_clamp
        options = limit, params["alpha"], params["up_offset"]
    else:
        need(is_silu and limit and params["up_offset"] == 1, "interleaved gates outside gpt-oss")
        kernel, options = KERNELS.swigluoai_and_mul, (params["alpha"], limit)
    y = x.new_empty(len(x), x.shape[1] // 2)

    def run() -> Tensors:
        kernel(y, x, *options)
        return {"y": y}

    return run


def plan_quantized_silu(params: Params, tensors: Tensors, x: torch.Tensor) -> Run:
    columns = x.shape[1] // 2
    kind = quantizer_of(params, tensors, columns)
    need(kind != "token" and x.element_size() == 2, "a scale for each token, or f32")

    def run() -> Tensors:
        if kind == "group":
            q, scale = ops.silu_and_mul_per_block_quant(x, params["quantize"]["group_size"], E4M3)
        else:
            q, scale = x.new_empty(len(x), columns, dtype=E4M3), packed(tensors["scale"])
            KERNELS.silu_and_mul_quant(q, x, scale)
        return {"q": q, "scale": scale}

    return run
