"""FlashInfer's kernels for latent attention: the dense wrapper, and the sparse decode of Hopper."""

import flashinfer
import torch

import kernproof
from kernproof import _untested
from kernproof.adapters._gpu import DENSE_MLA, batch_of, live_entries, packed, padded
from kernproof.adapters._shared import Params, Run, Tensors, need
from kernproof.adapters.flashinfer._planning import page_lists, refusing_unbuilt, workspace

LATENT, ROTARY = 512, 64
DENSE = {**DENSE_MLA, "kv_heads": 1, "page_size": {"at_least": 1}}
# What one call of the sparse kernel takes.
HEADS, MAX_ROWS, LIST_WIDTH, PAGE_SIZE, ROW_BYTES = 8, 64, 2048, 64, 656


@refusing_unbuilt()
def plan_dense(params: Params, tensors: Tensors, backend: str) -> Run:
    batch = batch_of(params, tensors)
    lists = page_lists(batch)
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(), backend=backend)
    wrapper.plan(
        metadata=flashinfer.mla.MLAPlanMetadata.csr(
            batch.q_offsets.cpu(), lists.offsets, lists.pages, batch.k_lengths.cpu()
        ),
        num_heads=batch.q.shape[1],
        head_dim_ckv=LATENT,
        head_dim_kpe=ROTARY,
        page_size=batch.k.shape[1],
        causal=params["causal"],
        sm_scale=params["scale"],
        q_data_type=batch.q.dtype,
        kv_data_type=batch.k.dtype,
        query_layout="split",
        kv_cache_layout="split",
        lse_mode="base2",
    )
    query, cache = (x.split([LATENT, ROTARY], -1) for x in (batch.q, batch.k[:, :, 0]))

    def run() -> Tensors:
        out, lse = wrapper.run(query=query, kv_cache=cache, return_lse=True)
        return {"out": out, "lse": lse}

    return run


@kernproof.kernel("attention", device="cuda", fixed={"lse_base": "2"}, supports=DENSE)
def mla_fa2(params: Params, tensors: Tensors) -> Run:
    return plan_dense(params, tensors, "fa2")


@kernproof.kernel("attention", device="cuda", fixed={"lse_base": "2"}, supports=DENSE)
def mla_fa3(params: Params, tensors: Tensors) -> Run:
    need(torch.cuda.get_device_capability()[0] == 9, "it needs compute capability 9.x")
    return plan_dense(params, tensors, "fa3")


@kernproof.kernel(
    "sparse_attention",
    device="cuda",
    fixed={"negative_index": "skip"},
    supports={"kv_format": "v32_fp8", "dtype": "bf16", "v_dim": LATENT},
)
def sparse_decode(params: Params, tensors: Tensors) -> Run:
    """Each group of eight heads is a call of its own, as it is on each rank of an engine."""
    q, cache = tensors["q"], tensors["kv"]
    need(torch.cuda.get_device_capability()[0] == 9, "it needs compute capability 9.x")
    need(q.dtype == torch.bfloat16, "Q that is not bf16")
    need(tensors["indices"].shape[1] <= LIST_WIDTH, "lists of more than 2,048 entries")
    need("sink" not in tensors and "extra_kv" not in tensors, "a sink or a second list")
    need(cache.stride(0) == params["page_size"] * ROW_BYTES, "a cache with gaps between its pages")
    rows = cache.view(-1, ROW_BYTES)
    if params["page_size"] != PAGE_SIZE:
        _untested.note("paging")
    pages = padded(rows, 0, PAGE_SIZE).view(-1, PAGE_SIZE, ROW_BYTES)
    lists = padded(live_entries(tensors, "", len(rows)), 1, LIST_WIDTH, -1)[:, None]
    lengths = torch.full([len(q)], LIST_WIDTH, dtype=torch.int, device=q.device)
    groups = packed(padded(q, 1, HEADS).unflatten(1, (-1, 1, HEADS)).transpose(0, 1))
    outs = groups.new_empty(*groups.shape[:-1], LATENT)

    def run() -> Tensors:
        for group, out in zip(groups, outs, strict=True):
            for start in range(0, len(q), MAX_ROWS):
                part = slice(start, start + MAX_ROWS)
                arguments = group[part], pages, lists[part], lengths[part], workspace()
                flashinfer.mla.sparse_mla_decode_sm90(
                    *arguments, sm_scale=params["scale"], out=out[part], backend="specialized"
                )
        return {"out": outs.transpose(0, 1).flatten(1, 3)[:, : q.shape[1]]}

    return run
