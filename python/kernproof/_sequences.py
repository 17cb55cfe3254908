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
    """[queries, keys]: the causal mask and the windows; with `masks`, all that hides a key."""
    bias: "Tensor | None"
    """[heads, queries, keys] in f32: ALiBi and relative logits; with `masks`, also a mask that is
    additive or differs by head."""


def sequences(
    params: dict[str, Any], tensors: "dict[str, Tensor]", *, masks: bool = False
) -> Iterator[Sequence]:
    """Each sequence that has queries, with its keys gathered from the packed or paged form.

    With `masks`, `visible` and `bias` also follow `mask`, `spans` and `chunk_size`.
    """
    import torch

    def spans(name: str, total: int) -> list[slice]:
        offsets = tensors[name].tolist() if name in tensors else [0, total]
        return list(map(slice, offsets, offsets[1:]))

    def bits(x: "Tensor") -> "Tensor":
        """On the CPU, PyTorch 2.5 can neither index FP8 nor choose between its values."""
        return x.view(torch.uint8) if x.element_size() == 1 else x

    def gather(name: str, index: int) -> "Tensor":
        if name in tensors:
            return tensors[name][spans("cu_seqlens_k", len(tensors[name]))[index]].transpose(0, 1)
        _untested.note("paging")
        cache, length = tensors[f"{name}_cache"], int(tensors["seq_lens_k"][index])
        cache = cache.transpose(1, 2) if params["kv_layout"] == "HND" else cache
        pages = tensors["block_table"][index, : -(-length // cache.shape[1])].long()
        return bits(cache)[pages].view(cache.dtype).flatten(0, 1)[:length].transpose(0, 1)

    for index, rows in enumerate(spans("cu_seqlens_q", len(tensors["q"]))):
        if rows.start == rows.stop:
            continue
        q, k, v = tensors["q"][rows].transpose(0, 1), gather("k", index), gather("v", index)
        distance = distances(params, q.shape[1], k.shape[1], q.device)
        visible, bias = within_windows(params, distance, params["causal"]), None
        if masks:
            visible, bias = under_masks(params, tensors, index, distance)
        # A key that no query sees may lie in an evicted page, and hold anything.
        if not (seen := visible.any(dim=0)[:, None]).all():
            k, v = (torch.where(seen, bits(x), 0).view(x.dtype) for x in (k, v))

        if "rel_logits" in tensors:
            logits = tensors["rel_logits"][rows].transpose(0, 1)
            within = distance.clamp(0, logits.shape[2] - 1)
            logits = logits.gather(2, within.expand(len(q), -1, -1)).float()
            logits = logits.masked_fill((within != distance) | ~visible, 0)
            bias = logits if bias is None else bias + logits
        if "alibi_slopes" in tensors:
            alibi = -tensors["alibi_slopes"][:, None, None] * distance.abs()
            bias = alibi if bias is None else bias + alibi
        yield Sequence(rows, q, k, v, distance, visible, bias)


def distances(params: dict[str, Any], queries: int, keys: int, device: Any) -> "Tensor":
    import torch

    prefix = keys - queries if params["causal_align"] == "bottom_right" else 0
    return (
        torch.arange(queries, device=device)[:, None] + prefix - torch.arange(keys, device=device)
    )


def within_windows(params: dict[str, Any], distance: "Tensor", causal: bool) -> "Tensor":
    visible = (distance >= 0) | (not causal)
    for window, sign in (params["window_left"], 1), (params["window_right"], -1):
        visible &= (sign * distance <= window) | (window < 0)
    return visible


def under_masks(
    params: dict[str, Any], tensors: "dict[str, Tensor]", index: int, distance: "Tensor"
) -> "tuple[Tensor, Tensor | None]":
    """The keys that some head sees, and what the mask adds to their scores."""
    import torch

    queries, keys = (torch.arange(size, device=distance.device) for size in distance.shape)
    position = distance + keys
    visible = (distance >= 0) | (not params["causal"])
    for start, end in tensors["spans"][index].tolist() if "spans" in tensors else []:
        visible |= (start <= position) & (position < end) & (start <= keys) & (keys < end)
    visible &= within_windows(params, distance, causal=False)
    if size := params["chunk_size"]:
        visible &= position // size == keys // size
    if "mask" not in tensors:
        return visible, None

    mask = tensors["mask"][index % len(tensors["mask"])]
    columns = keys - (len(keys) - len(queries) if params["mask_keys"] == "newest" else 0)
    block_rows, block_keys = params["mask_block"]
    entries = mask[:, queries // block_rows % mask.shape[1]][
        ..., columns.clamp(min=0) // block_keys
    ]
    is_boolean = not mask.is_floating_point()
    bias = torch.where(entries == 0, -torch.inf, 0.0) if is_boolean else entries.float()
    bias = bias.masked_fill((columns < 0) | ~visible, 0)
    visible &= (bias > -torch.inf).any(dim=0)
    if is_boolean and len(mask) == 1:
        return visible, None
    return visible, bias.repeat_interleave(tensors["q"].shape[1] // len(mask), dim=0)
