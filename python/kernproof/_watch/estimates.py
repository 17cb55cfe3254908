"""Quick results in plain PyTorch, which show where a call is worth judging. They pass nothing."""

import torch

from .._sequences import distances, within_windows
from .reading import Params, Reading, Tensors

# Past this number of scores, attention is estimated for fewer queries.
MOST_SCORES = 1 << 24
FUNCTIONS = {
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}


def linear(inputs: Tensors, params: Params) -> Tensors:
    a, w = inputs["a"], inputs["w"].t()
    return {"y": torch.addmm(inputs["bias"], a, w) if "bias" in inputs else torch.mm(a, w)}


def rms_norm(inputs: Tensors, params: Params) -> Tensors | None:
    if not inputs.keys() <= {"x", "weight", "bias"}:
        return None
    x = inputs["x"].float()
    if params.get("center"):
        x = x - x.mean(-1, keepdim=True)
    y = x * x.square().mean(-1, keepdim=True).add(params.get("eps", 1e-6)).rsqrt()
    if "weight" in inputs:
        y *= inputs["weight"].float() + params.get("weight_offset", 0)
    return {"y": y + inputs["bias"] if "bias" in inputs else y}


def gated_activation(inputs: Tensors, params: Params) -> Tensors | None:
    if not params.keys() <= {"activation", "alpha"}:
        return None
    gate, up = inputs["x"].float().chunk(2, dim=-1)
    if function := FUNCTIONS.get(params.get("activation", "silu")):
        return {"y": function(gate) * up}
    return {"y": gate * torch.sigmoid(params.get("alpha", 1) * gate) * up}


def rope(inputs: Tensors, params: Params) -> Tensors | None:
    if "cos_sin" not in inputs or params != {"style": "neox"}:
        return None
    cos, sin = inputs["cos_sin"][inputs["positions"], None].float().chunk(2, dim=-1)
    pairs = cos.shape[-1]

    def rotate(x: torch.Tensor) -> torch.Tensor:
        x1, x2, rest = x.tensor_split([pairs, 2 * pairs], dim=-1)
        return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, rest], dim=-1)

    return {name: rotate(inputs[name]) for name in "qk" if name in inputs}


BY_TOKEN = {one.__name__: one for one in (linear, rms_norm, gated_activation, rope)}


def attention(reading: Reading, batch: int, queries: torch.Tensor) -> torch.Tensor:
    """Of these queries of each sequence. It is NaN for one that sees no key."""
    inputs = reading.inputs
    params = {"causal_align": "bottom_right", "window_left": -1, "window_right": -1}
    params |= reading.params
    q, k, v = (inputs[name].unflatten(0, (batch, -1)).transpose(1, 2) for name in "qkv")
    length, (heads, size), keys = q.shape[2], inputs["q"].shape[1:], k.shape[2]
    q = q[:, :, queries].float().reshape(batch, k.shape[1], -1, size)
    scale = reading.params.get("scale")
    scores = (q @ k.float().mT).view(batch, heads, -1, keys)
    scores *= size**-0.5 if scale is None else scale
    if cap := reading.params.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if (mask := inputs.get("mask")) is not None:
        mask = mask[:, :, queries] if mask.shape[2] > 1 else mask
        if mask.is_floating_point():
            scores += mask
            mask = mask > torch.finfo(mask.dtype).min
        scores.masked_fill_(mask == 0, -torch.inf)
    if params.get("causal") or params["window_left"] != -1 or params["window_right"] != -1:
        # The distances of query 0, from which those of the others follow.
        start = keys - length if params["causal_align"] == "bottom_right" else 0
        distance = distances({"causal_align": "top_left"}, 1, keys, q.device) + start
        visible = within_windows(params, distance + queries[:, None], bool(params.get("causal")))
        scores.masked_fill_(~visible, -torch.inf)
    weights = scores.softmax(-1)
    if "sinks" in inputs:
        weights *= torch.sigmoid(scores.logsumexp(-1, True) - inputs["sinks"][:, None, None])
    out = weights.view(batch, k.shape[1], -1, keys) @ v.float()
    return out.view(batch, heads, len(queries), -1).transpose(1, 2).flatten(0, 1)
