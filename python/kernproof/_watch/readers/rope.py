"""`apply_rotary_pos_emb`, of which each model of transformers has its own."""

import functools
import inspect
from typing import Any

import torch

from ..reading import Reader, Reading, Tensors, need, plain, snapshot
from ._stock import on_cpu, stock

NAME = "apply_rotary_pos_emb"


def reader(source: Any) -> Reader:
    return Reader("rope", functools.partial(_read, source))


def _read(source: Any, function: Any, /, *args: Any, **kwargs: Any) -> Reading:
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
    need(len(given) in (3, 4) and given[-1].shape == given[-2].shape, "its arguments are not known")
    *operands, cos, sin = given
    numbers = [x for x in args if isinstance(x, int)]
    head_axis = kwargs.get("unsqueeze_dim", numbers[0] if numbers else _default_axis(function))
    is_batched = all(x.dim() == 4 for x in operands) and cos.dim() == 3 and head_axis in (1, 2)
    need(is_batched, "its tensors are not those of a batch of sequences")

    def pack(x: torch.Tensor) -> torch.Tensor:
        return plain(x).transpose(1, 2).flatten(0, 1) if head_axis == 1 else plain(x).flatten(0, 1)

    def outputs(result: Any) -> Tensors:
        results = result if isinstance(result, tuple | list) else [result]
        return dict(zip("qk", map(pack, results), strict=False))

    copies = {id(x): snapshot(x) for x in operands}
    inputs = outputs([copies[id(x)] for x in operands])
    is_interleaved = _is_interleaved(source)
    table = torch.stack([plain(cos), plain(sin)], dim=2).flatten(0, 1)
    # The tables hold each pair's value twice, unless the model has no `rotate_half`.
    if hasattr(source, "rotate_half"):
        is_paired = is_interleaved and torch.equal(table[..., ::2], table[..., 1::2])
        table = table[..., ::2] if is_paired else table[..., : table.shape[-1] // 2]
    positions = torch.arange(len(inputs["q"]), device=table.device) % len(table)
    inputs |= {"positions": positions, "cos_sin": table.flatten(1)}
    params = {"style": "interleaved" if is_interleaved else "neox"}
    reading = Reading("rope", inputs, params, outputs, source.__name__)

    def before(value: Any) -> Any:
        return on_cpu(copies.get(id(value), value))

    if own := stock(function):
        reading.stock = lambda: own(*map(before, args), **{k: before(x) for k, x in kwargs.items()})
    return reading


@functools.cache
def _default_axis(function: Any) -> Any:
    parameter = inspect.signature(function).parameters.get("unsqueeze_dim")
    return parameter.default if parameter else 1


@functools.cache
def _is_interleaved(source: Any) -> bool:
    """Whether the model's own `rotate_half` pairs channel 0 with channel 1."""
    rotate = stock(source.rotate_half) if hasattr(source, "rotate_half") else None
    return bool(rotate and rotate(torch.arange(4.0, device="cpu"))[0].abs() == 1)
