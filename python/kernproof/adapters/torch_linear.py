"""`torch.nn.functional.linear`. Quantized weights are first unpacked to the activations' type."""

import torch

import kernproof
from kernproof.adapters._shared import Params, Run, Tensors
from kernproof.adapters._weights import UNPACKED, dequantized

FLOATS = ["float", "sparse24"]


@kernproof.kernel(
    "linear",
    supports={"format": FLOATS + UNPACKED, "a_format": "float", "out_dtype": {"same_as": "dtype"}},
)
def linear(params: Params, tensors: Tensors) -> Run:
    a, w = tensors["a"], tensors["w"]
    if params["format"] not in FLOATS:
        w = dequantized(tensors, "w", params["format"], params["group_size"]).to(a.dtype)
    return lambda: {"y": torch.nn.functional.linear(a, w, tensors.get("bias"))}
