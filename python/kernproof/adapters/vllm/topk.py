"""The four top-k kernels of the sparse indexer."""

from collections.abc import Callable

import torch
from vllm import _custom_ops as ops

import kernproof
from kernproof.adapters._gpu import from_column_zero, rows_of_vectors, to_columns, unwritten
from kernproof.adapters._shared import Params, Run, Tensors, need, ranges

WORKSPACE_BYTES = 1 << 20
RADIX_WIDTHS = [512, 1024, 2048]
MAX_COOPERATIVE_ROWS = 64


@kernproof.kernel("topk", device="cuda", supports={"k": {"at_most": 2048}})
def per_row_prefill(params: Params, tensors: Tensors) -> Run:
    logits, k = rows_of_vectors(tensors["logits"]), params["k"]
    need(logits.dtype == torch.float, "logits that are not f32")
    start, end = ranges(tensors, *logits.shape)
    indices = unwritten(start, k)

    def run() -> Tensors:
        ops.top_k_per_row_prefill(logits, start, end, indices, len(logits), *logits.stride(), k)
        return to_columns(indices, tensors)

    return run


def plan_decode(
    params: Params,
    tensors: Tensors,
    select: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None],
) -> Run:
    """`select(logits, lengths, indices)` is a kernel whose rows all start at column 0."""
    logits = tensors["logits"]
    need(logits.dtype == torch.float, "logits that are not f32")
    start, end = ranges(tensors, *logits.shape)
    logits = rows_of_vectors(from_column_zero(logits, start) if "k_start" in tensors else logits)
    lengths = (end - start).clamp(min=0)
    indices = unwritten(start, params["k"])

    def run() -> Tensors:
        select(logits, lengths, indices)
        return to_columns(indices, tensors)

    return run


@kernproof.kernel("topk", device="cuda", supports={"k": {"at_most": 8192}})
def per_row_decode(params: Params, tensors: Tensors) -> Run:
    def select(logits: torch.Tensor, lengths: torch.Tensor, indices: torch.Tensor) -> None:
        sizes = len(logits), *logits.stride(), params["k"]
        ops.top_k_per_row_decode(logits, 1, lengths, indices, *sizes)

    return plan_decode(params, tensors, select)


def plan_radix(params: Params, tensors: Tensors, kernel: Callable[..., None]) -> Run:
    need(tensors["logits"].shape[1] > 0, "logits without columns, which an engine never has")
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=tensors["logits"].device)

    def select(logits: torch.Tensor, lengths: torch.Tensor, indices: torch.Tensor) -> None:
        kernel(logits, lengths, indices, workspace, params["k"], logits.shape[1])

    return plan_decode(params, tensors, select)


@kernproof.kernel("topk", device="cuda", supports={"k": RADIX_WIDTHS})
def persistent(params: Params, tensors: Tensors) -> Run:
    return plan_radix(params, tensors, torch.ops._C.persistent_topk)


@kernproof.kernel("topk", device="cuda", supports={"k": RADIX_WIDTHS})
def cooperative(params: Params, tensors: Tensors) -> Run:
    need(torch.cuda.get_device_capability()[0] >= 9, "it needs compute capability 9")
    need(len(tensors["logits"]) <= MAX_COOPERATIVE_ROWS, "more than 64 rows")
    return plan_radix(params, tensors, torch.ops._C.cooperative_topk)
