"""The experts of transformers, under any of its implementations."""

from typing import Any

import torch

from ..reading import NotJudged, Params, Reading, Tensors, need, plain, snapshot
from ._stock import library_class, on_cpu, stock, twin
from .activations import activation_of


def read(module: Any, *given: Any) -> Reading:
    need(len(given) == 3, "it takes more than tokens, experts and their weights")
    x, *routing = map(snapshot, given)
    weights, ids = sorted(routing, key=lambda one: not one.is_floating_point())
    need(not torch.is_autocast_enabled(x.device.type), "autocast is on")
    up = "gate_up_proj" if module.has_gate else "up_proj"
    names = {"w1": up, "w2": "down_proj", "w1_bias": f"{up}_bias", "w2_bias": "down_proj_bias"}
    held = {name for name, weight in module._parameters.items() if weight is not None}
    if extra := held.union(module._buffers) - set(names.values()):
        raise NotJudged(f"it also holds `{min(extra)}`")
    names = {name: own for name, own in names.items() if own in held}

    def turned(weight: torch.Tensor) -> torch.Tensor:
        return weight.mT if module.is_transposed and weight.dim() == 3 else weight

    inputs = {"x": x} | {name: turned(plain(getattr(module, own))) for name, own in names.items()}
    # An expert of another rank has the number after the last.
    inputs |= {"topk_weights": weights, "topk_ids": ids.masked_fill(ids == len(inputs["w1"]), -1)}

    def rerun(inputs: Tensors, params: Params) -> Tensors:
        replaced = {own: turned(inputs[name]).contiguous() for name, own in names.items()}
        other = twin(module, num_experts=(count := len(inputs["w1"])), **replaced)
        ids = inputs["topk_ids"].masked_fill(inputs["topk_ids"] < 0, count)
        return {"y": other.forward(inputs["x"], ids, inputs["topk_weights"])}

    kind = library_class(type(module))
    kernel = f"{kind.__name__} ({module.config._experts_implementation})"
    reading = Reading(
        "fused_moe", inputs, _params(module), lambda y: {"y": plain(y)}, kernel, rerun
    )
    if eager := stock(vars(kind)["forward"], kind):
        reading.stock = lambda: eager(twin(module, on_cpu), x.cpu(), ids.cpu(), weights.cpu())
    return reading


def _params(module: Any) -> Params:
    function = getattr(module, "act_fn", None)
    kind = library_class(type(function)) if isinstance(function, torch.nn.Module) else None
    if not module.has_gate:
        need(kind and kind.__name__ == "ReLUSquaredActivation", "its activation is not known")
        return {"activation": "relu2"}
    params = {"activation": "silu"} if function is None else kind and activation_of(kind, function)
    if not params:
        raise NotJudged("its activation is not known")
    found: Params = {**params, "layout": "halves" if module.is_concatenated else "interleaved"}
    if limit := getattr(module, "limit", None) or getattr(module, "swiglu_limit", None):
        found["limit"] = limit
    if alpha := getattr(module, "alpha", None) or getattr(module, "swiglu_alpha", None):
        # gpt-oss brought both.
        found |= {"alpha": alpha, "up_offset": 1}
    return found
