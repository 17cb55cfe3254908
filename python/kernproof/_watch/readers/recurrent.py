"""The recurrences and the convolution of linear attention, in transformers and in fla-core."""

from collections.abc import Callable
from typing import Any

import torch

from ..._hub import function_of
from ..reading import Params, Reader, Reading, Tensors, first, need, plain, snapshot
from ._arguments import Arguments
from ._stock import on_cpu, stock

# What only chooses how the kernel works, or what it returns.
HARMLESS = (
    *("chunk_size", "output_final_state", "return_final_states", "safe_gate", "disable_recompute"),
    *("cu_seqlens_cpu", "chunk_indices", "use_graph", "max_num_seqs"),
)
# A model of transformers passes its own keywords on. Of those, only these change a kernel's result.
PACKING = "cu_seqlens", "seq_idx"
NARROW = {torch.bfloat16: "bf16", torch.half: "f16"}


class _Call(Arguments):
    """A call on a batch of sequences of one length, or on a batch of one that has offsets."""

    def __init__(self, function: Any, args: Any, kwargs: Any) -> None:
        super().__init__(function, args, kwargs)
        self.inputs: Tensors = {}

    def take(
        self, name: str, *names: str, arrange: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
    ) -> None:
        if (given := self.get(*names)) is not None:
            self.inputs[name] = snapshot(arrange(plain(given)))

    def reading(
        self, op: str, params: Params, batch: int, outputs: Callable[[Any], Tensors]
    ) -> Reading:
        tokens = len(next(iter(self.inputs.values())))
        self.inputs.setdefault("cu_seqlens_q", torch.arange(batch + 1) * (tokens // batch))
        reading = Reading(op, self.inputs, params, outputs, self._function)
        if chunk := self.get("chunk_size"):
            reading.precision["chunk"] = chunk
        # The scans of transformers compute their steps in the type of `dt`.
        if "dt" in self.inputs and self.inputs["dt"].dtype in NARROW:
            reading.precision["dt"] = NARROW[self.inputs["dt"].dtype]
        return reading

    def need_no_packing(self) -> None:
        """Whether transformers keeps packed sequences apart depends on what is installed."""
        need(self.get(*PACKING) is None, "its sequences are packed")


def _tokens(x: torch.Tensor) -> torch.Tensor:
    return x.flatten(0, 1)


def _out_and_state(result: Any) -> Tensors:
    final = result[1] if isinstance(result, tuple) else None
    return {"out": _tokens(first(result))} | (
        {} if final is None else {"final_state": plain(final)}
    )


def _delta_rule(call: _Call) -> Reading:
    names = {"v": "value", "q": "query", "k": "key", "g": "g", "beta": "beta"}
    for name, other in names.items():
        call.take(name, name, other, arrange=_tokens)
    need(call.inputs.keys() >= names.keys(), "it has no gate")
    call.take("initial_state", "initial_state")
    call.take("cu_seqlens_q", "cu_seqlens")
    params = {
        "scale": call.get("scale"),
        "qk_l2norm": bool(call.get("use_qk_l2norm_in_kernel")),
        "beta_sigmoid": bool(call.get("use_beta_sigmoid_in_kernel")),
        "beta_scale": 2 if call.get("allow_neg_eigval") else 1,
        "state_layout": "VK" if call.get("state_v_first", "transpose_state_layout") else "KV",
    }
    bound = call.get("lower_bound")
    if call.get("use_gate_in_kernel"):
        call.take("a_log", "A_log", arrange=torch.flatten)
        call.take("dt_bias", "dt_bias", arrange=lambda x: x.view(call.inputs["g"].shape[1:]))
        params |= {"gate": "bounded", "gate_lower_bound": bound} if bound else {"gate": "softplus"}
    return call.reading("gated_delta_rule", params, len(call.get("v", "value")), _out_and_state)


def _of_fla(function: Any, /, *args: Any, **kwargs: Any) -> Reading:
    call = _Call(function, args, kwargs)
    reading = _delta_rule(call)
    call.refuse_others((*HARMLESS, "A_log", "dt_bias"))
    need(call.inputs["v"].element_size() == 2 or "recurrent" in function.__name__, "it uses TF32")
    return reading


def _convolution(call: _Call) -> Reading:
    x, weight = plain(call.get("hidden_states", "x")), plain(call.get("weight"))
    activation, state = call.get("activation"), call.get("conv_state")
    need(x.dim() == 3 and call.get("dilation", default=1) == 1, "it is dilated, or has no batch")
    need(activation in (None, "silu", "swish"), f"its activation is {activation}")
    need(x.dtype == weight.dtype, "it computes in the type of its weights")
    call.take("x", "hidden_states", "x", arrange=lambda x: _tokens(x.mT))
    call.take("weight", "weight")
    call.take("bias", "bias")

    def history(states: torch.Tensor) -> torch.Tensor:
        return states[..., 1 - weight.shape[1] :]

    def outputs(result: Any) -> Tensors:
        out = {"out": _tokens(first(result).mT)}
        return out if state is None else out | {"final_state": history(plain(state))}

    call.take("initial_state", "conv_state", arrange=history)
    params = {"activation": "silu" if activation else "none", "conv_layout": "CL"}
    return call.reading("causal_conv1d", params, len(x), outputs)


def _chunk_scan(call: _Call) -> Reading:
    x = plain(call.get("hidden_states"))
    for name, own in {"x": "hidden_states", "dt": "dt", "b": "B", "c": "C", "z": "z"}.items():
        call.take(name, own, arrange=_tokens)
    for name, own in {"a": "A", "d": "D", "dt_bias": "dt_bias"}.items():
        call.take(name, own)
    call.take("initial_state", "initial_states")
    low, high = call.get("dt_limit", default=(0.0, torch.inf))
    params = {"dt_softplus": bool(call.get("dt_softplus")), "dt_min": low}
    params |= {} if high == torch.inf else {"dt_max": high}
    return call.reading("selective_scan", params, len(x), _out_and_state)


def _scan_step(call: _Call) -> Reading:
    def of_heads(axes: int) -> Callable[[torch.Tensor], torch.Tensor]:
        """The function takes a value for each channel, and Mamba-2 repeats that of the head."""

        def arrange(x: torch.Tensor) -> torch.Tensor:
            channels = x.reshape(*x.shape[:axes], -1)
            need((channels == channels[..., :1]).all(), "its channels have steps of their own")
            return channels[..., 0]

        return arrange

    names = {"x": "hidden_states", "b": "B", "c": "C", "z": "z", "d": "D", "initial_state": "state"}
    for name, own in names.items():
        call.take(name, own)
    for name, own, axes in ("dt", "dt", 2), ("a", "A", 1), ("dt_bias", "dt_bias", 1):
        call.take(name, own, arrange=of_heads(axes))

    def outputs(result: Any) -> Tensors:
        return {"out": first(result), "final_state": plain(call.get("state"))}

    params = {"dt_softplus": bool(call.get("dt_softplus"))}
    return call.reading("selective_scan", params, len(call.inputs["x"]), outputs)


def _of_transformers(op: str, read: Callable[[_Call], Reading]) -> Reader:
    def with_stock(function: Any, /, *args: Any, **kwargs: Any) -> Reading:
        function = function_of(function)
        call = _Call(function, args, kwargs)
        call.need_no_packing()
        reading = read(call)
        # A function that updates its state in place cannot be called again.
        if (own := stock(function)) and call.get("state", "conv_state") is None:
            reading.stock = lambda: own(**{name: on_cpu(x) for name, x in call.given.items()})
        return reading

    return Reader(op, with_stock)


_DELTA_RULE = _of_transformers("gated_delta_rule", _delta_rule)
_CONVOLUTION = _of_transformers("causal_conv1d", _convolution)
IN_MODELLING_CODE = {
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "torch_recurrent_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": _DELTA_RULE,
    "recurrent_kimi_delta_attention": _DELTA_RULE,
    "causal_conv1d_fn": _CONVOLUTION,
    "causal_conv1d_update": _CONVOLUTION,
    "mamba2_chunk_scan": _of_transformers("selective_scan", _chunk_scan),
    "mamba2_selective_state_update": _of_transformers("selective_scan", _scan_step),
}
"""Each recurrent model of transformers has its own copy of some of these functions."""

FUNCTIONS = {
    f"fla.ops.{rule}": {
        f"{form}_{rule}": Reader("gated_delta_rule", _of_fla)
        for form in ("chunk", "fused_recurrent")
    }
    for rule in ("gated_delta_rule", "kda")
}
