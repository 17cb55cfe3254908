"""Mixtures of experts: routing, the sort into blocks, and the Triton and Marlin experts."""

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe import override_config
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts_impl
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.quantization.utils import marlin_utils_fp8
from vllm.scalar_type import scalar_types

import kernproof
from kernproof.adapters._gpu import ints, need_e4m3, packed
from kernproof.adapters._shared import Params, Run, Tensors, need
from kernproof.adapters.vllm.linear import BLOCK, marlin_locks

SIGMOID = 1
"""The number of that scoring function in the grouped router."""


@kernproof.kernel("moe_route", device="cuda")
def route(params: Params, tensors: Tensors) -> Run:
    logits, k, scale = packed(tensors["logits"]), params["top_k"], params["routed_scale"]
    bias = packed(tensors["bias"].float()) if "bias" in tensors else None
    is_sigmoid, renormalize = params["scoring"] == "sigmoid", params["renormalize"]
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
        if is_sigmoid:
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
    supports={"quant": ["none", "fp8_w8a8"]},
)
def experts_in_triton(params: Params, tensors: Tensors) -> Run:
    w1, w2, is_quantized = tensors["w1"], tensors["w2"], params["quant"] != "none"
    need_e4m3(w1.dtype)
    options = {name: tensors.get(name) for name in ("w1_scale", "w2_scale", "w1_bias", "w2_bias")}
    options["expert_map"] = expert_map_of(tensors)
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


@kernproof.kernel(
    "fused_moe",
    device="cuda",
    fixed={"round_activation": True},
    supports={
        "quant": "fp8_w8a16",
        "dtype": ["bf16", "f16"],
        "block_shape": [[BLOCK, BLOCK]],
        "in_features": {"multiple_of": BLOCK},
        "out_features": {"multiple_of": BLOCK},
    },
)
def marlin_experts(params: Params, tensors: Tensors) -> Run:
    x = packed(tensors["x"])
    # vLLM repacks the weights when it loads a layer.
    layer = torch.nn.Module()
    layer.num_experts, layer.hidden_size, layer.intermediate_size_per_partition = tensors[
        "w2"
    ].shape
    layer.orig_dtype, layer.weight_block_size = x.dtype, params["block_shape"]
    loaded = (packed(tensors[name]) for name in ("w1", "w2", "w1_scale", "w2_scale"))
    w1, w2, *scales = marlin_utils_fp8.prepare_fp8_moe_layer_for_marlin(layer, *loaded)
    biases = [
        torch.stack([marlin_utils_fp8.marlin_permute_bias(bias) for bias in tensors[name]])
        if name in tensors
        else None
        for name in ("w1_bias", "w2_bias")
    ]
    routing = packed(tensors["topk_weights"].float()), ints(tensors["topk_ids"])
    arguments = x, w1, w2, *biases, *scales, *routing, scalar_types.float8_e4m3fn.id
    options = {"expert_map": expert_map_of(tensors), "workspace": marlin_locks(x.device)}
    return lambda: {"y": fused_marlin_moe(*arguments, **options)}
