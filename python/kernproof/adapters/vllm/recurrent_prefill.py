"""The prefill kernels of recurrent layers. As the engine does, the recurrences copy their states
out of the pool and back, and the convolution works in it."""

import torch
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn
from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen
from vllm.third_party.flash_linear_attention.ops.chunk import chunk_gated_delta_rule

import kernproof
from kernproof.adapters._gpu import aligned, ints, packed
from kernproof.adapters._recurrent import (
    NO_DRAFTS,
    States,
    beta_of,
    gamma_of,
    limits_of,
    offsets_of,
)
from kernproof.adapters._shared import Params, Run, Tensors, need

SCAN_CHUNK = 128
IN_A_POOL = {"null_slot": 0}
"""For `fixed`: no sequence has slot 0."""
CONVOLUTIONS = {"pooled": True, "conv_width": {"at_most": 7}, "state_dtype": None}


def need_tokens(states: States) -> None:
    """The kernels tell sequences apart by their first chunks, and an empty one has none."""
    need((states.offsets.diff() > 0).all(), "a sequence without tokens, which an engine never has")


@kernproof.kernel(
    "gated_delta_rule",
    device="cuda",
    precision={"chunk": 64},
    fixed={"state_layout": "VK"},
    supports={"dtype": ["bf16", "f16"], "eps": 1e-6, "key_size": {"at_most": 256}, **NO_DRAFTS},
)
def delta_rule(params: Params, tensors: Tensors) -> Run:
    q, k, v = (packed(tensors[name])[None] for name in "qkv")
    gamma, beta = packed(gamma_of(params, tensors))[None], packed(beta_of(params, tensors))[None]
    kernel = chunk_gated_delta_rule
    if tensors["g"].dim() == 3:
        from vllm.third_party.flash_linear_attention.ops.kda import chunk_kda

        need(k.shape == v.shape, "KDA whose keys and values differ in shape")
        kernel = chunk_kda
    states = States(params, tensors, tensors["v"])
    need_tokens(states)
    shape = len(states.offsets) - 1, *v.shape[2:], k.shape[3]
    initial = gamma.new_zeros(shape) if states.initial is None else packed(states.initial)

    def run() -> Tensors:
        # KDA writes its output over the values.
        out, final = kernel(
            *(q, k, v.clone(), gamma, beta, params["scale"], initial),
            output_final_state=True,
            cu_seqlens=states.offsets,
            use_qk_l2norm_in_kernel=params["qk_l2norm"],
        )
        return states.outputs(out[0], final)

    return run


@kernproof.kernel(
    "selective_scan",
    device="cuda",
    precision={"chunk": SCAN_CHUNK},
    supports={"dtype": ["bf16", "f16"], **NO_DRAFTS},
)
def scan(params: Params, tensors: Tensors) -> Run:
    x, dt, b, c = (aligned(tensors[name]) for name in ("x", "dt", "b", "c"))
    states = States(params, tensors, x)
    initial = None if states.initial is None else packed(states.initial)
    optional = {"D": "d", "z": "z", "dt_bias": "dt_bias"}
    options = {own: packed(tensors[name]) for own, name in optional.items() if name in tensors}
    # Each sequence starts a chunk of its own.
    offsets = states.offsets.tolist()
    chunks = [
        (start, sequence)
        for sequence, first in enumerate(offsets[:-1])
        for start in range(first, offsets[sequence + 1], SCAN_CHUNK)
    ]
    starts, owners = (states.offsets.new_tensor(column) for column in zip(*chunks, strict=True))
    need_tokens(states)
    last_chunks = ints(torch.searchsorted(starts, states.offsets[1:]) - 1)
    edges, out = torch.cat([starts, states.offsets[-1:]]), x.new_empty(x.shape)

    def run() -> Tensors:
        final = mamba_chunk_scan_combined_varlen(
            *(x, dt, packed(tensors["a"].float()), b, c, SCAN_CHUNK),
            *(states.offsets, edges, last_chunks, owners, out),
            initial_states=initial,
            dt_softplus=params["dt_softplus"],
            dt_limit=limits_of(params),
            state_dtype=torch.float if initial is None else initial.dtype,
            **options,
        )
        return states.outputs(out, final)

    return run


def slots_of(tensors: Tensors) -> torch.Tensor:
    return ints(tensors["state_indices"].clamp(min=0))


def filter_of(params: Params, tensors: Tensors) -> Params:
    return {
        "weight": packed(tensors["weight"]),
        "bias": packed(tensors["bias"]) if "bias" in tensors else None,
        "activation": None if params["activation"] == "none" else params["activation"],
    }


def by_channel(params: Params, pool: torch.Tensor) -> torch.Tensor:
    return pool if params["conv_layout"] == "CL" else pool.transpose(1, 2)


@kernproof.kernel(
    "causal_conv1d", device="cuda", fixed=IN_A_POOL, supports=CONVOLUTIONS | NO_DRAFTS
)
def convolution(params: Params, tensors: Tensors) -> Run:
    x, slots = aligned(tensors["x"]), slots_of(tensors)
    offsets, options = offsets_of(tensors, x), filter_of(params, tensors)
    is_continued = packed(tensors.get("has_initial_state", torch.ones_like(slots)) != 0)

    def run() -> Tensors:
        out = causal_conv1d_fn(
            x.T,
            conv_states=by_channel(params, tensors["state"]),
            query_start_loc=offsets,
            cache_indices=slots,
            has_initial_state=is_continued,
            **options,
        )
        return {"out": out.T}

    return run
