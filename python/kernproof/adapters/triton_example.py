"""A small paged Triton kernel and its adapter: the example to copy."""

from typing import Any

import torch
import triton
import triton.language as tl

import kernproof

Tensors = dict[str, torch.Tensor]
BLOCK = 32


@triton.jit
def paged_attention(  # type: ignore[no-untyped-def]
    q, k, v, out, lse, cu_seqlens_q, seq_lens_k, block_table,
    q_strides, k_strides, v_strides, out_strides, table_stride,
    scale, window, group, page_size, HEAD_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(1), tl.program_id(2)
    first = tl.load(cu_seqlens_q + sequence)
    queries, keys = tl.load(cu_seqlens_q + sequence + 1) - first, tl.load(seq_lens_k + sequence)
    rows, dims = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, HEAD_SIZE)[None, :]
    tokens, live = (first + rows).to(tl.int64)[:, None], (rows < queries)[:, None]
    q_tile = tl.load(q + tokens * q_strides[0] + head * q_strides[1] + dims, live, 0.0)

    top, total = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    sums = tl.zeros([BLOCK, HEAD_SIZE], tl.float32)
    for start in range(0, keys, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        used = (columns < keys)[:, None]  # the other slots may hold NaN
        entries = block_table + sequence * table_stride + columns[:, None] // page_size
        pages, slots = tl.load(entries, used, 0).to(tl.int64), columns[:, None] % page_size
        k_rows = pages * k_strides[0] + slots * k_strides[1] + head // group * k_strides[2]
        v_rows = pages * v_strides[0] + slots * v_strides[1] + head // group * v_strides[2]
        scores = tl.dot(q_tile, tl.trans(tl.load(k + k_rows + dims, used, 0.0))) * scale
        distance = (rows + keys - queries)[:, None] - columns[None, :]
        scores = tl.where((distance >= 0) & (distance <= window), scores, -float("inf"))

        raised = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(raised == -float("inf"), 0.0, raised)  # a row may have seen no key yet
        p, shrink = tl.exp(scores - base[:, None]), tl.exp(top - base)
        v_tile = tl.load(v + v_rows + dims, used, 0.0)
        sums = sums * shrink[:, None] + tl.dot(p.to(v_tile.dtype), v_tile)
        top, total = raised, total * shrink + tl.sum(p, 1)

    result = sums / tl.where(total > 0, total, 1.0)[:, None]
    tl.store(out + tokens * out_strides[0] + head * out_strides[1] + dims, result, live)
    tl.store(lse + tokens * tl.num_programs(2) + head, (top + tl.log(total))[:, None], live)


@kernproof.kernel(
    "attention",
    device="cuda",
    fixed={"causal": True, "causal_align": "bottom_right", "kv_layout": "NHD", "lse_base": "e"},
    supports={
        "head_size": [64, 128, 256],
        "kv_dtype": ["bf16", "f16"],
        "softcap": 0,
        "sinks": "none",
        "alibi": False,
        "rel_extent": 0,
        "lossy": False,
    },
)
def attention(params: dict[str, Any], tensors: Tensors, outputs: Tensors) -> None:
    if "k_cache" not in tensors:
        raise kernproof.Unsupported("packed keys; --set page_size=16 derives paged cases")
    q, k, v, out = tensors["q"], tensors["k_cache"], tensors["v_cache"], outputs["out"]
    offsets, table = tensors["cu_seqlens_q"], tensors["block_table"]
    window = params["window_left"] if params["window_left"] >= 0 else 1 << 30
    grid = (triton.cdiv(int(offsets.diff().max()), BLOCK), len(table), q.shape[1])
    paged_attention[grid](
        q, k, v, out, outputs["lse"], offsets, tensors["seq_lens_k"], table,
        q.stride(), k.stride(), v.stride(), out.stride(), table.stride(0),
        params["scale"], window, q.shape[1] // k.shape[2], k.shape[1], q.shape[2], BLOCK,
    )  # fmt: skip
