"""The experts and routers of transformers' models. Quantized weights are unpacked as on loading."""

from types import SimpleNamespace
from typing import Any

import torch

import kernproof
from kernproof.adapters._libraries import require
from kernproof.adapters._shared import TYPES, Params, Tensors, need
from kernproof.adapters._weights import UNPACKED, dequantized

require("transformers")

from transformers.activations import ACT2FN
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek
from transformers.models.gemma4 import modeling_gemma4 as gemma
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.inkling.modeling_inkling import InklingTopkRouter
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh", "relu2": "relu2"}


def module_with(kind: Any, **attributes: Any) -> Any:
    """A module that has only these attributes, so that it allocates no weights of its own."""
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


def weights_of(params: Params, tensors: Tensors, name: str, experts: list[int]) -> torch.Tensor:
    def of_expert(expert: int) -> torch.Tensor:
        own = {key: x[expert] for key, x in tensors.items() if key.startswith(name)}
        if params["quant"] == "none":
            return own[name]
        return dequantized(own, name, params["quant"], params["group_size"])

    return torch.stack([of_expert(expert) for expert in experts]).to(tensors["x"].dtype)


def sums_in_type_of_x(_: Params, tensors: Tensors) -> dict[str, str]:
    return {"accumulator": next(key for key in TYPES if TYPES[key] == tensors["x"].dtype)}


@kernproof.kernel(
    "fused_moe",
    fixed={"round_activation": True},
    supports={"quant": ["none", *UNPACKED], "a_format": "float"},
    precision=sums_in_type_of_x,
)
def experts(params: Params, tensors: Tensors) -> Tensors:
    """Those of gpt-oss, Nemotron, DeepSeek V4 or Gemma 4, whichever has the case's activation."""
    need(len(tensors["x"]) and (tensors["topk_ids"] >= 0).all(), "tokens without an expert")
    used, ids = tensors["topk_ids"].long().unique(return_inverse=True)
    w1, w2 = (weights_of(params, tensors, name, used.tolist()) for name in ("w1", "w2"))
    limit, activation = params["limit"], params["activation"]
    state = {"config": SimpleNamespace(_experts_implementation="eager"), "num_experts": len(used)}
    state |= {"limit": limit, "alpha": params["alpha"], "act_fn": ACT2FN[ACTIVATIONS[activation]]}
    kind: Any
    if params["layout"] == "interleaved":
        is_gpt_oss = activation == "silu" and limit and params["up_offset"] == 1
        need(is_gpt_oss and "w1_bias" in tensors, "interleaved gates outside gpt-oss")
        kind, w1, w2 = GptOssExperts, w1.mT, w2.mT
        state["gate_up_proj_bias"] = tensors["w1_bias"][used]
        state["down_proj_bias"] = tensors["w2_bias"][used]
    else:
        is_plain = "w1_bias" not in tensors and (params["alpha"], params["up_offset"]) == (1, 0)
        need(is_plain, "biases or factors outside gpt-oss")
        gated = deepseek.DeepseekV4Experts if limit else gemma.Gemma4TextExperts
        kind = NemotronHExperts if activation == "relu2" else gated
    module = module_with(kind, gate_up_proj=w1, up_proj=w1, down_proj=w2, **state)
    return {"y": module(tensors["x"], ids, tensors["topk_weights"])}


@kernproof.kernel("moe_route", supports={"renormalize": True, "num_groups": 1})
def route(params: Params, tensors: Tensors) -> Tensors:
    """That of Inkling, Gemma 4 or DeepSeek V4. Its projection passes the logits on as they are."""
    logits, shared = tensors["logits"].float(), params["num_shared"]
    need(len(logits) and logits.isfinite().all(), "no logits, or some that are not finite")
    width, top_k, scale = logits.shape[1], params["top_k"], params["routed_scale"]
    state = {
        "hidden_dim": width,
        "weight": torch.eye(width, device=logits.device),
        "top_k": top_k,
        "e_score_correction_bias": tensors.get("bias", logits.new_zeros(width - shared)),
    }
    if shared:
        state |= {
            "n_shared_experts": shared,
            "route_scale": scale,
            "global_scale": logits.new_ones(1),
        }
        _, weights, ids, of_shared = module_with(InklingTopkRouter, **state)(logits)
        last = torch.arange(width - shared, width, device=ids.device).expand(len(ids), -1)
        weights, ids = torch.cat([weights, of_shared], 1), torch.cat([ids, last], 1)
    elif params["scoring"] == "softmax":
        need(
            "bias" not in tensors and "hash_table" not in tensors,
            "a softmax with a bias or a table",
        )
        same, factors = torch.nn.Identity(), tensors.get("expert_scale", logits.new_ones(width))
        state |= {"norm": same, "proj": same, "scale": 1, "scalar_root_size": 1}
        state |= {
            "per_expert_scale": factors * scale,
            "config": SimpleNamespace(top_k_experts=top_k),
        }
        _, weights, ids = module_with(gemma.Gemma4TextRouter, **state)(logits)
    else:
        need("expert_scale" not in tensors, "`expert_scale` without a softmax")
        state |= {"score_fn": ACT2FN[params["scoring"]], "routed_scaling_factor": scale}
        if "hash_table" in tensors:
            router = module_with(
                deepseek.DeepseekV4HashRouter, tid2eid=tensors["hash_table"], **state
            )
            _, weights, ids = router(logits, tensors["token_ids"])
        else:
            _, weights, ids = module_with(deepseek.DeepseekV4TopKRouter, **state)(logits)
    return {"topk_ids": ids, "topk_weights": weights}
