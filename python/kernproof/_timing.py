"""Times a call by the method that times kernproof's own kernels."""

import statistics
import timeit
from collections.abc import Callable

import torch

from . import _graphs
from ._registry import Unsupported

WARM_UP_RUNS = 5
TIMED_RUNS = 25
HOST_RUNS = 5
FLUSH_BYTES = 512 << 20


def adapter_ms(plan: Callable[[], object]) -> float:
    """Of the function that an adapter returns after planning, or else of the whole adapter.

    That function is replayed from a CUDA graph, which leaves out the time of Python.
    """
    run = plan()
    if not callable(run):
        return median_ms(plan)
    try:
        graph, _outputs = _graphs._capture(run, [])
    except Unsupported as refusal:
        print(f"the time includes Python's, since {refusal}")
        return median_ms(run)
    return median_ms(graph.replay)


def median_ms(run: Callable[[], object]) -> float:
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    intervals = []
    for _ in range(WARM_UP_RUNS + TIMED_RUNS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.fill_(0xFF)
        start.record()
        run()
        end.record()
        intervals.append((start, end))
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in intervals[WARM_UP_RUNS:]))


def median_host_ms(run: Callable[[], object]) -> float:
    """For a long call on the CPU. One run warms it up."""
    return 1e3 * statistics.median(timeit.repeat(run, number=1, repeat=1 + HOST_RUNS)[1:])
