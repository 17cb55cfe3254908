"""The recurrent layers of transformers' models, in the plain PyTorch that they fall back on.

As the models do, a sequence of one token takes the recurrent form, and a longer one the chunked.
"""

import inspect
from typing import Any

import torch

import kernproof
from kernproof._hub import function_of
from kernproof.adapters._libraries import require
from kernproof.adapters._recurrent import (
    NO_DRAFTS,
    States,
    beta_of,
    gamma_of,
    limits_of,
    need_no_clamp,
)
from kernproof.adapters._shared import TYPES, Params, Tensors

require("transformers")

from transformers.models.glm5_next import modeling_glm5_next as glm
from transformers.models.mamba2 import modeling_mamba2 as mamba
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

Results = tuple[torch.Tensor, torch.Tensor]
SCAN_CHUNK = 256


def plain(function: Any) -> Any:
    """Its wrappers would call a library's kernel, if one is installed."""
    return inspect.unwrap(function_of(function))


@kernproof.kernel(
    "gated_delta_rule",
    precision={"chunk": 64, "intermediates": "f32", "state": "f32"},
    fixed={"state_layout": "KV", "scale": None},
    supports={"eps": 1e-6, **NO_DRAFTS},
)
def delta_rule(params: Params, tensors: Tensors) -> Tensors:
    v, gamma = tensors["v"], gamma_of(params, tensors)
    group = v.shape[1] // tensors["k"].shape[1]
    q, k = (tensors[name].repeat_interleave(group, 1) for name in "qk")
    operands = q, k, v, gamma, beta_of(params, tensors)
    chunked, recurrent = (
        (qwen.torch_chunk_gated_delta_rule, qwen.torch_recurrent_gated_delta_rule)
        if gamma.dim() == 2
        else (glm.chunk_kimi_delta_attention, glm.recurrent_kimi_delta_attention)
    )

    def step(tokens: slice, initial: torch.Tensor | None) -> Results:
        out, final = plain(recurrent if len(v[tokens]) == 1 else chunked)(
            *(x[None, tokens] for x in operands),
            initial_state=initial,
            output_final_state=True,
            use_qk_l2norm_in_kernel=params["qk_l2norm"],
        )
        return out[0], final

    return States(params, tensors, v).one_by_one(step)


def precision_of_scan(_: Params, tensors: Tensors) -> Params:
    step = next(name for name, dtype in TYPES.items() if dtype == tensors["dt"].dtype)
    return {"chunk": SCAN_CHUNK, "dt": step}


@kernproof.kernel(
    "selective_scan",
    precision=precision_of_scan,
    supports={"gated": False, "skip": ["none", "per_head"], **NO_DRAFTS},
)
def scan(params: Params, tensors: Tensors) -> Tensors:
    x, dt, a, b, c = (tensors[name] for name in ("x", "dt", "a", "b", "c"))
    d, bias = tensors.get("d"), tensors.get("dt_bias")

    def by_channel(value: torch.Tensor | None) -> torch.Tensor | None:
        return None if value is None else value[..., None].expand(*value.shape, x.shape[2])

    def step(tokens: slice, initial: torch.Tensor | None) -> Results:
        if len(x[tokens]) > 1 or initial is None:
            out, final = plain(mamba.mamba2_chunk_scan)(
                *(x[None, tokens], dt[None, tokens], a, b[None, tokens], c[None, tokens]),
                *(SCAN_CHUNK, d, bias, initial, params["dt_softplus"], limits_of(params)),
                return_final_states=True,
            )
            return out[0].to(x.dtype), final.float()
        need_no_clamp(params, tensors)
        out = plain(mamba.mamba2_selective_state_update)(
            *(initial, x[tokens], by_channel(dt[tokens]), a[:, None, None], b[tokens], c[tokens]),
            *(by_channel(d), by_channel(bias), params["dt_softplus"]),
        )
        return out, initial.float()

    return States(params, tensors, x).one_by_one(step)


@kernproof.kernel(
    "causal_conv1d", fixed={"conv_layout": "CL"}, supports={"state_dtype": None, **NO_DRAFTS}
)
def convolution(params: Params, tensors: Tensors) -> Tensors:
    x, weight = tensors["x"], tensors["weight"]
    kept = weight.shape[1] - 1
    options = weight, tensors.get("bias"), "silu" if params["activation"] == "silu" else None

    def step(tokens: slice, initial: torch.Tensor | None) -> Results:
        inputs = x[tokens].T[None]
        if initial is not None:
            return plain(qwen.causal_conv1d_update)(inputs, initial, *options)[0].T, initial.float()
        final = torch.nn.functional.pad(inputs, (kept - inputs.shape[2], 0))
        return plain(qwen.causal_conv1d_fn)(inputs, *options)[0].T, final.float()

    pool = tensors["state"][..., :kept] if "state" in tensors else None
    return States(params, tensors, x, pool).one_by_one(step)
