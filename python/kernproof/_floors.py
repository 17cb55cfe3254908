"""The oldest PyTorch that works. An older one would fail in mid-call, and the kernel be blamed."""

import re
import sys

from ._registry import Unavailable

TORCH = 2, 5


def require_torch() -> None:
    import torch

    # A build's suffix does not count: NVIDIA's 2.5.0a0 is 2.5.
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < TORCH:
        needed = ".".join(map(str, TORCH))
        raise Unavailable(
            f"{sys.executable} has PyTorch {torch.__version__}; kernproof needs {needed} or later"
        )
