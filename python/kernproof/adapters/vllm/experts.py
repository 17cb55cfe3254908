"""Mixtures of experts: routing, the sort into blocks, and the Triton and Marlin experts."""

from typing import Any

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe import override_config
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, MoEActivation
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts_impl
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4, marlin_utils_fp8
from vllm.scalar_type import scalar_types

import kernproof
from kernproof.adapters._gpu import ints, need_e4m3, packed, padded
from kernproof.adapters._shared import PLAIN_SWIGLU, Params, Run, Tensors, need
from kernproof.adapters.vllm.linear import BLOCK, marlin_locks

SIGMOID = 1
"""The number of that scoring function in the grouped router."""
SOFTPLUS_EXPERTS = [*(2**n for n in range(10)), 192, 320, 384, 448, 576]
ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "relu2": "relu2_no_mul"}
GPT_OSS = {
    "activation": "silu",
    "layout": "interleaved",
    "limit": 7,
    "alpha": 1.702,
    "up_offset": 1,
}


def route_precision(params: Params, tensors: Tensors) -> dict[str, str]:
    """The grouped router keeps its scores in the type of the logits."""
    name = {torch.bfloat16: "bf16", torch.half: "f16"}.get(tensors["logits"].dtype)
    return {"scores": name} if name and params["num_groups"] > 1 else {}


@kernproof.kernel(
    "moe_route",
    device="cuda",
    supports={"num_shared": 0, "expert_scale": False},
    precision=route_precision,
)
def route(params: Params, tensors: Tensors) -> Run:
    logits, k, scale = packed(tensors["logits"]), params["top_k"], params["routed_scale"]
    bias = packed(tensors["bias"].float()) if "bias" in tensors else None
    is_sigmoid, renormalize = params["scoring"] == "sigmoid", params["renormalize"]
    is_softplus = params["scoring"] == "sqrtsoftplus"
    hashing = [ints(tensors[name]) for name in ("token_ids", "hash_table") if name in tensors]
    need(is_softplus or not hashing, "a hash table without sqrtsoftplus")
    need(not is_softplus or logits.shape[1] in SOFTPLUS_EXPERTS, "sqrtsoftplus with these experts")
    if (groups := params["num_groups"]) > 1:
        need(is_sigmoid and bias is not None, "groups without sigmoid scores and a bias")
        kept = params["topk_groups"] or groups
        need(groups <= 32 and k <= 32, "more than 32 groups or chosen experts")
        arguments = logits, groups, kept, k, renormalize, scale, bias, SIGMOID
        names = "topk_weights", "topk_ids"
        return lambda: dict(zip(names, ops.grouped_topk(*arguments), strict=True))
    weights = torch.empty(len(logits), k, device=logits.device)
    ids, sources = (torch.empty_like(weights, dtype=torch.int) for _ in range(2))

    def run() -> Tensors:
        if is_softplus:
            ops.topk_hash_softplus_sqrt(
                weights, ids, sources, logits, renormalize, scale, bias, *hashing
            )
        elif is_sigmoid:
            ops.topk_sigmoid(weights, ids, sources, logits, renormalize, bias, scale)
        else:
            ops.topk_softmax(weights, ids, sources, logits, renormalize, bias)
            weights.mul_(scale)
        return {"topk_ids": ids, "topk_weights": weights}

    return run


@kernproof.kernel("moe_align", device="cuda", supports={"num_experts": {"at_most": 992}})
def align(params: Params, tensors: Tensors) -> Run:
    arguments = packed(tensors["topk_ids"]), params["block_size"], params["num_experts"]
    options = {
        "expert_map": ints(tensors["expert_map"]) if "expert_map" in tensors else None,
        "pad_sorted_ids": params["pad_sorted_ids"],
        "ignore_invalid_experts": True,
    }
    names = "sorted_ids", "expert_ids", "num_padded"
    return lambda: dict(zip(names, moe_align_block_size(*arguments, **options), strict=True))


def expert_map_of(tensors: Tensors) -> torch.Tensor | None:
    """vLLM has ids of -1 only under expert parallelism, and then always has a map."""
    ids = tensors["topk_ids"]
    if (ids >= 0).all():
        return None
    return torch.arange(len(tensors["w1"]), dtype=torch.int, device=ids.device)


@kernproof.kernel(
    "fused_moe",
    device="cuda",
    fixed={"round_activation": True, "apply": "divide"},
    supports={"quant": ["none", "fp8_w8a8"], **PLAIN_SWIGLU, "activation": list(ACTIVATIONS)},
)
def experts_in_triton(params: Params, tensors: Tensors) -> Run:
    w1, w2, is_quantized = tensors["w1"], tensors["w2"], params["quant"] != "none"
    need_e4m3(w1.dtype)
    companions = "w1_scale", "w2_scale", "w1_bias", "w2_bias"
    options: dict[str, Any] = {name: tensors.get(name) for name in companions}
    options |= {
        "expert_map": expert_map_of(tensors),
        "activation": ACTIVATIONS[params["activation"]],
    }
    if is_quantized:
        group = params["block_shape"][1]
        need(w1.shape[2] % group == w2.shape[2] % group == 0, "sizes that are not whole groups")
        options["block_shape"] = params["block_shape"]
    routing = packed(tensors["topk_weights"].float()), packed(tensors["topk_ids"])
    arguments = packed(tensors["x"]), w1, w2, *routing

    def run() -> Tensors:
        with override_config(params["tiles"]):
            return {"y": fused_experts_impl(*arguments, use_fp8_w8a8=is_quantized, **options)}

    return run


def marlin_activation(params: Params) -> dict[str, Any]:
    if all(params[key] == value for key, value in GPT_OSS.items()):
        return {"activation": MoEActivation.SWIGLUOAI}
    is_plain = (params["layout"], params["alpha"], params["up_offset"]) == ("halves", 1, 0)
    need(is_plain, "interleaved gates or factors outside gpt-oss")
    need(params["activation"] == "silu" or not params["limit"], "a limit without SiLU")
    return {
        "activation": MoEActivation(ACTIVATIONS[params["activation"]]),
        "activation_config": ApplyMoEActivationConfig(clamp_limit=params["limit"]),
    }


def repacked_fp8(params: Params, tensors: Tensors) -> list[torch.Tensor | None]:
    """The weights, the biases and the scales, as vLLM prepares them when it loads a layer."""
    layer, shape = torch.nn.Module(), tensors["w2"].shape
    need(shape[1] % BLOCK == shape[2] % BLOCK == 0, "FP8 sizes that are not whole blocks")
    layer.num_experts, layer.hidden_size, layer.intermediate_size_per_partition = shape
    layer.orig_dtype, layer.weight_block_size = tensors["x"].dtype, params["block_shape"]
    loaded = (packed(tensors[name]) for name in ("w1", "w2", "w1_scale", "w2_scale"))
    w1, w2, *scales = marlin_utils_fp8.prepare_fp8_moe_layer_for_marlin(layer, *loaded)
    biases = [
        torch.stack([marlin_utils_fp8.marlin_permute_bias(bias) for bias in tensors[name]])
        if name in tensors
        else None
        for name in ("w1_bias", "w2_bias")
    ]
    return [w1, w2, *biases, *scales]


def repacked_mxfp4(tensors: Tensors) -> list[torch.Tensor | None]:
    """The same for MXFP4. vLLM pads the experts' sizes with zeros, to suit Marlin's tiles."""
    need(tensors["x"].dtype == torch.bfloat16, "MXFP4 beside f16")
    layer = torch.nn.Module()
    layer.params_dtype = tensors["x"].dtype

    def fitted(name: str, rows: int, columns: int) -> torch.Tensor | None:
        if name not in tensors:
            return None
        x = padded(tensors[name], 1, rows)
        return padded(x, 2, columns) if x.dim() == 3 else x

    kinds = {"": BLOCK // 2, "_scale": BLOCK // 32, "_bias": 1}
    loaded = (
        fitted(name + suffix, rows, columns)
        for suffix, columns in kinds.items()
        for name, rows in (("w1", 2 * BLOCK), ("w2", BLOCK))
    )
    w1, w2, scale1, scale2, *biases = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
        layer, *loaded
    )
    return [w1, w2, *biases, scale1, scale2]


@kernproof.kernel(
    "fused_moe",
    device="cuda",
    fixed={"round_activation": True},
    supports={
        "quant": ["fp8_w8a16", "mxfp4"],
        "a_format": "float",
        "activation": ["silu", "gelu", "gelu_tanh"],
        "dtype": ["bf16", "f16"],
        "block_shape": [[BLOCK, BLOCK]],
    },
)
def marlin_experts(params: Params, tensors: Tensors) -> Run:
    options, hidden = marlin_activation(params), tensors["x"].shape[1]
    x = padded(tensors["x"], 1, BLOCK)
    if params["quant"] == "mxfp4":
        # Zeros after the last row would shift the second half of `w1`.
        has_whole_tiles = tensors["w1"].shape[1] % (2 * BLOCK) == 0
        need(has_whole_tiles or params["layout"] == "interleaved", "a width that needs padding")
        weights, kind = repacked_mxfp4(tensors), scalar_types.float4_e2m1f
    else:
        weights, kind = repacked_fp8(params, tensors), scalar_types.float8_e4m3fn
    routing = packed(tensors["topk_weights"].float()), ints(tensors["topk_ids"])
    options |= {"expert_map": expert_map_of(tensors), "workspace": marlin_locks(x.device)}
    return lambda: {"y": fused_marlin_moe(x, *weights, *routing, kind.id, **options)[:, :hidden]}
