"""`jax.nn.dot_product_attention`, in its XLA implementation."""

import os
from typing import Any

import torch
from torch.nn.functional import pad

import kernproof
from kernproof.adapters._libraries import require

require("jax")

import jax

Tensors = dict[str, torch.Tensor]

# JAX reads these when it first uses the device. PyTorch shares the GPU, and tuning each new shape
# would take seconds.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
compiled = jax.jit(jax.nn.dot_product_attention, static_argnames="scale")


def padded(length: int) -> int:
    return min((size for size in (1, 160, 1600) if size >= length), default=length)


def to_jax(tensor: torch.Tensor, padding: tuple[int, ...]) -> Any:
    return jax.numpy.from_dlpack(pad(tensor, padding).contiguous()[None])


@kernproof.kernel(
    "attention",
    device="cuda" if jax.default_backend() == "gpu" else "cpu",
    supports={"kv_dtype": ["bf16", "f16"], "softcap": 0, "sinks": "none", "lossy": False},
)
def dot_product_attention(params: dict[str, Any], tensors: Tensors, outputs: Tensors) -> None:
    if (params["q_scale"], params["k_scale"], params["v_scale"]) != (1, 1, 1):
        raise kernproof.Unsupported("scales of Q, K and V")
    if tensors["q"].dtype == torch.float16 and jax.default_backend() == "cpu":
        raise kernproof.Unsupported("f16 on the CPU")
    if tensors["q"].shape[2] != outputs["out"].shape[2]:
        raise kernproof.Unsupported("K and V of different head sizes")
    for seq in kernproof.sequences(params, tensors):
        if not seq.visible.any(dim=1).all():
            raise kernproof.Unsupported("a row that sees no key")
        # Each new shape is compiled, so lengths are padded to a few sizes and masked.
        queries, keys = seq.visible.shape
        rows, columns = padded(queries) - queries, padded(max(keys, 2)) - keys
        out = compiled(
            to_jax(seq.q.transpose(0, 1), (0, 0, 0, 0, 0, rows)),
            *(to_jax(x.transpose(0, 1), (0, 0, 0, 0, 0, columns)) for x in (seq.k, seq.v)),
            bias=None if seq.bias is None else to_jax(seq.bias, (0, columns, 0, rows)),
            mask=to_jax(seq.visible[None], (0, columns, 0, rows)),
            scale=params["scale"],
        )
        outputs["out"][seq.rows] = torch.from_dlpack(out)[0, :queries]
