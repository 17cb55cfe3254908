"""The RoPE, norms and activations of transformers' models, which are plain PyTorch."""

from types import SimpleNamespace
from typing import Any

import torch

import kernproof
from kernproof.adapters._libraries import require
from kernproof.adapters._shared import Params, Tensors, need

require("transformers")

from transformers import ROPE_INIT_FUNCTIONS, LlamaConfig
from transformers.activations import ACT2FN
from transformers.models.cohere import modeling_cohere as cohere
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh"}


@kernproof.kernel("rope_frequencies")
def frequencies(params: Params, _: Tensors) -> Tensors:
    # The parameters are set afterwards, since a config would refuse the keys of other types.
    config = LlamaConfig(head_dim=params["head_dim"])
    config.rope_parameters = {key: value for key, value in params.items() if value is not None}
    default = neox.GPTNeoXRotaryEmbedding.compute_default_rope_parameters
    inv_freq, factor = ROPE_INIT_FUNCTIONS.get(params["rope_type"], default)(config)
    return {"inv_freq": inv_freq, "attention_factor": torch.tensor([float(factor)])}


@kernproof.kernel(
    "rope",
    fixed={"angle": "f32"},
    supports={"frequencies": True, "rotary_offset": 0, "inverse": False, "mrope_section": None},
)
def rope(params: Params, tensors: Tensors) -> Tensors:
    """GPT-NeoX pairs the halves of a part of each head, and Cohere neighbours in all of it."""
    q, inv_freq = tensors["q"], tensors["inv_freq"]
    model: Any = neox if params["style"] == "neox" else cohere
    need(model is neox or 2 * len(inv_freq) == q.shape[2], "interleaved pairs in a part of a head")
    embedding = neox.GPTNeoXRotaryEmbedding if model is neox else cohere.CohereRotaryEmbedding
    state = SimpleNamespace(
        inv_freq=inv_freq, attention_scaling=params["attention_factor"], rope_type="default"
    )
    cos, sin = embedding.forward(state, q, tensors["positions"][None].long())
    rotated = model.apply_rotary_pos_emb(q[None], tensors.get("k", q)[None], cos, sin, 2)
    return {name: x[0] for name, x in zip("qk", rotated, strict=True) if name in tensors}


@kernproof.kernel(
    "rms_norm",
    supports={"quantize": None, "gate_activation": "silu", "norm_weight": ["shared", "per_head"]},
)
def rms_norm(params: Params, tensors: Tensors) -> Tensors:
    """The norm of Llama or Gemma 3, or with a gate that of Qwen3-Next or Zamba2."""
    h, weight, gate = tensors["x"], tensors["weight"], tensors.get("gate")
    width, eps, outputs = h.shape[-1], params["eps"], {}
    if "residual" in tensors:
        h = h + tensors["residual"]
        outputs["residual"] = h.to(tensors["residual"].dtype)
    is_grouped = gate is not None and params["gate_order"] == "before"
    need(is_grouped or weight.dim() == 1, "a weight for each head, without a gate before the norm")
    need(params["weight_offset"] in ([0, 1] if gate is None else [0]), "this weight offset")
    norm: Any
    if gate is None:
        norm, inputs = (Gemma3RMSNorm if params["weight_offset"] else LlamaRMSNorm)(width, eps), [h]
    elif is_grouped:
        weight = weight.expand(h.shape[1:]).flatten()
        norm, inputs = Zamba2RMSNormGated(len(weight), width, eps), [h.flatten(1), gate.flatten(1)]
    else:
        norm, inputs = Qwen3NextRMSNormGated(width, eps), [h, gate]
    norm.weight = torch.nn.Parameter(weight)
    return {"y": norm(*inputs).reshape(h.shape), **outputs}


@kernproof.kernel("gated_activation", supports={"quantize": None})
def gated_activation(params: Params, tensors: Tensors) -> Tensors:
    """The MLP of Llama or Gemma, or an expert of gpt-oss."""
    x, limit = tensors["x"], params["limit"]
    if params["layout"] == "interleaved":
        is_gpt_oss = params["activation"] == "silu" and limit and params["up_offset"] == 1
        need(is_gpt_oss, "interleaved gates outside gpt-oss")
        expert: Any = SimpleNamespace(limit=limit, alpha=params["alpha"])
        return {"y": GptOssExperts._apply_gate(expert, x)}
    need((limit, params["alpha"], params["up_offset"]) == (None, 1, 0), "a limit or factors")
    gate, up = x.chunk(2, dim=1)
    return {"y": ACT2FN[ACTIVATIONS[params["activation"]]](gate) * up}
