"""FlashInfer's merge, cache write, rotary embedding and top-k."""

import flashinfer
import torch

import kernproof
from kernproof.adapters._gpu import aligned, ints, is_aligned, packed, rope_table
from kernproof.adapters._shared import Params, Run, Tensors, need, ranges

HEAD_SIZES = [64, 128, 256, 512]


@kernproof.kernel(
    "merge_attention_states",
    device="cuda",
    fixed={"lse_base": "2"},
    supports={"dtype": ["bf16", "f16"], "v_head_size": HEAD_SIZES},
)
def merge_states(params: Params, tensors: Tensors) -> Run:
    outs, lses = (packed(tensors[name].transpose(0, 1)) for name in ("outs", "lses"))
    return lambda: dict(zip(("out", "lse"), flashinfer.merge_states(outs, lses), strict=True))


@kernproof.kernel(
    "kv_cache_write",
    device="cuda",
    supports={
        "dtype": ["bf16", "f16"],
        "kv_dtype": {"same_as": "dtype"},
        "head_size": HEAD_SIZES,
        "v_head_size": {"same_as": "head_size"},
        "lossy": False,
    },
)
def append(params: Params, tensors: Tensors) -> Run:
    """It takes a request and a position for each token, so the whole pool is one request."""
    cache = tensors["k_cache"], tensors["v_cache"]
    need(all(map(is_aligned, cache)), "a cache whose strides are not multiples of 16 bytes")
    need(cache[0].stride() == cache[1].stride(), "K and V caches with different strides")
    k, v, slots = tensors["k"], tensors["v"], tensors["slot_mapping"]
    if (is_skipped := slots < 0).any():
        k, v, slots = k[~is_skipped], v[~is_skipped], slots[~is_skipped]
    k, v, positions = aligned(k), aligned(v), ints(slots)
    requests = torch.zeros_like(positions)
    pages = torch.arange(len(cache[0]), dtype=torch.int, device=k.device)
    offsets, last_length = pages.new_tensor([0, len(pages)]), pages.new_ones(1)

    def run() -> None:
        flashinfer.append_paged_kv_cache(
            k, v, requests, positions, cache, pages, offsets, last_length, params["kv_layout"]
        )

    return run


@kernproof.kernel(
    "rope",
    device="cuda",
    supports={
        "dtype": ["bf16", "f16"],
        "frequencies": False,
        "q_only": False,
        "rotary_offset": 0,
        "inverse": False,
        "mrope_section": None,
    },
)
def rope(params: Params, tensors: Tensors) -> Run:
    q, k = (packed(tensors[name]) for name in "qk")
    table, is_neox = rope_table(params, tensors).float(), params["style"] == "neox"
    arguments = packed(tensors["positions"]), q.flatten(1), k.flatten(1), q.shape[2], table, is_neox

    def run() -> Tensors:
        new_q, new_k = flashinfer.apply_rope_with_cos_sin_cache(*arguments)
        return {"q": new_q.view_as(q), "k": new_k.view_as(k)}

    return run


@kernproof.kernel("topk", device="cuda")
def top_k(params: Params, tensors: Tensors) -> Run:
    logits = packed(tensors["logits"])
    start, end = ranges(tensors, *logits.shape)
    arguments = logits, start, (end - start).clamp(min=0), params["k"]
    row_starts = start if "k_start" in tensors else None
    return lambda: {"indices": flashinfer.top_k_ragged_transform(*arguments, row_starts=row_starts)}
