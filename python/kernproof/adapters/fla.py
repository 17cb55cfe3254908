"""The gated delta rule and KDA of fla-core: in chunks for a prefill, and token by token."""

from collections.abc import Callable
from typing import Any

import kernproof
from kernproof.adapters._gpu import packed, require_gpu
from kernproof.adapters._libraries import require
from kernproof.adapters._recurrent import NO_DRAFTS, States, beta_of, gamma_of
from kernproof.adapters._shared import Params, Run, Tensors

require("fla")
require_gpu()

from fla.ops import gated_delta_rule, kda

SERVED = {"eps": 1e-6, "key_size": {"at_most": 256}, **NO_DRAFTS}
LOWEST_BOUND = -5
"""Down to this `gate_lower_bound`, the chunks of KDA take a faster path."""


@kernproof.kernel(
    "gated_delta_rule",
    device="cuda",
    precision={"chunk": 64},
    supports={"dtype": ["bf16", "f16"], **SERVED},
)
def chunked(params: Params, tensors: Tensors) -> Run:
    if tensors["g"].dim() == 2:
        return plan(gated_delta_rule.chunk_gated_delta_rule, params, tensors)
    is_safe = params["gate"] == "bounded" and params["gate_lower_bound"] >= LOWEST_BOUND
    return plan(kda.chunk_kda, params, tensors, safe_gate=is_safe)


@kernproof.kernel(
    "gated_delta_rule",
    device="cuda",
    precision={"chunk": 1, "intermediates": "f32", "state": "f32"},
    supports=SERVED,
)
def recurrent(params: Params, tensors: Tensors) -> Run:
    if tensors["g"].dim() == 2:
        return plan(gated_delta_rule.fused_recurrent_gated_delta_rule, params, tensors)
    return plan(kda.fused_recurrent_kda, params, tensors)


def plan(kernel: Callable[..., Any], params: Params, tensors: Tensors, **options: Any) -> Run:
    states = States(params, tensors, tensors["v"])
    options |= {name: packed(tensors[name])[None] for name in "qkv"}
    options |= gate_options(params, tensors) | beta_options(params, tensors)
    options |= {
        "scale": params["scale"],
        "initial_state": None if states.initial is None else packed(states.initial.float()),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": params["qk_l2norm"],
        "state_v_first": params["state_layout"] == "VK",
        "cu_seqlens": states.offsets,
    }

    def run() -> Tensors:
        out, final = kernel(**options)
        return states.outputs(out[0], final)

    return run


def gate_options(params: Params, tensors: Tensors) -> Params:
    """The kernels apply every gate themselves, but a bounded one by head."""
    g, is_bounded = tensors["g"], params["gate"] == "bounded"
    if params["gate"] == "log" or (is_bounded and g.dim() == 2):
        return {"g": packed(gamma_of(params, tensors))[None]}
    options = {"g": packed(g)[None], "A_log": packed(tensors["a_log"]), "use_gate_in_kernel": True}
    if "dt_bias" in tensors:
        options["dt_bias"] = packed(tensors["dt_bias"].flatten())
    return options | ({"lower_bound": params["gate_lower_bound"]} if is_bounded else {})


def beta_options(params: Params, tensors: Tensors) -> Params:
    if params["beta_scale"] not in ((1, 2) if params["beta_sigmoid"] else (1,)):
        return {"beta": packed(beta_of(params, tensors))[None]}
    return {
        "beta": packed(tensors["beta"])[None],
        "use_beta_sigmoid_in_kernel": params["beta_sigmoid"],
        "allow_neg_eigval": params["beta_scale"] == 2,
    }
