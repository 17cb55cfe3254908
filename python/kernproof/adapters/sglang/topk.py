"""SGLang's three top-k kernels for sparse attention."""

import torch
from sglang.kernels.ops.attention import fast_topk
from sglang.kernels.ops.attention.dsv4 import topk

import kernproof
from kernproof.adapters._gpu import from_column_zero, rows_of_vectors, to_columns, unwritten
from kernproof.adapters._shared import Params, Run, Tensors, need, ranges

PAGE_SIZE = 64


def unpack(tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The logits, and the start and length of each row's range."""
    logits = tensors["logits"]
    need(logits.dtype == torch.float, "logits that are not f32")
    start, end = ranges(tensors, *logits.shape)
    return rows_of_vectors(logits), start, (end - start).clamp(min=0)


@kernproof.kernel("topk", device="cuda", supports={"k": {"at_most": 2048}})
def topk_v2(params: Params, tensors: Tensors) -> Run:
    """SGLang's default."""
    logits, start, lengths = unpack(tensors)
    # It overwrites the columns next to a range. In the engine, nothing reads the logits after it.
    logits = rows_of_vectors(logits.clone())
    indices = unwritten(start, params["k"])
    if "k_start" in tensors:

        def prefill() -> Tensors:
            topk.topk_transform_ragged_v2(
                logits, lengths, out_offsets=start, out_indices=indices, row_starts=start
            )
            return {"indices": indices}

        return prefill
    routes = topk.plan_topk_v2(lengths)

    def decode() -> Tensors:
        topk.topk_transform_paged_v2(logits, lengths, None, indices, PAGE_SIZE, routes)
        return {"indices": indices}

    return decode


@kernproof.kernel("topk", device="cuda", supports={"k": [512, 1024]})
def topk_v1(params: Params, tensors: Tensors) -> Run:
    logits, start, lengths = unpack(tensors)
    if "k_start" in tensors:
        logits = rows_of_vectors(from_column_zero(logits, start))
    indices = unwritten(start, params["k"])
    # It always maps its result through a table; this one changes nothing.
    pages = torch.arange(-(-logits.shape[1] // PAGE_SIZE), dtype=torch.int, device=logits.device)
    table = pages.repeat(len(logits), 1)

    def run() -> Tensors:
        topk.topk_transform_paged(logits, lengths, table, indices, PAGE_SIZE)
        return to_columns(indices, tensors)

    return run


@kernproof.kernel("topk", device="cuda", supports={"k": [512, 2048]})
def fast(params: Params, tensors: Tensors) -> Run:
    logits, start, lengths = unpack(tensors)
    return lambda: to_columns(fast_topk.fast_topk(logits, lengths, params["k"], start), tensors)
