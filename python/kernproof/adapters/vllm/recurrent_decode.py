"""The kernels of recurrent layers for decode and for drafts. They update the pool in place."""

import torch
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update
from vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating import (
    fused_sigmoid_gating_delta_rule_update,
)

import kernproof
from kernproof._registry import keep_only
from kernproof.adapters._gpu import aligned, ints, is_for_a_graph, packed
from kernproof.adapters._recurrent import need_no_clamp, offsets_of
from kernproof.adapters._shared import Params, Run, Tensors, need
from kernproof.adapters.vllm.recurrent_prefill import (
    CONVOLUTIONS,
    IN_A_POOL,
    by_channel,
    filter_of,
    slots_of,
)

TOKEN_BY_TOKEN = {"chunk": 1, "intermediates": "f32", "state": "f32"}


def batch_of(tensors: Tensors, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The offsets of the sequences, and the counts of their accepted tokens."""
    offsets = offsets_of(tensors, x)
    if "num_accepted" in tensors:
        return offsets, ints(tensors["num_accepted"])
    need(len(x) == len(offsets) - 1, "a prefill")
    if not is_for_a_graph():
        need((offsets.diff() == 1).all(), "a prefill")
        is_fresh = tensors.get("has_initial_state", offsets.new_ones(1)) == 0
        need(not (is_fresh & (slots_of(tensors) > 0)).any(), "a sequence without a state")
    return offsets, None


@kernproof.kernel(
    "gated_delta_rule",
    device="cuda",
    precision=TOKEN_BY_TOKEN,
    fixed={"state_layout": "VK", "gate": "softplus", "beta_sigmoid": True, **IN_A_POOL},
    supports={"pooled": True, "eps": 1e-6},
)
def delta_rule(params: Params, tensors: Tensors) -> Run:
    q, k, v, g, beta = (packed(tensors[name]) for name in ("q", "k", "v", "g", "beta"))
    need(tensors["state"][0].is_contiguous(), "strides inside a slot")
    need(params["scale"] is None or params["scale"] > 0, "a scale that is not positive")
    offsets, accepted = batch_of(tensors, v)
    bias = packed(tensors["dt_bias"]) if "dt_bias" in tensors else torch.zeros_like(g[0])
    slots = slots_of(tensors)

    def run() -> Tensors:
        out, _ = fused_sigmoid_gating_delta_rule_update(
            *(packed(tensors["a_log"]), g, beta, bias, q[None], k[None], v[None]),
            scale=params["scale"],
            initial_state=tensors["state"],
            cu_seqlens=offsets,
            ssm_state_indices=slots,
            num_accepted_tokens=accepted,
            use_qk_l2norm_in_kernel=params["qk_l2norm"],
            is_kda=g.dim() == 3,
            beta_scale=params["beta_scale"],
        )
        return {"out": out[0]}

    return run


@kernproof.kernel(
    "selective_scan",
    device="cuda",
    precision=TOKEN_BY_TOKEN,
    fixed=IN_A_POOL,
    supports={"pooled": True, "dt_min": 0, "dt_max": None},
)
def scan(params: Params, tensors: Tensors) -> Run:
    need_no_clamp(params, tensors)
    x, pool, slots = tensors["x"], tensors["state"], slots_of(tensors)
    offsets, accepted = batch_of(tensors, x)
    zeros, out = x.new_zeros(x.shape[1]), x.new_empty(x.shape)
    # The kernel takes a value for each channel, and notices one that is repeated by a stride of 0.
    d, bias = (
        tensors.get(name, zeros).reshape(len(zeros), -1).expand(x.shape[1:])
        for name in ("d", "dt_bias")
    )
    dt, a = tensors["dt"][..., None].expand(x.shape), tensors["a"].float()[:, None, None]

    def run() -> Tensors:
        selective_state_update(
            *(pool, x, dt, a.expand(pool.shape[1:]), tensors["b"], tensors["c"], d, bias),
            z=tensors.get("z"),
            dt_softplus=params["dt_softplus"],
            state_batch_indices=slots,
            out=out,
            num_accepted_tokens=accepted,
            cu_seqlens=None if accepted is None else offsets,
        )
        return {"out": out}

    return run


@kernproof.kernel("causal_conv1d", device="cuda", fixed=IN_A_POOL, supports=CONVOLUTIONS)
def convolution(params: Params, tensors: Tensors) -> Run:
    x = aligned(tensors["x"])
    offsets, accepted = batch_of(tensors, x)
    options = filter_of(params, tensors) | {"conv_state_indices": slots_of(tensors)}
    if accepted is not None:
        longest = int(offsets.diff().max())
        options |= {
            "num_accepted_tokens": accepted,
            "query_start_loc": offsets,
            "max_query_len": longest,
        }
    pool, out = by_channel(params, tensors["state"]), x.new_empty(x.shape)
    return lambda: {"out": causal_conv1d_update(x, pool, out=out, **options)}


keep_only(delta_rule, scan, convolution)
