"""SGLang's Triton attention: extend and decode, sparse MLA, and the merge."""

from typing import Any

import torch
from sglang.kernels.ops.attention import decode_attention, extend_attention, merge_state, score_mod

import kernproof
from kernproof.adapters._gpu import (
    Batch,
    batch_of,
    live_entries,
    merge_in_pairs,
    need_e4m3,
    need_unit_scales,
    packed,
)
from kernproof.adapters._shared import Params, Run, Tensors, need

SPLITS = 8
"""SGLang's default for a decode."""


@kernproof.kernel(
    "attention",
    device="cuda",
    fixed={"lse_base": "e"},
    supports={
        "q_dtype": ["bf16", "f16"],
        "kv_dtype": [{"same_as": "q_dtype"}, "e4m3", "e5m2"],
        "head_size": {"at_least": 16},
        "causal": True,
        "causal_align": "bottom_right",
        "sinks": ["none", "per_head"],
        "alibi": False,
        "lossy": False,
    },
)
def attention(params: Params, tensors: Tensors, outputs: Tensors) -> Run:
    batch = batch_of(params, tensors)
    need_e4m3(batch.k.dtype)
    need_unit_scales(params, "q")
    need(params["window_left"] != 0, "a window of one key, since 0 stands for none")
    queries, slots = batch.q_offsets.diff().tolist(), slots_of(batch)
    need(
        all(n <= len(own) for n, own in zip(queries, slots, strict=True)), "more queries than keys"
    )
    if batch.table is not None:
        for cache in batch.k, batch.v:
            has_rows = cache.shape[1] == 1 or cache.stride(0) == cache.shape[1] * cache.stride(1)
            need(has_rows, "its cache has no pages, so all slots must be equally far apart")
        batch = batch._replace(k=batch.k.flatten(0, 1), v=batch.v.flatten(0, 1))
    options = {"logit_cap": params["softcap"], "sm_scale": params["scale"]}
    if "sinks" in tensors:
        options["sinks"] = packed(tensors["sinks"])
    if "rel_logits" in tensors:
        options["score_mod"] = score_mod.relative_bias_score_mod
        options["aux_tensors"] = [tensors["rel_logits"]]
    plan = plan_decode if set(queries) == {1} else plan_extend
    return plan(params, batch, slots, outputs["out"], options)


def slots_of(batch: Batch) -> list[torch.Tensor]:
    """For each sequence, where its keys lie in the pool."""
    slots = []
    for index, length in enumerate(batch.k_lengths.tolist()):
        positions = torch.arange(length, device=batch.q.device)
        if batch.k_offsets is not None:
            slots.append(positions + batch.k_offsets[index])
        elif batch.table is not None:
            size = batch.k.shape[1]
            slots.append(batch.table[index, positions // size].long() * size + positions % size)
    return slots


def joined(lists: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The offset of each list, and all of their entries."""
    entries = torch.cat(lists)
    return entries.new_tensor([0, *map(len, lists)]).cumsum(0).int(), entries


def plan_decode(
    params: Params, batch: Batch, slots: list[torch.Tensor], out: torch.Tensor, options: Any
) -> Run:
    # The engine applies a window by listing only the keys in it.
    if (window := params["window_left"]) > 0:
        slots = [own[-window - 1 :] for own in slots]
    q = packed(batch.q)
    parts = torch.empty(*q.shape[:2], SPLITS, batch.v.shape[2], device=q.device)
    splits = torch.full([len(q)], SPLITS, dtype=torch.int, device=q.device)
    scratch = parts, parts.new_empty(parts.shape[:3]), splits, SPLITS
    arguments = q, batch.k, batch.v, out, *joined(slots), *scratch
    options |= {"k_scale": params["k_scale"], "v_scale": params["v_scale"]}

    def run() -> None:
        decode_attention.decode_attention_fwd(*arguments, **options)

    return run


def plan_extend(
    params: Params, batch: Batch, slots: list[torch.Tensor], out: torch.Tensor, options: Any
) -> Run:
    """It takes the new keys apart from the cache, which holds the prefix."""
    need(batch.k.dtype == batch.q.dtype, "an FP8 cache, since it takes the new keys unquantized")
    need_unit_scales(params)
    queries, window = batch.q_offsets.diff().tolist(), params["window_left"]
    parts = [own.split([len(own) - n, n]) for own, n in zip(slots, queries, strict=True)]
    prefixes = [prefix[-window:] if window > 0 else prefix for prefix, _ in parts]
    new = torch.cat([newest for _, newest in parts])
    operands = packed(batch.q), batch.k[new], batch.v[new], out, batch.k, batch.v
    arguments = *operands, batch.q_offsets, *joined(prefixes)
    options |= {"custom_mask": None, "mask_indptr": None, "is_causal": True}
    options |= {"max_len_extend": max(queries), "k_scale": 1.0, "v_scale": 1.0}

    def run() -> None:
        extend_attention.extend_attention_fwd(*arguments, sliding_window_size=window, **options)

    return run


@kernproof.kernel(
    "sparse_attention",
    device="cuda",
    fixed={"negative_index": "skip"},
    supports={"kv_format": "plain", "dtype": "bf16", "head_size": 576, "v_dim": 512},
)
def sparse_prefill(params: Params, tensors: Tensors) -> Run:
    from sglang.kernels.ops.attention.dsa.triton_sparse_mla_prefill import sparse_mla_prefill

    q, kv = packed(tensors["q"]), packed(tensors["kv"])
    need(q.dtype == kv.dtype == torch.bfloat16, "Q or a cache that is not bf16")
    need("sink" not in tensors and "extra_kv" not in tensors, "a sink or a second list")
    indices = live_entries(tensors, "", len(kv))
    return lambda: {"out": sparse_mla_prefill(q, kv, indices, params["scale"])}


@kernproof.kernel("merge_attention_states", device="cuda", fixed={"lse_base": "e"})
def merge(params: Params, tensors: Tensors) -> Run:
    return merge_in_pairs(tensors, lambda a, b: merge_state.merge_state_triton(*a, *b))
