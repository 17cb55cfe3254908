"""FlashInfer's prefill and decode wrappers."""

from typing import Any

import flashinfer
import torch

import kernproof
from kernproof._sequences import distances, under_masks
from kernproof.adapters._gpu import Batch, batch_of, need_unit_scales, packed
from kernproof.adapters._shared import E4M3, Params, Run, Tensors, need
from kernproof.adapters.flashinfer._planning import page_lists, refusing_unbuilt, workspace

FIXED = {"lse_base": "2"}
SUPPORTS = {
    "q_dtype": ["bf16", "f16"],
    "kv_dtype": [{"same_as": "q_dtype"}, "e4m3", "e5m2"],
    "causal_align": "bottom_right",
    "window_right": -1,
    "sinks": ["none", "per_head"],
    "alibi": False,
    "rel_extent": 0,
    "lossy": False,
}


@kernproof.kernel(
    "attention",
    device="cuda",
    fixed=FIXED,
    supports={**SUPPORTS, "head_size": [{"multiple_of": 64, "at_most": 256}, 512]},
)
def fa2(params: Params, tensors: Tensors) -> Run:
    """The same kernel serves a decode on tensor cores, under a plan of its own."""
    batch = checked_batch(params, tensors)
    if "mask" in tensors or "spans" in tensors or params["chunk_size"]:
        need("sinks" not in tensors, "sinks with a custom mask")
        return plan_prefill(params, tensors, batch, "fa2", custom_mask(params, tensors, batch))
    if "sinks" not in tensors and is_paged_decode(batch):
        return plan_decode(params, tensors, batch, use_tensor_cores=True)
    return plan_prefill(params, tensors, batch, "fa2")


@kernproof.kernel(
    "attention",
    device="cuda",
    fixed=FIXED,
    supports={
        **SUPPORTS,
        "q_dtype": ["bf16", "f16", "e4m3"],
        "kv_dtype": {"same_as": "q_dtype"},
        "head_size": [64, 128, 192, 256],
    },
)
def fa3(params: Params, tensors: Tensors) -> Run:
    need(torch.cuda.get_device_capability()[0] == 9, "it needs compute capability 9.x")
    batch = checked_batch(params, tensors)
    need(batch.v.shape[-1] != 192, "V with a head size of 192")
    if batch.q.dtype == E4M3:
        need("sinks" not in tensors and not params["softcap"], "sinks or a soft cap in FP8")
    elif batch.table is not None:
        need(batch.k.stride()[:2] == batch.v.stride()[:2], "K and V with different page strides")
    return plan_prefill(params, tensors, batch, "fa3")


@kernproof.kernel(
    "attention",
    device="cuda",
    fixed=FIXED,
    supports={
        **SUPPORTS,
        "sinks": "none",
        "head_size": [64, 128, 256, 512],
        "page_size": {"at_least": 1},
    },
)
def decode_on_cuda_cores(params: Params, tensors: Tensors) -> Run:
    batch = checked_batch(params, tensors)
    need(is_paged_decode(batch), "it serves only one query for each sequence")
    group = batch.q.shape[1] // batch.k.shape[2]
    need(group in (1, 2, 3, 4, 6, 8, 16), "this many query heads for each KV head")
    return plan_decode(params, tensors, batch, use_tensor_cores=False)


def checked_batch(params: Params, tensors: Tensors) -> Batch:
    batch = batch_of(params, tensors)
    sizes = batch.k.shape[-1], batch.v.shape[-1]
    need(sizes[0] == sizes[1] or sizes == (192, 128), "this head size of V")
    if batch.k.element_size() > 1:
        need_unit_scales(params)
    elif batch.q.dtype != E4M3:
        need_unit_scales(params, "q")
    return batch


def is_paged_decode(batch: Batch) -> bool:
    has_one_size = batch.k.shape[-1] == batch.v.shape[-1]
    return batch.table is not None and has_one_size and bool((batch.q_offsets.diff() == 1).all())


def custom_mask(params: Params, tensors: Tensors, batch: Batch) -> torch.Tensor:
    """The booleans of all sequences in one list. They replace `causal`, but not the window."""
    masks = []
    lengths = zip(batch.q_offsets.diff().tolist(), batch.k_lengths.tolist(), strict=True)
    for index, (queries, keys) in enumerate(lengths):
        distance = distances(params, queries, keys, batch.q.device)
        visible, bias = under_masks(params | {"window_left": -1}, tensors, index, distance)
        need(bias is None, "a mask that is additive or differs by head")
        masks.append(visible.flatten())
    return torch.cat(masks)


def plan_options(params: Params, batch: Batch) -> dict[str, Any]:
    return {
        "num_qo_heads": batch.q.shape[1],
        "num_kv_heads": batch.k.shape[-2],
        "window_left": params["window_left"],
        "logits_soft_cap": params["softcap"],
        "sm_scale": params["scale"],
        "q_data_type": batch.q.dtype,
        "kv_data_type": batch.k.dtype,
        "o_data_type": torch.bfloat16 if batch.q.dtype == E4M3 else batch.q.dtype,
    }


def run_of(wrapper: Any, params: Params, *arguments: Any, scaled: str = "qkv") -> Run:
    scales = {f"{x}_scale": params[f"{x}_scale"] for x in scaled if params[f"{x}_scale"] != 1}

    @refusing_unbuilt()
    def run() -> Tensors:
        out, lse = wrapper.run(*arguments, return_lse=True, **scales)
        return {"out": out, "lse": lse}

    return run


@refusing_unbuilt()
def plan_decode(params: Params, tensors: Tensors, batch: Batch, use_tensor_cores: bool) -> Run:
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace(), params["kv_layout"], use_tensor_cores=use_tensor_cores, backend="fa2"
    )
    sizes = {"head_dim": batch.k.shape[-1], "page_size": batch.k.shape[1]}
    wrapper.plan(*page_lists(batch), **sizes, **plan_options(params, batch))
    return run_of(wrapper, params, batch.q, (tensors["k_cache"], tensors["v_cache"]))


@refusing_unbuilt()
def plan_prefill(
    params: Params, tensors: Tensors, batch: Batch, backend: str, mask: torch.Tensor | None = None
) -> Run:
    sizes = {"head_dim_qk": batch.k.shape[-1], "head_dim_vo": batch.v.shape[-1]}
    options = {"causal": params["causal"], **sizes, **plan_options(params, batch)}
    offsets = batch.q_offsets.cpu()
    if mask is not None:
        # It packs the mask on the GPU, with offsets that it computes from these.
        options |= {"causal": False, "custom_mask": mask}
        offsets = batch.q_offsets
    if batch.k_offsets is not None:
        need("sinks" not in tensors, "sinks without pages")
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(), backend=backend)
        wrapper.plan(offsets, batch.k_offsets.to(offsets.device), **options)
        operands = batch.q, batch.k, batch.v
        if batch.q.dtype != E4M3:
            return run_of(wrapper, params, *operands)
        # This kernel takes its scales by position, with one for each head.
        by_head = (
            torch.full([x.shape[1]], float(params[f"{name}_scale"]), device=x.device)
            for name, x in zip("qkv", operands, strict=True)
        )
        return run_of(wrapper, params, *operands, *by_head, scaled="")

    arguments = [batch.q, (tensors["k_cache"], tensors["v_cache"])]
    if "sinks" in tensors:
        need(not params["softcap"], "sinks with a soft cap")
        variant = {name: options[name] for name in ("q_data_type", "kv_data_type", "window_left")}
        wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(
            workspace(), params["kv_layout"], backend=backend, **variant, **sizes
        )
        arguments += [packed(tensors["sinks"].float()), params["scale"]]
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            workspace(), params["kv_layout"], backend=backend
        )
    lists = page_lists(batch) if mask is None else [x.to(mask.device) for x in page_lists(batch)]
    wrapper.plan(offsets, *lists, page_size=batch.k.shape[1], **options)
    return run_of(wrapper, params, *arguments)
