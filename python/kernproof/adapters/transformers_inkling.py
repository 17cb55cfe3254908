"""The eager attention of Inkling in transformers. It keeps its scores in the type of Q."""

import importlib.util
from types import SimpleNamespace
from typing import Any

import torch

import kernproof
from kernproof._registry import Unavailable
from kernproof.adapters._libraries import require

require("transformers")
if not importlib.util.find_spec("transformers.models.inkling"):
    raise Unavailable("this transformers has no Inkling; pip install --upgrade transformers")

from transformers.models.inkling.modeling_inkling import eager_attention_forward

Tensors = dict[str, torch.Tensor]


@kernproof.kernel(
    "attention",
    precision=lambda params, tensors: {"scores": tensors["q"].dtype},
    supports={
        "kv_dtype": ["bf16", "f16", "f32"],
        "softcap": 0,
        "sinks": "none",
        "alibi": False,
        "lossy": False,
    },
)
def eager(params: dict[str, Any], tensors: Tensors, outputs: Tensors) -> None:
    if (params["q_scale"], params["k_scale"], params["v_scale"]) != (1, 1, 1):
        raise kernproof.Unsupported("scales of Q, K and V")
    for seq in kernproof.sequences(params, tensors):
        if not seq.visible.any(dim=1).all():
            raise kernproof.Unsupported("a row that sees no key")
        dtype = seq.q.dtype
        mask = torch.where(seq.visible, 0, torch.finfo(dtype).min).to(dtype)
        module = SimpleNamespace(num_key_value_groups=len(seq.q) // len(seq.k), training=False)
        bias = None if seq.bias is None else seq.bias[None].to(dtype)
        out, _ = eager_attention_forward(
            module, seq.q[None], seq.k[None], seq.v[None], mask, params["scale"], position_bias=bias
        )
        outputs["out"][seq.rows] = out[0]
