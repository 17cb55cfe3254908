"""Small steps that many ready adapters take between a case's tensors and a library's."""

from collections.abc import Callable
from typing import Any

import torch

import kernproof

Params = dict[str, Any]
Tensors = dict[str, torch.Tensor]
Run = Callable[[], Tensors | None]
"""What an adapter returns after planning: the part that `bench` times."""

E4M3 = torch.float8_e4m3fn
TYPES = {"bf16": torch.bfloat16, "f16": torch.half, "f32": torch.float}
UNSCALED = {"q_scale": 1, "k_scale": 1, "v_scale": 1}
"""For `supports`, of an attention kernel without FP8."""
PLAIN_SWIGLU = {"activation": "silu", "layout": "halves", "limit": None, "alpha": 1, "up_offset": 0}
"""For `supports`, of experts that have no other activation."""


def need(condition: Any, reason: str) -> None:
    """Refuses the call unless the condition holds."""
    if not condition:
        raise kernproof.Unsupported(reason)


def exactly(x: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Converts an input to the type that a kernel takes. Rounding it would change the case."""
    converted = x.to(dtype)
    is_exact = x.dtype == dtype or dtype == torch.float or converted.to(x.dtype).equal(x)
    need(is_exact, f"it takes {name} as {dtype}, which would round them")
    return converted


def ranges(tensors: Tensors, rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The first column of each row, and the one after its last, as i32."""
    device = next(iter(tensors.values())).device

    def given_or(name: str, default: int) -> torch.Tensor:
        if name in tensors:
            return tensors[name].int().contiguous()
        return torch.full([rows], default, dtype=torch.int, device=device)

    return given_or("k_start", 0), given_or("k_end", columns)


def masked_topk(
    params: Params, tensors: Tensors, select: Callable[[torch.Tensor, int], torch.Tensor]
) -> Tensors:
    """Serves `topk` with a kernel that knows no ranges: `select(logits, k)` gives columns."""
    logits = tensors["logits"]
    start, end = ranges(tensors, *logits.shape)
    columns = torch.arange(logits.shape[1], device=logits.device)
    logits = logits.masked_fill((columns < start[:, None]) | (columns >= end[:, None]), -torch.inf)
    missing = max(params["k"] - logits.shape[1], 0)
    logits = torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)
    indices = select(logits, params["k"]).long()
    is_masked = logits.gather(1, indices) == -torch.inf
    if params["live_first"]:
        is_masked, order = is_masked.sort(dim=1, stable=True)
        indices = indices.gather(1, order)
    return {"indices": indices.masked_fill(is_masked, -1)}


def each_sequence(
    params: Params, tensors: Tensors, attend: Callable[[kernproof.Sequence], torch.Tensor]
) -> Tensors:
    """Serves `attention` with a kernel for one dense sequence, which gives [queries, heads, Dv]."""
    outs = []
    for seq in kernproof.sequences(params, tensors):
        heads, queries, _ = seq.q.shape
        has_keys = seq.k.shape[1] > 0
        outs.append(attend(seq) if has_keys else seq.q.new_zeros(queries, heads, seq.v.shape[2]))
    return {"out": torch.cat(outs)}


def is_plainly_causal(seq: kernproof.Sequence) -> bool:
    """Whether the mask is the causal one, aligned to the last key, and hides something."""
    queries, keys = seq.visible.shape
    causal = torch.ones_like(seq.visible).tril(keys - queries)
    return seq.bias is None and queries > 1 and bool(seq.visible.equal(causal))


def additive_mask(seq: kernproof.Sequence, dtype: torch.dtype) -> torch.Tensor:
    """[1 or heads, queries, keys]: the bias, and -inf for hidden keys."""
    bias = torch.zeros(1, 1, 1, device=seq.q.device) if seq.bias is None else seq.bias
    return exactly(torch.where(seq.visible, bias, -torch.inf), dtype, "biases")
