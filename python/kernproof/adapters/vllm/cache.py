"""Writes into the KV cache, and merges of attention states. Each has a CUDA and a Triton kernel."""

from collections.abc import Callable
from typing import Any

import torch
from vllm import _custom_ops as ops
from vllm.v1.attention.ops import triton_merge_attn_states, triton_reshape_and_cache_flash

import kernproof
from kernproof.adapters._gpu import (
    VECTOR_BYTES,
    State,
    caches,
    merge_in_pairs,
    need_e4m3,
    packed,
    scalar,
)
from kernproof.adapters._shared import E4M3, Params, Run, Tensors, need

CACHE_NAMES = {E4M3: "fp8_e4m3", torch.float8_e5m2: "fp8_e5m2"}
WRITE = {"v_head_size": {"same_as": "head_size"}, "lossy": False}


def plan_write(params: Params, tensors: Tensors, write: Callable[..., Any]) -> Run:
    k_cache, v_cache = caches(params, tensors)
    need(k_cache.stride() == v_cache.stride(), "K and V caches with different strides")
    # It takes the stride between tokens, but expects a token's heads side by side.
    k, v = (x if x[0].is_contiguous() else packed(x) for x in (tensors["k"], tensors["v"]))
    name = CACHE_NAMES.get(k_cache.dtype, "auto")
    if name != "auto":
        k_cache, v_cache = k_cache.view(torch.uint8), v_cache.view(torch.uint8)
    slots = packed(tensors["slot_mapping"].long())
    scales = [scalar(params[f"{x}_scale"], k.device) for x in "kv"]

    def run() -> None:
        write(k, v, k_cache, v_cache, slots, name, *scales)

    return run


@kernproof.kernel(
    "kv_cache_write",
    device="cuda",
    supports={**WRITE, "kv_dtype": [{"same_as": "dtype"}, "e4m3", "e5m2"]},
)
def write_in_cuda(params: Params, tensors: Tensors) -> Run:
    return plan_write(params, tensors, ops.reshape_and_cache_flash)


@kernproof.kernel(
    "kv_cache_write",
    device="cuda",
    fixed={"approximate_division": True},
    supports={**WRITE, "kv_dtype": ["bf16", "f16", "f32", "e4m3"]},
)
def write_in_triton(params: Params, tensors: Tensors) -> Run:
    need_e4m3(tensors["k_cache"].dtype)
    write = triton_reshape_and_cache_flash.triton_reshape_and_cache_flash
    return plan_write(params, tensors, write)


def plan_merge(tensors: Tensors, merge: Callable[..., Any]) -> Run:
    def pair(first: State, second: State) -> State:
        # vLLM keeps an LSE as [heads, tokens].
        first_lse, second_lse = packed(first[1].T), packed(second[1].T)
        out, lse = torch.empty_like(first[0]), torch.empty_like(first_lse)
        merge(out, first[0], first_lse, second[0], second_lse, lse)
        return out, lse.T

    return merge_in_pairs(tensors, pair)


@kernproof.kernel("merge_attention_states", device="cuda", fixed={"lse_base": "e"})
def merge_in_cuda(params: Params, tensors: Tensors) -> Run:
    outs = tensors["outs"]
    need(
        outs.shape[3] * outs.element_size() % VECTOR_BYTES == 0, "heads that are not whole vectors"
    )
    return plan_merge(tensors, ops.merge_attn_states)


@kernproof.kernel("merge_attention_states", device="cuda", fixed={"lse_base": "e"})
def merge_in_triton(params: Params, tensors: Tensors) -> Run:
    return plan_merge(tensors, triton_merge_attn_states.merge_attn_states)
