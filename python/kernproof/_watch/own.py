"""Registers a user's own function."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from .._judge import ask_shared
from . import hooks
from .readers.attention import Dense
from .reading import Params, Reader, Reading, Tensors, need, plain, rows, snapshot

Function = TypeVar("Function", bound=Callable[..., Any])
# These are weights or caches, which are too large to copy before each call.
UNCOPIED = ("w", "k_cache", "v_cache", "cos_sin")
# The operations that take a matrix with a row for each token.
BY_ROWS = {
    "rms_norm": ("x", "residual", "gate"),
    "gated_activation": ("x",),
    "linear": ("a",),
    "fused_moe": ("x", "topk_ids", "topk_weights"),
}


def watched(
    op: str, *, layout: str | None = None, names: Mapping[str, str] | None = None, **params: Any
) -> Callable[[Function], Function]:
    """Makes `watch` judge a function as a call of `op`. Outside a watch it costs next to nothing.

        @kernproof.watched("attention", layout="bhsd", names={"sm_scale": "scale"}, causal=True)
        def attend(q, k, v, sm_scale): ...

    Each argument that has the name of an input or a parameter of `op` counts as that.
    The function returns the first output, or a tuple or a dict of them.

    layout: "bhsd" or "bshd", for attention with a batch axis.
    names: the operation's name for each argument that has another.
    params: the parameters that are no arguments.
    """
    known, _ = ask_shared({"ask": "names", "op": op})
    if layout is not None and (op != "attention" or layout not in ("bhsd", "bshd")):
        raise ValueError('`layout` is "bhsd" or "bshd", and only `attention` takes one')
    for name in [*params, *(names or {}).values()]:
        if name not in known["params"] and name not in known["inputs"]:
            raise ValueError(f"`{op}` has no input or parameter `{name}`")

    def register(function: Function) -> Function:
        reader = functools.partial(_read, op, known, layout, names or {}, params)
        return hooks.wrap(Reader(op, reader), function)  # type: ignore[return-value]

    return register


def _read(
    op: str,
    known: dict[str, Any],
    layout: str | None,
    names: Mapping[str, str],
    fixed: Params,
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Reading:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    argument_of = {names.get(name, name): name for name in bound.arguments}
    given = {name: bound.arguments[own] for name, own in argument_of.items()}
    params = fixed | {name: given[name] for name in known["params"] if name in given}
    tensors = {name: given[name] for name in known["inputs"] if given.get(name) is not None}
    for name, value in given.items():
        is_known = name in tensors or name in params or name in known["outputs"]
        need(is_known or not torch.is_tensor(value), f"`{op}` has no input `{name}`; see `names`")
    dense = Dense(*(tensors[name] for name in "qkv"), layout) if layout else None

    def pack(name: str, x: torch.Tensor) -> torch.Tensor:
        if dense and name in ("q", "k", "v", "out"):
            return dense.pack(x)
        if dense and name == "lse":
            return x.transpose(1, 2).flatten(0, 1)
        is_by_rows = op in BY_ROWS and name in (*BY_ROWS[op], "y")
        return (
            rows(x)
            if is_by_rows and ("weight" not in tensors or tensors["weight"].dim() == 1)
            else x
        )

    def outputs(result: Any, offered: Mapping[str, Any] = given) -> Tensors:
        if result is None:
            result = {name: offered[name] for name in known["outputs"] if name in offered}
        elif not isinstance(result, Mapping):
            results = result if isinstance(result, tuple | list) else [result]
            # Of a norm's outputs, the codes and the scales exist only with `quantize`.
            unused = ("y",) if params.get("quantize") else ("q", "scale")
            listed = known["outputs"]
            listed = (
                [x for x in listed if x not in unused] if "quantize" in known["params"] else listed
            )
            result = dict(zip(listed, results, strict=False))
        return {name: pack(name, plain(x)) for name, x in result.items() if x is not None}

    def rerun(inputs: Tensors, wanted: Params) -> Tensors:
        for name, value in wanted.items():
            is_kept = name in given or name not in params or value == params[name]
            need(is_kept, f"`{name}` is fixed")
        again = {name: torch.empty_like(x) for name, x in given.items() if _is_buffer(name, x)}
        again |= {name: wanted[name] for name in params if name in given}
        for name, x in tensors.items():
            is_dense = dense and name in ("q", "k", "v")
            again[name] = (
                dense.unpack(inputs[name]) if dense and is_dense else inputs[name].view(x.shape)
            )
        changed = inspect.signature(function).bind(*args, **kwargs)
        changed.apply_defaults()
        changed.arguments.update({argument_of[name]: x for name, x in again.items()})
        return outputs(function(*changed.args, **changed.kwargs), again)

    def _is_buffer(name: str, value: Any) -> bool:
        return name in known["outputs"] and torch.is_tensor(value)

    inputs = {
        name: plain(x)
        if name.startswith(UNCOPIED) and name not in known["outputs"]
        else snapshot(x)
        for name, x in tensors.items()
    }
    inputs = {name: pack(name, x) for name, x in inputs.items()} | (
        dense.offsets() if dense else {}
    )
    return Reading(op, inputs, params, outputs, function, rerun)
