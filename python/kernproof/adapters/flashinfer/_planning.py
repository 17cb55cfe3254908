"""What FlashInfer's wrappers are planned with."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from flashinfer.jit.core import MissingJITCacheError

import kernproof
from kernproof.adapters._gpu import Batch

WORKSPACE_BYTES = 1 << 30


@contextlib.contextmanager
def refusing_unbuilt() -> Iterator[None]:
    """A deployment may forbid compiling, and then serves only what was built ahead."""
    try:
        yield
    except MissingJITCacheError as error:
        reason = "its module was not built ahead, and FLASHINFER_DISABLE_JIT is set"
        raise kernproof.Unsupported(reason) from error


@functools.cache
def workspace() -> torch.Tensor:
    """One for the process, as in an engine."""
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


class PageLists(NamedTuple):
    """The pages of all sequences in one list. The offsets and lengths are on the host."""

    offsets: torch.Tensor
    pages: torch.Tensor
    last_lengths: torch.Tensor


def page_lists(batch: Batch) -> PageLists:
    assert batch.table is not None
    lengths, page_size = batch.k_lengths.cpu(), batch.k.shape[1]
    counts = (lengths + page_size - 1) // page_size
    is_used = torch.arange(batch.table.shape[1]) < counts[:, None]
    return PageLists(
        offsets=torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int(),
        pages=batch.table[is_used.to(batch.table.device)],
        last_lengths=torch.where(lengths > 0, (lengths - 1) % page_size + 1, 0).int(),
    )
