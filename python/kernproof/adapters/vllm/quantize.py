"""Conversions to FP8 and NVFP4."""

import torch
from vllm import _custom_ops as ops

import kernproof
from kernproof.adapters._gpu import need_e4m3, packed, padded, scalar
from kernproof.adapters._shared import E4M3, Params, Run, Tensors, need

E4M3_MAX, E2M1_MAX = 448.0, 6.0
LEAST_POW2_SCALE = 1e-10
TO_E4M3 = {"format": "e4m3fn", "fp8_max": [None, E4M3_MAX]}


@kernproof.kernel("cast", device="cuda", supports={"format": "e4m3fn"})
def convert_fp8(params: Params, tensors: Tensors) -> Tensors:
    is_decoding = params["direction"] == "decode"
    need(is_decoding or params["saturate"], "it always saturates")
    given = packed(tensors["codes" if is_decoding else "x"])
    result = torch.empty_like(given, dtype=torch.float if is_decoding else torch.uint8)
    ops.convert_fp8(result.view(1, -1), given.view(1, -1), 1.0, "fp8_e4m3")
    return {"y" if is_decoding else "codes": result}


@kernproof.kernel(
    "fp8_quantize",
    device="cuda",
    supports={**TO_E4M3, "granularity": ["tensor", "token", "group"]},
)
def fp8_in_cuda(params: Params, tensors: Tensors) -> Run:
    x, granularity = packed(tensors["x"]), params["granularity"]
    need(not params["amax_limit"] or granularity == "token", "a ceiling, except by token")
    if granularity == "group":
        floor = LEAST_POW2_SCALE if params["pow2_scale"] else 0
        need(params["min_scale"] == floor, "its floor is 1e-10 for a power of two, and else none")
        return plan_groups(params, tensors, padded(x, 1, params["group_size"]))
    need(not params["pow2_scale"], "powers of two, except by group")
    is_by_token = granularity == "token"
    options = {
        "scale": packed(tensors["scale"]) if "scale" in tensors else None,
        "scale_ub": scalar(params["amax_limit"], x.device) if params["amax_limit"] else None,
        "use_per_token_if_dynamic": is_by_token,
        "group_shape": (1, -1) if is_by_token else None,
    }
    return lambda: dict(zip(("q", "scale"), ops.scaled_fp8_quant(x, **options), strict=True))


@kernproof.kernel(
    "fp8_quantize",
    device="cuda",
    supports={**TO_E4M3, "granularity": "group", "amax_limit": None, "min_scale": 0},
)
def fp8_in_triton(params: Params, tensors: Tensors) -> Run:
    need_e4m3(E4M3)
    # vLLM takes this kernel for rows that have gaps between them.
    x = padded(tensors["x"], 1, params["group_size"])
    with_gaps = torch.cat([x, x], 1)[:, : x.shape[1]]
    need(not with_gaps.is_contiguous(), "vLLM takes its CUDA kernel for a single row")
    return plan_groups(params, tensors, with_gaps)


def plan_groups(params: Params, tensors: Tensors, x: torch.Tensor) -> Run:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    need("scale" not in tensors, "static scales by group")

    def run() -> Tensors:
        q, scale = per_token_group_quant_fp8(
            x, params["group_size"], params["eps"], use_ue8m0=params["pow2_scale"]
        )
        return {"q": q[:, : tensors["x"].shape[1]], "scale": scale}

    return run


@kernproof.kernel(
    "nvfp4_qdq", device="cuda", fixed={"recipe": "vllm"}, supports={"block_size": [16, 32]}
)
def nvfp4_emulation(params: Params, tensors: Tensors) -> Run:
    """What vLLM runs on a GPU without FP4."""
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils

    need_e4m3(E4M3)
    x, size = tensors["x"].movedim(params["axis"], -1), params["block_size"]
    amax = params["global_amax"]
    amax = x.abs().max().float().cpu() if amax is None else torch.tensor(float(amax))
    need(amax > 0, "a tensor of zeros, whose global scale is infinite")
    # A checkpoint brings this number. A GPU could be one step off in the division.
    global_scale = (torch.tensor(E4M3_MAX * E2M1_MAX) / amax).to(x.device)
    rows = padded(x.reshape(-1, x.shape[-1]), 1, size)

    def run() -> Tensors:
        y = nvfp4_emulation_utils.ref_nvfp4_quant_dequant(rows, global_scale, size)
        return {"y": y[:, : x.shape[-1]].reshape(x.shape).movedim(-1, params["axis"])}

    return run
