"""Unpacks an `attention` call, for kernels that take one dense sequence at a time."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _untested

if TYPE_CHECKING:
    from torch import Tensor


class Sequence(NamedTuple):
    """One sequence. `q`, `k` and `v` are [heads, tokens, head size], as stored and unscaled."""

    rows: slice
    """Its rows of `q` and of the outputs."""
    q: "Tensor"
    k: "Tensor"
    v: "Tensor"
    distance: "Tensor"
    """[queries, keys]: the query's position minus the key's."""
    visible: "Tensor"
    """[queries, keys]: the causal mask and the windows."""
    bias: "Tensor | None"
    """[heads, queries, keys] in f32: ALiBi and relative logits."""


def sequences(params: dict[str, Any], tensors: "dict[str, Tensor]") -> Iterator[Sequence]:
    """Each sequence that has queries, with its keys gathered from the packed or paged form."""
    import torch

    def spans(name: str, total: int) -> list[slice]:
        offsets = tensors[name].tolist() if name in tensors else [0, total]
        return list(map(slice, offsets, offsets[1:]))

    def gather(name: str, index: int) -> "Tensor":
        if name in tensors:
            return tensors[name][spans("cu_seqlens_k", len(tensors[name]))[index]].transpose(0, 1)
        _untested.note("paging")
        cache, length = tensors[f"{name}_cache"], int(tensors["seq_lens_k"][index])
        cache = cache.transpose(1, 2) if params["kv_layout"] == "HND" else cache
        pages = tensors["block_table"][index, : -(-length // cache.shape[1])].long()
        return cache[pages].flatten(0, 1)[:length].transpose(0, 1)

    for index, rows in enumerate(spans("cu_seqlens_q", len(tensors["q"]))):
        if rows.start == rows.stop:
            continue
        q, k, v = tensors["q"][rows].transpose(0, 1), gather("k", index), gather("v", index)
        queries, keys = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
        prefix = len(keys) - len(queries) if params["causal_align"] == "bottom_right" else 0
        distance = queries[:, None] + prefix - keys
        visible = (distance >= 0) | (not params["causal"])
        for window, sign in (params["window_left"], 1), (params["window_right"], -1):
            visible &= (sign * distance <= window) | (window < 0)
        # A key that no query sees may lie in an evicted page, and hold anything.
        if not (seen := visible.any(dim=0)[:, None]).all():
            k, v = (torch.where(seen, x, x.new_zeros(())) for x in (k, v))

        bias = None
        if "rel_logits" in tensors:
            logits = tensors["rel_logits"][rows].transpose(0, 1)
            within = distance.clamp(0, logits.shape[2] - 1)
            bias = logits.gather(2, within.expand(len(q), -1, -1)).float()
            bias = bias.masked_fill((within != distance) | ~visible, 0)
        if "alibi_slopes" in tensors:
            alibi = -tensors["alibi_slopes"][:, None, None] * distance.abs()
            bias = alibi if bias is None else bias + alibi
        yield Sequence(rows, q, k, v, distance, visible, bias)
