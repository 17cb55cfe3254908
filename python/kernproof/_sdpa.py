"""Says a call of PyTorch's `scaled_dot_product_attention` in the terms of `attention`."""

import itertools
import math
from typing import Any

from ._arrays import SIZES, Raw, packed_strides, raw
from ._check import Named, assert_conforms

LAYOUT = "the layout must be [batch, heads, tokens, channels]"


def assert_sdpa(
    out: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: Named | None = None,
) -> None:
    """Raises AssertionError unless `out` is a right result of `scaled_dot_product_attention`.

    The other arguments mean what they mean there, and may be arrays of PyTorch, NumPy, JAX or MLX.
    """
    __tracebackhide__ = True
    if is_causal and attn_mask is not None:
        raise ValueError("give `attn_mask` or `is_causal`; PyTorch does not define both together")
    given = {"out": out, "query": query, "key": key, "value": value}
    tensors = {name: raw(name, x) for name, x in given.items()}
    for name, tensor in tensors.items():
        if len(tensor.shape) < 2:
            raise ValueError(f"`{name}` has shape {list(tensor.shape)}; {LAYOUT}")
    rank = max(4, *(len(tensor.shape) for tensor in tensors.values()))
    o, q, k, v = (_with_rank(tensor, rank) for tensor in tensors.values())
    shapes = ", ".join(f"`{name}` is {list(x.shape)}" for name, x in tensors.items())
    sizes = zip(*(x.shape[:-3] for x in (q, k, v)), strict=True)
    batch = tuple(next((size for size in axis if size != 1), 1) for axis in sizes)
    if not all(_broadcasts(x.shape[:-3], batch) for x in (q, k, v)):
        raise ValueError(f"the batch sizes differ: {shapes}; {LAYOUT}")

    heads = o.shape[-3] if q.shape[-3] == 1 and not enable_gqa else q.shape[-3]
    kv_heads = math.lcm(k.shape[-3], v.shape[-3])
    if not enable_gqa and not _broadcasts((k.shape[-3], v.shape[-3]), (heads, heads)):
        raise ValueError(f"the heads differ, and `enable_gqa` is not set: {shapes}; {LAYOUT}")
    inputs = {"q": _as_bhsd(q, batch, heads)}
    inputs |= {"k": _as_bhsd(k, batch, kv_heads), "v": _as_bhsd(v, batch, kv_heads)}
    if attn_mask is not None:
        inputs["mask"] = _mask(
            raw("attn_mask", attn_mask), (*batch, heads, q.shape[-2], k.shape[-2])
        )
    outputs = {"out": _as_bhsd(o, o.shape[:-3], o.shape[-3])}
    params = {"causal": bool(is_causal), "causal_align": "top_left", "scale": scale}
    assert_conforms("attention", inputs, outputs, params, precision=precision, layout="bhsd")


def _mask(mask: Raw, scores: tuple[int, ...]) -> Raw:
    whole = _with_rank(mask, len(scores))
    if not _broadcasts(whole.shape, scores):
        raise ValueError(
            f"`attn_mask` is {list(mask.shape)}, which does not broadcast to the scores, "
            f"{list(scores)}; {LAYOUT}"
        )
    is_shared = math.prod(whole.shape[:-3]) == 1
    whole = _as_bhsd(whole, whole.shape[:-3] if is_shared else scores[:-3], whole.shape[-3])
    step = whole.strides[-1] if whole.shape[-1] > 1 else 0
    return whole._replace(shape=(*whole.shape[:3], scores[-1]), strides=(*whole.strides[:3], step))


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) == len(to) and all(a in (1, b) for a, b in zip(shape, to, strict=True))


def _with_rank(tensor: Raw, rank: int) -> Raw:
    more = rank - len(tensor.shape)
    return tensor._replace(shape=(1,) * more + tensor.shape, strides=(0,) * more + tensor.strides)


def _as_bhsd(tensor: Raw, batch: tuple[int, ...], heads: int) -> Raw:
    """Broadcasts the batch axes and joins them, and repeats each head until there are `heads`."""
    own_heads, matrix, inner = tensor.shape[-3], tensor.shape[-2:], tensor.strides[-2:]
    steps = zip(tensor.strides[:-2], tensor.shape[:-2], strict=True)
    outer = tuple(step if size > 1 else 0 for step, size in steps)
    shape = (math.prod(batch), heads, *matrix)
    if 0 in shape or (len(batch) == 1 and own_heads in (1, heads)):
        return tensor._replace(shape=shape, strides=(*outer[-2:], *inner))

    # No strides describe this, so the matrices are copied one by one.
    count = 1 + sum((size - 1) * step for size, step in zip(matrix, inner, strict=True))
    size = SIZES[tensor.dtype]
    places = itertools.product(*map(range, batch), [h * own_heads // heads for h in range(heads)])
    starts = (sum(map(math.prod, zip(place, outer, strict=True))) for place in places)
    data = b"".join(tensor.data[start * size : (start + count) * size] for start in starts)
    strides = (*packed_strides((*shape[:2], count))[:2], *inner)
    return Raw(tensor.dtype, shape, strides, memoryview(data))
