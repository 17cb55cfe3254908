"""Linear layers, norms and activations."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..reading import (
    NotJudged,
    Params,
    Reader,
    Reading,
    Tensors,
    as_multiplied,
    need,
    plain,
    rows,
    snapshot,
)
from . import experts
from ._stock import library_class, on_cpu, stock, twin
from .activations import GATED, activation_of, precision_of

Read = Callable[..., Reading]
# These move values, and compute nothing.
IDLE = ("Dropout", "Identity", "Embedding", "Flatten", "Unflatten")
_GATE_ORDERS: dict[type, str] = {}


def reader(module: torch.nn.Module) -> Reader | None:
    if hasattr(module, "is_concatenated") and hasattr(module, "down_proj"):
        return _of("fused_moe", experts.read)
    return _reader_of_class(module.__class__)


@functools.cache
def _reader_of_class(kind: type) -> Reader | None:
    kind = library_class(kind)
    home, name = kind.__module__.partition(".")[0], kind.__name__
    if kind is torch.nn.Linear or (home, name) == ("transformers", "Conv1D"):
        return _of("linear", _linear)
    if home in ("torch", "transformers") and name.endswith(("RMSNorm", "T5LayerNorm")):
        return _of("rms_norm", _rms_norm)
    if home == "transformers" and name.endswith("RMSNormGated"):
        return _of("rms_norm", _gated_norm)
    if kind is torch.nn.LayerNorm:
        return _of("rms_norm", _layer_norm)
    if activation_of(kind) or (home == "vllm" and name in GATED):
        return _of("gated_activation", _activation)
    return None


def blind_spot(module: torch.nn.Module, has_attended: bool, has_called: bool) -> str | None:
    """Why an unknown module is listed as not judged. One that only calls others is not listed."""
    name = type(module).__name__
    if name.endswith("Attention"):
        return None if has_attended else "its attention goes through no function that watch knows"
    has_weights = any(weight is not None for weight in module._parameters.values())
    is_listed = name not in IDLE and (has_weights or not has_called)
    return "watch knows no operation for this module" if is_listed else None


@functools.cache
def _of(op: str, read: Read) -> Reader:
    def with_module(call: Any, module: Any, /, *args: Any, **kwargs: Any) -> Reading:
        return read(module, *args, *kwargs.values())

    return Reader(op, with_module)


def _holds_only(module: Any, *names: str) -> None:
    """A user's class that adds state, as LoRA does, has another formula than its base."""
    state = [*module._parameters, *module._buffers, *module._modules]
    extra = next((name for name in state if name not in names), None)
    need(extra is None, f"it also holds `{extra}`")


def _linear(module: Any, x: Any, *others: Any) -> Reading:
    _holds_only(module, "weight", "bias")
    need(not others, "it takes more than one argument")
    is_transposed = library_class(type(module)) is not torch.nn.Linear
    weight = as_multiplied(plain(module.weight))
    inputs = {"a": rows(as_multiplied(snapshot(x))), "w": weight.t() if is_transposed else weight}
    need(weight.dtype == inputs["a"].dtype, "its weight has another type than its input")
    if module.bias is not None:
        inputs["bias"] = as_multiplied(plain(module.bias))

    def rerun(inputs: Tensors, params: Params) -> Tensors:
        w = inputs["w"].t().contiguous() if is_transposed else inputs["w"]
        other = twin(module, weight=w, bias=inputs.get("bias"))
        return {"y": rows(other.forward(inputs["a"].view(x.shape)))}

    # A forward that was put on the instance would use the model's own weights.
    can_rerun = "forward" not in vars(module)
    return Reading("linear", inputs, {}, _y, type(module), rerun if can_rerun else None)


def _rms_norm(module: Any, x: Any, *others: Any) -> Reading:
    _holds_only(module, "weight")
    need(all(other is None for other in others), "it takes more than one argument")
    kind, before = library_class(type(module)), snapshot(x)
    inputs = {"x": rows(before)}
    if getattr(module, "weight", None) is not None:
        inputs["weight"] = plain(module.weight)
    if kind is torch.nn.RMSNorm:
        need(len(module.normalized_shape) == 1, "it normalises over several axes")
        eps, offset = module.eps or torch.finfo(torch.float32).eps, 0
    elif hasattr(module, "variance_epsilon"):
        eps, offset = module.variance_epsilon, 0
    else:
        # Gemma's norm and its heirs have `eps`, and add 1 to their weight.
        eps, offset = module.eps, int("weight" in inputs)
    reading = Reading("rms_norm", inputs, {"eps": eps, "weight_offset": offset}, _y, kind)
    if kind is not torch.nn.RMSNorm and (forward := stock(vars(kind)["forward"], kind)):
        reading.stock = lambda: forward(twin(module, on_cpu), before.cpu())
    return reading


def _gated_norm(module: Any, x: Any, gate: Any = None) -> Reading:
    """The norm after a recurrence. Qwen's gates its result, and Mamba's its input."""
    reading, kind = _rms_norm(module, x), library_class(type(module))
    if gate is None:
        return reading
    forward = stock(vars(kind)["forward"], kind)
    if forward is None:
        raise NotJudged("its code is not that of transformers")
    if kind not in _GATE_ORDERS:
        # A norm undoes a gate before it that is the same in every channel.
        own = twin(module, weight=torch.ones(x.shape[-1], device="cpu"))
        low, high = (forward(own, own.weight[None], size * own.weight[None]) for size in (4, 8))
        _GATE_ORDERS[kind] = "before" if torch.allclose(low, high, 0.01) else "after"
    before = snapshot(x), snapshot(gate)
    groups = x.shape[-1] // getattr(module, "group_size", x.shape[-1])

    def by_group(y: Any) -> torch.Tensor:
        return plain(y).unflatten(-1, (groups, -1))

    reading.inputs["gate"] = rows(before[1])
    reading.inputs = {name: by_group(y) for name, y in reading.inputs.items()}
    reading.outputs = lambda result: {"y": by_group(rows(result))}
    reading.params["gate_order"] = _GATE_ORDERS[kind]
    if getattr(module, "activation", None) == "sigmoid":
        reading.params["gate_activation"] = "sigmoid"
    reading.stock = lambda: forward(twin(module, on_cpu), *map(on_cpu, before))
    return reading


def _layer_norm(module: Any, x: Any, *others: Any) -> Reading:
    _holds_only(module, "weight", "bias")
    need(not others, "it takes more than one argument")
    need(len(module.normalized_shape) == 1, "it normalises over several axes")
    held = {"weight": module.weight, "bias": module.bias}
    inputs = {name: plain(tensor) for name, tensor in held.items() if tensor is not None}
    inputs["x"] = rows(snapshot(x))
    return Reading("rms_norm", inputs, {"eps": module.eps, "center": True}, _y, torch.nn.LayerNorm)


def _activation(module: Any, x: Any) -> Reading:
    kind = library_class(type(module))
    params = activation_of(kind, module)
    if params is None:
        return Reading(
            "gated_activation", {"x": rows(snapshot(x))}, GATED[kind.__name__](module), _y, kind
        )
    gate = rows(plain(x))
    # An activation alone is a gated one whose other half holds ones.
    inputs = {"x": torch.cat([gate, torch.ones_like(gate)], dim=1)}
    reading = Reading("gated_activation", inputs, params, _y, kind)
    reading.precision = precision_of(kind, gate.dtype)
    return reading


def _y(result: Any) -> Tensors:
    return {"y": rows(plain(result))}
