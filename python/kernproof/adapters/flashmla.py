"""FlashMLA, as vLLM builds it: sparse prefill in bf16, sparse decode in FP8, and dense decode."""

import itertools

import torch

import kernproof
from kernproof.adapters._gpu import (
    DENSE_MLA,
    aligned,
    batch_of,
    ints,
    is_aligned,
    live_entries,
    packed,
    padded,
    require_gpu,
)
from kernproof.adapters._libraries import require
from kernproof.adapters._shared import Params, Run, Tensors, need

require("vllm")
require_gpu(9, 10)

from vllm.v1.attention.ops import flashmla

V_SIZE = 512
HEAD_TILE = 64
PREFILL_LIST_TILE, DECODE_LIST_TILE = 128, 64
ROW_BYTES = {"v32_fp8": 656, "v4_fp8": 584}
V4_PAGE_ALIGNMENT = 576


def is_hopper() -> bool:
    return bool(torch.cuda.get_device_capability()[0] == 9)


def lengths_of(tensors: Tensors, prefix: str) -> torch.Tensor | None:
    if f"{prefix}lengths" not in tensors:
        return None
    return ints(tensors[f"{prefix}lengths"].clamp(0, tensors[f"{prefix}indices"].shape[1]))


def list_of(tensors: Tensors, prefix: str) -> torch.Tensor:
    """In i32. An entry that does not fit stays out of range."""
    indices, limits = tensors[f"{prefix}indices"], torch.iinfo(torch.int)
    return indices if indices.dtype == torch.int else indices.clamp(limits.min, limits.max).int()


@kernproof.kernel(
    "sparse_attention",
    device="cuda",
    fixed={
        "empty_lse": "+inf",
        "lse_base": "e",
        "lse_includes_sink": False,
        "negative_index": "skip",
    },
    supports={"dtype": "bf16", "v_dim": V_SIZE, "q_heads": {"at_most": 128}},
)
def sparse(params: Params, tensors: Tensors) -> Run:
    q, heads = tensors["q"], tensors["q"].shape[1]
    need(q.dtype == torch.bfloat16, "Q that is not bf16")
    need(q.shape[2] in (512, 576), "rows of other than 512 or 576 channels")
    is_prefill = params["kv_format"] == "plain"
    tile = heads if is_prefill and is_hopper() and heads in (8, 16, 32) else HEAD_TILE
    q = aligned(q) if heads % tile == 0 else padded(q, 1, tile)
    sink = padded(tensors["sink"].float(), 0, tile) if "sink" in tensors else None
    return (plan_prefill if is_prefill else plan_decode)(params, tensors, q, sink)


def plan_prefill(
    params: Params, tensors: Tensors, q: torch.Tensor, sink: torch.Tensor | None
) -> Run:
    kv, indices, lengths = tensors["kv"], list_of(tensors, ""), lengths_of(tensors, "")
    need(kv.dtype == torch.bfloat16, "an unpacked cache that is not bf16")
    if "extra_kv" in tensors:
        # It has one list. vLLM, too, gathers both caches into one for a prefill.
        extra_kv = tensors["extra_kv"]
        need(extra_kv.dtype == kv.dtype, "an unpacked cache beside a packed one")
        extra = live_entries(tensors, "extra_", len(extra_kv))
        extra = torch.where(extra >= 0, extra + len(kv), -1)
        indices, lengths = torch.cat([live_entries(tensors, "", len(kv)), extra], 1), None
        kv = torch.cat([kv, extra_kv])
    kv, indices = aligned(kv)[:, None], padded(indices, 1, PREFILL_LIST_TILE, -1)[:, None]
    heads = tensors["q"].shape[1]

    def run() -> Tensors:
        out, largest, lse = flashmla.flash_mla_sparse_fwd(
            q, kv, indices, params["scale"], V_SIZE, sink, lengths
        )
        return {"out": out[:, :heads], "lse": lse[:, :heads], "max_logits": largest[:, :heads]}

    return run


def paged_list(
    tensors: Tensors, prefix: str, row_format: str, page_size: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """A packed cache, its list and the list's lengths, as the decode kernel takes them."""
    need(row_format in ROW_BYTES, f"a decode from rows in {row_format}")
    cache, row_bytes = tensors[f"{prefix}kv"], ROW_BYTES[row_format]
    need(is_aligned(cache), "pages that are not multiples of 16 bytes apart")
    indices, lengths = list_of(tensors, prefix), lengths_of(tensors, prefix)
    if row_format == "v4_fp8":
        need(cache.stride(0) % V4_PAGE_ALIGNMENT == 0, "V4 pages that are not padded to 576 bytes")
    elif lengths is not None:
        # The kernel for this format takes no lengths.
        columns = torch.arange(indices.shape[1], device=indices.device)
        indices, lengths = indices.masked_fill(columns >= lengths[:, None], -1), None
    pages = cache[:, : page_size * row_bytes].unflatten(1, (page_size, 1, row_bytes))
    return pages, padded(indices, 1, DECODE_LIST_TILE, -1)[:, None], lengths


def plan_decode(
    params: Params, tensors: Tensors, q: torch.Tensor, sink: torch.Tensor | None
) -> Run:
    cache, indices, lengths = paged_list(tensors, "", params["kv_format"], params["page_size"])
    options = {"indices": indices, "topk_length": lengths, "attn_sink": sink}
    if "extra_kv" in tensors:
        need(params["kv_format"] == params["extra_format"] == "v4_fp8", "a second list but for V4")
        extra = paged_list(tensors, "extra_", "v4_fp8", params["extra_page_size"])
        names = "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"
        options.update(zip(names, extra, strict=True))
    schedule, _ = flashmla.get_mla_metadata()
    heads = tensors["q"].shape[1]

    def run() -> Tensors:
        out, lse = flashmla.flash_mla_with_kvcache(
            q[:, None],
            cache,
            block_table=None,
            cache_seqlens=None,
            head_dim_v=V_SIZE,
            tile_scheduler_metadata=schedule,
            softmax_scale=params["scale"],
            is_fp8_kvcache=True,
            **options,
        )
        return {"out": out[:, 0, :heads], "lse": lse[:, :heads, 0]}

    return run


def joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """A single part is not copied, since `bench` would count that against the library."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@kernproof.kernel(
    "attention",
    device="cuda",
    fixed={"lse_base": "e"},
    supports={**DENSE_MLA, "page_size": 64},
)
def dense_decode(params: Params, tensors: Tensors) -> Run:
    need(is_hopper(), "its dense decode needs compute capability 9.x")
    batch = batch_of(params, tensors)
    assert batch.table is not None
    # One call takes neighbouring sequences with equally many queries.
    calls, offsets = [], batch.q_offsets.tolist()
    counts = batch.q_offsets.diff().tolist()
    for count, members in itertools.groupby(range(len(counts)), key=counts.__getitem__):
        sequences = list(members)
        first, end = sequences[0], sequences[-1] + 1
        if count > 0:
            q = packed(batch.q[offsets[first] : offsets[end]]).unflatten(0, (-1, count))
            table, lengths = packed(batch.table[first:end]), packed(batch.k_lengths[first:end])
            calls.append((q, batch.k, table, lengths, V_SIZE, flashmla.get_mla_metadata()[0]))

    def run() -> Tensors:
        options = {"softmax_scale": params["scale"], "causal": params["causal"]}
        results = [flashmla.flash_mla_with_kvcache(*call, **options) for call in calls]
        out = joined([out.flatten(0, 1) for out, _ in results])
        lse = joined([lse.transpose(1, 2).flatten(0, 1) for _, lse in results])
        # It reports +inf for a row without keys.
        return {"out": out, "lse": lse.masked_fill(lse == torch.inf, -torch.inf)}

    return run
