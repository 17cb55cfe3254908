"""The CPU kernels of ggml, in the graphs that llama.cpp builds, with activations in f32."""

from typing import Any

import torch

import kernproof
from kernproof.adapters._ggml_graph import QUANTIZED, TYPES, Graph, call, depth_of
from kernproof.adapters._shared import (
    PLAIN_SWIGLU,
    UNSCALED,
    Params,
    Tensors,
    additive_mask,
    each_sequence,
    masked_topk,
    need,
)

PRECISION_F32 = 10
FLOATS = ["bf16", "f16", "f32"]
ATTENTION = {
    "kv_dtype": FLOATS,
    "sinks": ["none", "per_head"],
    "alibi": False,
    "rel_extent": 0,
    "lossy": False,
    **UNSCALED,
}


@kernproof.kernel("attention", device="cpu", supports=ATTENTION)
def flash_attn_ext(params: Params, tensors: Tensors) -> Tensors:
    def attend(seq: kernproof.Sequence) -> torch.Tensor:
        heads, queries, _ = seq.q.shape
        with Graph() as graph:
            q, k, v = map(graph.tensor, (seq.q.float(), seq.k, seq.v))
            mask = None if seq.visible.all() else graph.tensor(additive_mask(seq, torch.half))
            scale, softcap = float(params["scale"]), float(params["softcap"])
            node = graph.op("flash_attn_ext", q, k, v, mask, scale, 0.0, softcap)
            call("flash_attn_ext_set_prec", node, PRECISION_F32, result=None)
            if "sinks" in tensors:
                sinks = graph.tensor(tensors["sinks"].float())
                call("flash_attn_ext_add_sinks", node, sinks, result=None)
            return graph.result(node, queries, heads, seq.v.shape[2])

    return each_sequence(params, tensors, attend)


@kernproof.kernel("kv_cache_write", device="cpu", supports={"kv_dtype": FLOATS, "lossy": False})
def set_rows(params: Params, tensors: Tensors) -> None:
    kept = tensors["slot_mapping"] >= 0
    for name in "kv":
        cache = tensors[f"{name}_cache"]
        cache = cache.transpose(1, 2) if params["kv_layout"] == "HND" else cache
        has_rows = cache.stride(0) == cache.shape[1] * cache.stride(1)
        need(has_rows, "its cache has no pages, so all slots must be equally far apart")
        with Graph() as graph:
            by_head = graph.tensor(cache.flatten(0, 1).transpose(0, 1))
            new = graph.tensor(tensors[name][kept].float().transpose(0, 1))
            slots = graph.tensor(tensors["slot_mapping"][kept].long())
            if kept.any():
                graph.compute(graph.op("set_rows", by_head, new, slots))


@kernproof.kernel("cast", device="cpu", supports={"format": ["bf16", "f16"], "saturate": False})
def cast(params: Params, tensors: Tensors) -> Tensors:
    narrow = torch.bfloat16 if params["format"] == "bf16" else torch.half

    def convert(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        with Graph() as graph:
            node = graph.op("cast", graph.tensor(x.flatten()), TYPES[dtype])
            return graph.result(node, *x.shape, dtype=dtype)

    if params["direction"] == "decode":
        return {"y": convert(tensors["codes"].view(narrow), torch.float)}
    return {"codes": convert(tensors["x"], narrow).view(torch.uint16)}


@kernproof.kernel("topk", device="cpu")
def top_k(params: Params, tensors: Tensors) -> Tensors:
    def select(logits: torch.Tensor, k: int) -> torch.Tensor:
        with Graph() as graph:
            node = graph.op("top_k", graph.tensor(logits.float()), k)
            return graph.result(node, len(logits), k, dtype=torch.int)

    return masked_topk(params, tensors, select)


@kernproof.kernel(
    "linear",
    device="cpu",
    supports={"format": ["float", "sparse24", *QUANTIZED]},
    precision=lambda params, _: {"int8_activations": params["format"] in QUANTIZED},
)
def mul_mat(params: Params, tensors: Tensors) -> Tensors:
    a, w = tensors["a"].float().contiguous(), tensors["w"]
    need(len(a), "it builds no graph without tokens")
    with Graph() as graph:
        node = graph.op("mul_mat", graph.weights(w, params["format"]), graph.tensor(a))
        if "bias" in tensors:
            node = graph.op("add", node, graph.tensor(tensors["bias"].float()))
        return {"y": graph.result(node, len(a), len(w))}


@kernproof.kernel(
    "weight_dequantize", device="cpu", supports={"format": list(QUANTIZED), "out_dtype": "f32"}
)
def get_rows(params: Params, tensors: Tensors) -> Tensors:
    w = tensors["w"]
    with Graph() as graph:
        rows = graph.tensor(torch.arange(len(w), dtype=torch.int))
        node = graph.op("get_rows", graph.weights(w, params["format"]), rows)
        return {"y": graph.result(node, len(w), depth_of(w, params["format"]))}


@kernproof.kernel(
    "fused_moe",
    device="cpu",
    supports={"quant": ["none", *QUANTIZED], **PLAIN_SWIGLU},
    precision=lambda params, _: {"int8_activations": params["quant"] in QUANTIZED},
)
def mul_mat_id(params: Params, tensors: Tensors) -> Tensors:
    x, ids = tensors["x"], tensors["topk_ids"].int().contiguous()
    need((ids >= 0).all(), "it has no expert id that stands for none")
    with Graph() as graph:
        chosen = graph.tensor(ids)

        def product(weights: str, activations: Any) -> Any:
            matrices = graph.weights(tensors[weights], params["quant"])
            node = graph.op("mul_mat_id", matrices, activations, chosen)
            if (bias := tensors.get(f"{weights}_bias")) is None:
                return node
            return graph.op("add_id", node, graph.tensor(bias.float()), chosen)

        hidden = graph.op("swiglu", product("w1", graph.tensor(x.float().contiguous()[:, None])))
        routing = graph.tensor(tensors["topk_weights"].float().contiguous()[..., None])
        weighted = graph.op("mul", product("w2", hidden), routing)
        experts_last = graph.op("cont", graph.op("transpose", weighted))
        return {"y": graph.result(graph.op("sum_rows", experts_last), *x.shape)}
