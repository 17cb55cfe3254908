"""Registers a user's own function."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from .._judge import ask_shared
from . import hooks
from .readers.attention import Dense
from .reading import Params, Reader, Reading, Tensors, need, plain, rows, snapshot
from .sampling import BY_TOKEN

Function = TypeVar("Function", bound=Callable[..., Any])
# Weights, caches and tables are too large to copy before each call. Their names start like this.
UNCOPIED = "w", "k_cache", "v_cache", "cos_sin"


def watched(
    op: str, *, layout: str | None = None, names: Mapping[str, str] | None = None, **params: Any
) -> Callable[[Function], Function]:
    """Makes `watch` judge a function as a call of `op`. Outside a watch, it only calls it.

        @kernproof.watched("attention", layout="bhsd", names={"sm_scale": "scale"}, causal=True)
        def attend(q, k, v, sm_scale): ...

    Each argument that has the name of an input or a parameter of `op` counts as that.
    The function returns the first output, or a tuple or a dict of them.

    layout: "bhsd" or "bshd", for attention with a batch axis.
    names: the operation's name for each argument that has another.
    params: parameters that the function does not take as arguments, such as causal=True.
    """
    if not isinstance(op, str):
        raise ValueError('name the operation: @kernproof.watched("attention")')
    if layout is not None and (op != "attention" or layout not in ("bhsd", "bshd")):
        raise ValueError('`layout` is "bhsd" or "bshd", and only `attention` takes one')
    meaning = _Meaning(op, layout, names or {}, params)

    def read(function: Any, /, *args: Any, **kwargs: Any) -> Reading:
        return _OwnCall(meaning, function, args, kwargs).reading()

    def register(function: Function) -> Function:
        return cast(Function, hooks.wrap(Reader(op, read), function))

    return register


@dataclass
class _Meaning:
    op: str
    layout: str | None
    names: Mapping[str, str]
    fixed: Params


@functools.cache
def _names_of(op: str) -> dict[str, Any]:
    """The operation's `inputs`, `outputs` and `params`."""
    return ask_shared({"ask": "names", "op": op})[0]


class _OwnCall:
    def __init__(self, meaning: _Meaning, function: Any, args: Any, kwargs: Any) -> None:
        self._op, self._function, self._known = meaning.op, function, _names_of(meaning.op)
        self._bound = inspect.signature(function).bind(*args, **kwargs)
        self._bound.apply_defaults()
        self._argument_of = {meaning.names.get(own, own): own for own in self._bound.arguments}
        given = {name: self._bound.arguments[own] for name, own in self._argument_of.items()}

        def among(kind: str) -> dict[str, Any]:
            return {name: given[name] for name in self._known[kind] if given.get(name) is not None}

        self._inputs, self._buffers = among("inputs"), among("outputs")
        self._params = meaning.fixed | among("params")
        for name in given.keys() - self._inputs.keys() - self._buffers.keys() - self._params.keys():
            need(not torch.is_tensor(given[name]), f"`{self._op}` has no `{name}`; give `names`")
        self._dense = None
        if meaning.layout:
            need(self._inputs.keys() >= {*"qkv"}, "it lacks `q`, `k` or `v`; give `names`")
            self._dense = Dense(given["q"], given["k"], given["v"], meaning.layout)

    def reading(self) -> Reading:
        inputs = self._dense.offsets() if self._dense else {}
        for name, x in self._inputs.items():
            is_shared = name.startswith(UNCOPIED) and name not in self._buffers
            inputs[name] = self._pack(name, plain(x) if is_shared else snapshot(x))
        # The main input comes first.
        inputs = {name: inputs[name] for name in self._known["inputs"] if name in inputs}
        outputs = functools.partial(self._outputs, self._buffers)
        return Reading(self._op, inputs, self._params, outputs, self._function, self._rerun)

    def _pack(self, name: str, x: torch.Tensor) -> torch.Tensor:
        if self._dense and name in ("q", "k", "v", "out"):
            return self._dense.pack(x)
        if self._dense and name == "lse":
            return x.transpose(1, 2).flatten(0, 1)
        has_heads = self._op == "rope" or self._inputs.get("weight", x.new_empty(0)).dim() > 1
        is_by_token = self._op in BY_TOKEN and name in (*BY_TOKEN[self._op], "y")
        return rows(x) if is_by_token and not has_heads else x

    def _outputs(self, buffers: Tensors, result: Any) -> Tensors:
        """A function that returns nothing has written into its arguments."""
        if result is None:
            result = buffers
        elif not isinstance(result, Mapping):
            names = self._known["outputs"]
            if "quantize" in self._known["params"]:
                absent = ["y"] if self._params.get("quantize") else ["q", "scale"]
                names = [name for name in names if name not in absent]
            results = result if isinstance(result, tuple | list) else [result]
            result = dict(zip(names, results, strict=False))
        return {name: self._pack(name, plain(x)) for name, x in result.items() if x is not None}

    def _rerun(self, inputs: Tensors, wanted: Params) -> Tensors:
        changed: dict[str, Any] = {name: torch.empty_like(x) for name, x in self._buffers.items()}
        for name, value in self._params.items():
            need(name in self._argument_of or wanted[name] == value, f"`{name}` is fixed")
            changed |= {name: wanted[name]} if name in self._argument_of else {}
        for name, x in self._inputs.items():
            if self._dense and name in ("q", "k", "v"):
                changed[name] = self._dense.unpack(inputs[name])
            else:
                changed[name] = inputs[name].view(x.shape)
        own = {self._argument_of[name]: value for name, value in changed.items()}
        call = inspect.BoundArguments(self._bound.signature, self._bound.arguments | own)
        buffers = {name: changed[name] for name in self._buffers}
        return self._outputs(buffers, self._function(*call.args, **call.kwargs))
