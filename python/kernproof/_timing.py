"""Times a call by the method that times kernproof's own kernels."""

import statistics
import timeit
from collections.abc import Callable

import torch

WARM_UP_RUNS = 5
TIMED_RUNS = 25
HOST_RUNS = 5
FLUSH_BYTES = 512 << 20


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
