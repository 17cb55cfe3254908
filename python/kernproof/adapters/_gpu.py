"""Fits a case's tensors to what GPU kernels take.

An engine copies an activation or a table whose layout a kernel cannot read, and so do the adapters.
It cannot copy a cache, so a cache reaches the kernel as it is, or the call is refused.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from kernproof._registry import Unavailable
from kernproof.adapters._shared import E4M3, UNSCALED, Params, Run, Tensors, need

VECTOR_BYTES = 16
"""Kernels load this many bytes at once, from addresses that are multiples of it."""
DENSE_MLA = {
    "head_size": 576,
    "v_head_size": 512,
    "v_in_k": True,
    "kv_dtype": ["bf16", "f16"],
    "q_dtype": {"same_as": "kv_dtype"},
    "causal_align": "bottom_right",
    "window_left": -1,
    "window_right": -1,
    "softcap": 0,
    "sinks": "none",
    "alibi": False,
    "rel_extent": 0,
    "lossy": False,
    **UNSCALED,
}
"""For `supports`: the attention of DeepSeek's models, in 16 bits and with nothing added."""


def require_gpu(*generations: int) -> None:
    """Stops the worker with one line if there is no GPU, or none of these major capabilities."""
    if not torch.cuda.is_available():
        raise Unavailable("it needs a GPU, and PyTorch finds none")
    if generations and torch.cuda.get_device_capability()[0] not in generations:
        wanted = " or ".join(f"{major}.x" for major in generations)
        name = torch.cuda.get_device_name()
        raise Unavailable(f"it needs compute capability {wanted}, which {name} does not have")


def need_e4m3(*dtypes: torch.dtype) -> None:
    """Neither Triton nor CUTLASS has E4M3 on older NVIDIA GPUs."""
    if E4M3 in dtypes and not torch.version.hip:
        need(torch.cuda.get_device_capability() >= (8, 9), "E4M3 needs compute capability 8.9")


def is_for_a_graph() -> bool:
    """Whether the plan is captured too, or tried out for that. It cannot read a tensor then."""
    return bool(torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode())


def is_aligned(x: torch.Tensor) -> bool:
    offsets = [x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:-1])]
    return x.stride(-1) == 1 and all(offset % VECTOR_BYTES == 0 for offset in offsets)


def aligned(x: torch.Tensor) -> torch.Tensor:
    """For a kernel that takes strides, if they keep its loads aligned."""
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def packed(x: torch.Tensor) -> torch.Tensor:
    """For a kernel that takes no strides. Unlike `contiguous`, it also mends axes of length 1."""
    is_packed = x.stride() == torch.empty(x.shape, device="meta").stride()
    if is_packed and x.data_ptr() % VECTOR_BYTES == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def ints(x: torch.Tensor) -> torch.Tensor:
    return packed(x.int())


def padded(x: torch.Tensor, axis: int, multiple: int, value: int = 0) -> torch.Tensor:
    """Packed, with one axis filled up to a multiple."""
    missing = -x.shape[axis] % multiple
    if missing == 0:
        return packed(x)
    # PyTorch cannot pad FP8.
    bits = x.view(torch.uint8) if x.element_size() == 1 else x
    widths = (0, 0) * (x.dim() - 1 - axis) + (0, missing)
    return packed(torch.nn.functional.pad(bits, widths, value=value)).view(x.dtype)


def by_columns(scales: torch.Tensor) -> torch.Tensor:
    """The scales of activations as a quantizer writes them for Hopper: each column aligned."""
    return padded(scales.T, 1, VECTOR_BYTES // scales.element_size()).T


def scalar(value: float, device: torch.device) -> torch.Tensor:
    return torch.full([1], value, dtype=torch.float, device=device)


def with_bias(y: torch.Tensor, tensors: Tensors) -> Tensors:
    """For a product whose kernel has no bias, which the engine then adds."""
    return {"y": y + tensors["bias"] if "bias" in tensors else y}


def rope_table(params: Params, tensors: Tensors) -> torch.Tensor:
    """Cosines and sines with the attention factor in them, as an engine builds its table."""
    table, factor = tensors["cos_sin"], params["attention_factor"]
    return packed(table if factor == 1 else table.float() * factor)


def caches(params: Params, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the K and V caches as [pages, tokens, heads, D]."""
    k, v = tensors["k_cache"], tensors["v_cache"]
    return (k.transpose(1, 2), v.transpose(1, 2)) if params["kv_layout"] == "HND" else (k, v)


class Batch(NamedTuple):
    """An `attention` call. Its offsets, lengths and table are packed i32."""

    q: torch.Tensor
    k: torch.Tensor
    """[tokens, heads, D], or [pages, tokens, heads, D] if there is a table."""
    v: torch.Tensor
    q_offsets: torch.Tensor
    k_offsets: torch.Tensor | None
    k_lengths: torch.Tensor
    table: torch.Tensor | None


def batch_of(params: Params, tensors: Tensors) -> Batch:
    """For a kernel with aligned loads."""

    def offsets(name: str, x: torch.Tensor) -> torch.Tensor:
        return ints(tensors[name] if name in tensors else torch.tensor([0, len(x)]).to(x.device))

    q = aligned(tensors["q"])
    q_offsets = offsets("cu_seqlens_q", q)
    if "k_cache" not in tensors:
        k, v = aligned(tensors["k"]), aligned(tensors["v"])
        k_offsets = offsets("cu_seqlens_k", k)
        return Batch(q, k, v, q_offsets, k_offsets, k_offsets.diff(), None)
    k, v = caches(params, tensors)
    need(is_aligned(k) and is_aligned(v), "a cache whose strides are not multiples of 16 bytes")
    lengths, table = ints(tensors["seq_lens_k"]), ints(tensors["block_table"])
    return Batch(q, k, v, q_offsets, None, lengths, table)


def need_unit_scales(params: Params, names: str = "qkv") -> None:
    need(all(params[f"{x}_scale"] == 1 for x in names), "a scale for a tensor that is not FP8")


State = tuple[torch.Tensor, torch.Tensor]
"""An attention output and its LSE."""


def merge_in_pairs(tensors: Tensors, merge: Callable[[State, State], State]) -> Run:
    """Serves `merge_attention_states` with a kernel for two parts."""
    parts = list(zip(map(packed, tensors["outs"]), map(packed, tensors["lses"]), strict=True))
    need(len(parts) > 1, "it merges two parts, and this case has one")

    def run() -> Tensors:
        state = parts[0]
        for part in parts[1:]:
            state = merge(state, part)
        return {"out": state[0], "lse": state[1]}

    return run


def live_entries(tensors: Tensors, prefix: str, slots: int) -> torch.Tensor:
    """A list of `sparse_attention`, for a kernel that knows no dead entry but -1."""
    indices = tensors[f"{prefix}indices"]
    is_live = (indices >= 0) & (indices < slots)
    if f"{prefix}lengths" in tensors:
        columns = torch.arange(indices.shape[1], device=indices.device)
        is_live &= columns < tensors[f"{prefix}lengths"][:, None]
    return ints(torch.where(is_live, indices, -1))


def from_column_zero(logits: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """Moves each row's range to the front, for a top-k that takes only lengths."""
    columns = torch.arange(logits.shape[1], device=logits.device)
    return logits.gather(1, (columns + start[:, None]).clamp(0, len(columns) - 1))


def unwritten(start: torch.Tensor, k: int) -> torch.Tensor:
    """Room for a top-k. No right result holds -2, so a place that a kernel skips is noticed."""
    return start.new_full((len(start), k), -2)


def to_columns(indices: torch.Tensor, tensors: Tensors) -> Tensors:
    """The result of a top-k that counts from the start of each row's range."""
    if "k_start" in tensors:
        indices = torch.where(indices >= 0, indices + tensors["k_start"][:, None], indices)
    return {"indices": indices}


def rows_of_vectors(logits: torch.Tensor) -> torch.Tensor:
    """Logits whose rows start at aligned addresses, as an indexer writes them."""
    if is_aligned(logits):
        return logits
    return padded(logits, 1, VECTOR_BYTES // logits.element_size())[:, : logits.shape[1]]
