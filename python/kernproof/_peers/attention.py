"""The peers of attention. They read K and V unpaged and unquantized."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from .contest import Contenders, Request, normal

# Queries, keys, stages and warps. Each costs a compilation.
FLEX_TILES = [(128, 128, 2, 8), (128, 64, 1, 8), (64, 64, 3, 4), (128, 32, 3, 8)]
# Above head size 256, larger tiles do not fit in shared memory.
WIDE_FLEX_TILES = [(64, 32, 2, 8), (64, 64, 1, 8), (64, 16, 3, 8), (32, 32, 2, 4)]


@dataclass
class Attention:
    """A causal batch of equal sequences on random data, as [batch, heads, tokens, channels]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float

    @classmethod
    def like(cls, call: Request, dtype: str | None = None, device: str = "cuda") -> "Attention":
        inputs, params = call["inputs"], call["params"]
        q = inputs.get("q") or inputs["query"]
        tokens, heads, head_size = q["shape"]
        if "k" in inputs:
            batch = len(inputs["cu_seqlens_q"]["values"]) - 1
            keys, kv_heads = inputs["k"]["shape"][0] // batch, inputs["k"]["shape"][1]
        else:
            lengths = (inputs.get("seq_lens_k") or inputs["seq_lens"])["values"]
            batch, keys = len(lengths), int(lengths[0])
            kv_heads = params.get("num_kv_heads") or inputs["k_cache"]["shape"][2]

        def draw(heads: int, tokens: int) -> torch.Tensor:
            return normal(dtype or q["dtype"], batch, heads, tokens, head_size, device=device)

        scale = params["scale"] or head_size**-0.5
        return cls(draw(heads, tokens // batch), draw(kv_heads, keys), draw(kv_heads, keys), scale)


def sdpa(call: Attention, backend: SDPBackend, is_causal: bool) -> object:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(
            call.q, call.k, call.v, is_causal=is_causal, scale=call.scale, enable_gqa=True
        )


def sdpa_contenders(call: Attention, backend: SDPBackend) -> Contenders:
    batch, heads, queries, width = call.q.shape
    # `is_causal` aligns top left, and a decode sees every key anyway.
    run = partial(sdpa, backend=backend, is_causal=queries > 1)
    yield "heads outermost", partial(run, call)
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (call.q, call.k, call.v))
    yield "tokens outermost", partial(run, Attention(q, k, v, call.scale))
    if queries == 1:
        q = call.q.view(batch, k.shape[1], heads // k.shape[1], width)
        yield "a group's heads as queries", partial(run, Attention(q, call.k, call.v, call.scale))


def cudnn(request: Request) -> Contenders:
    return sdpa_contenders(Attention.like(request), SDPBackend.CUDNN_ATTENTION)


def f64_on_cpu(request: Request) -> Contenders:
    return sdpa_contenders(Attention.like(request, "f64", "cpu"), SDPBackend.FLASH_ATTENTION)


def flex(request: Request) -> Contenders:
    call, left = Attention.like(request), request["params"]["window_left"]
    _, heads, tokens, width = call.q.shape
    given = request["inputs"].get("rel_logits")
    extent = given["shape"][2] if given else 0
    rel_logits = normal(given["dtype"], heads, tokens, extent) if given else None

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        return i >= j if left < 0 else (i >= j) & (i - j <= left)

    def biased(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        assert rel_logits is not None
        bias = rel_logits[h, i, (i - j).clamp(0, extent - 1)]
        return score + torch.where(i - j < extent, bias, 0)

    run = partial(
        torch.compile(flex_attention, dynamic=False, fullgraph=True),
        *(call.q, call.k, call.v),
        score_mod=biased if given else None,
        block_mask=create_block_mask(visible, None, None, tokens, tokens, device=call.q.device),
        scale=call.scale,
        enable_gqa=True,
    )
    if width <= 256:
        torch.compiler.reset()
        yield "its defaults", run
    # Both hold for a causal mask, and neither for a window.
    promises = {"ROWS_GUARANTEED_SAFE": left < 0, "BLOCKS_ARE_CONTIGUOUS": left < 0}
    for m, n, stages, warps in FLEX_TILES if width <= 256 else WIDE_FLEX_TILES:
        torch.compiler.reset()  # or the limit on recompilations would be reached
        options = {"BLOCK_M": m, "BLOCK_N": n, "num_stages": stages, "num_warps": warps}
        settings = f"{m} x {n}, {stages} stages, {warps} warps"
        yield settings, partial(run, kernel_options=options | promises)


def modelopt(request: Request) -> Contenders:
    from ..adapters.modelopt_triton import prefill

    call, params = Attention.like(request), request["params"]
    q, k, v = (x[0].transpose(0, 1).contiguous() for x in (call.q, call.k, call.v))
    starts, lengths = (torch.tensor([n], dtype=torch.int32, device=q.device) for n in (0, len(q)))
    names = "sparsity_n", "sparsity_m", "dense_sink_tokens", "dense_recent_tokens", "p_qdq", "v_qdq"
    options = {name: None if params[name] == "none" else params[name] for name in names}
    options |= {"p_qdq_amax": params["p_amax"], "v_qdq_amax": params["v_amax"]}
    run = partial(prefill, q, k, v, starts, lengths, len(q), softmax_scale=call.scale, **options)
    yield "its own autotuning", run
