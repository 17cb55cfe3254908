"""vLLM's operators. Its activations are modules, and its FlashAttention is that library's."""

from typing import Any

import torch

from ..reading import Params, Reader, Reading, Tensors, as_multiplied, need, plain, rows, snapshot
from ._arguments import Arguments
from .flash_attention import packed


def norm(function: Any, x: Any, weight: Any, residual: Any, out: Any, params: Params) -> Reading:
    """With a residual, the kernel overwrites both that and `x`."""
    inputs = {"x": rows(snapshot(x))} | ({} if weight is None else {"weight": plain(weight)})
    if residual is not None:
        inputs["residual"] = rows(snapshot(residual))

    def outputs(result: Any) -> Tensors:
        if residual is not None:
            return {"y": rows(plain(x)), "residual": rows(plain(residual))}
        return {"y": rows(plain(result if out is None else out))}

    return Reading("rms_norm", inputs, params, outputs, function)


def rms_norm(function: Any, /, *args: Any, **kwargs: Any) -> Reading:
    given = Arguments(function, args, kwargs)
    tensors = given.get("input"), given.get("weight"), given.get("residual"), given.get("out")
    reading = norm(function, *tensors, {"eps": given.get("epsilon")})
    given.refuse_others(())
    return reading


def rotary_embedding(function: Any, /, *args: Any, **kwargs: Any) -> Reading:
    """It rotates `query` and `key` in place."""
    given = Arguments(function, args, kwargs)
    positions, size = plain(given.get("positions")).flatten(), given.get("head_size")
    operands = {"q": given.get("query"), "k": given.get("key")}
    params = {"style": "neox" if given.get("is_neox") else "interleaved"}
    for name, own in ("rotary_offset", "rope_dim_offset"), ("inverse", "inverse"):
        params |= {name: given.get(own)} if given.get(own) else {}

    def outputs(result: Any) -> Tensors:
        present = ((name, x) for name, x in operands.items() if x is not None)
        return {name: plain(x).reshape(len(positions), -1, size) for name, x in present}

    inputs = {name: snapshot(x) for name, x in outputs(None).items()}
    inputs["positions"] = torch.arange(len(positions), device=positions.device)
    inputs["cos_sin"] = plain(given.get("cos_sin_cache"))[positions]
    given.refuse_others(())
    return Reading("rope", inputs, params, outputs, function)


def linear(function: Any, method: Any, layer: Any, x: Any, bias: Any = None) -> Reading:
    # The weight's class only adds ways to load it.
    weight = as_multiplied(plain(layer.weight.as_subclass(torch.Tensor)))
    need(weight.dim() == 2 and weight.shape[1] == x.shape[-1], "its weight has been repacked")
    inputs = {"a": rows(snapshot(x)), "w": weight} | ({} if bias is None else {"bias": plain(bias)})
    return Reading("linear", inputs, {}, lambda y: {"y": rows(plain(y))}, type(method))


FUNCTIONS = {
    "vllm._custom_ops": {
        "rms_norm": Reader("rms_norm", rms_norm),
        "fused_add_rms_norm": Reader("rms_norm", rms_norm),
        "rotary_embedding": Reader("rope", rotary_embedding),
    },
    "vllm.model_executor.layers.linear": {
        "UnquantizedLinearMethod.apply": Reader("linear", linear)
    },
    "vllm.v1.attention.ops.triton_unified_attention": {
        "unified_attention": Reader("attention", packed)
    },
}
