"""Adapters that let kernproof judge your kernel.

import kernproof

@kernproof.kernel("attention")
def attention(params, tensors):
    return {"out": my_kernel(tensors["q"], tensors["k"], tensors["v"])}
"""

from ._registry import Unsupported, kernel
from ._sequences import Sequence, sequences

__all__ = ["Sequence", "Unsupported", "kernel", "sequences"]
