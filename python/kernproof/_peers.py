"""Times PyTorch on the workloads of `kernproof bench`.

The argument is a JSON list of calls. The last line of output is a JSON list of timings.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from ._memory import DTYPES
from ._timing import median_ms


@dataclass
class Attention:
    """A causal batch of equal sequences, on random data. Peers read K and V unpaged."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    rel_logits: torch.Tensor | None
    scale: float
    window: int

    @classmethod
    def like(cls, call: dict[str, Any]) -> "Attention":
        inputs, params = call["inputs"], call["params"]
        tokens, heads, head_size = inputs["q"]["shape"]
        batch = len(inputs["cu_seqlens_q"]["values"]) - 1
        if "k" in inputs:
            keys, kv_heads = inputs["k"]["shape"][0] // batch, inputs["k"]["shape"][1]
        else:
            keys, kv_heads = int(inputs["seq_lens_k"]["values"][0]), inputs["k_cache"]["shape"][2]

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(*shape, dtype=DTYPES[inputs["q"]["dtype"]], device="cuda")

        rel_logits = inputs.get("rel_logits")
        return cls(
            q=normal(batch, heads, tokens // batch, head_size),
            k=normal(batch, kv_heads, keys, head_size),
            v=normal(batch, kv_heads, keys, head_size),
            rel_logits=normal(heads, tokens, rel_logits["shape"][2]) if rel_logits else None,
            scale=params["scale"],
            window=params["window_left"] + 1 if params["window_left"] >= 0 else keys,
        )

    def flop(self) -> int:
        batch, heads, queries, head_size = self.q.shape
        keys = self.k.shape[2]
        pairs = sum(min(keys - back, self.window) for back in range(queries))
        return int(4 * batch * heads * head_size * pairs)

    def bytes(self) -> int:
        tensors = [self.q, self.k, self.v, self.rel_logits, self.q]
        return sum(t.numel() * t.element_size() for t in tensors if t is not None)


def cudnn(call: Attention) -> Callable[[], object]:
    # `is_causal` aligns top left, and a decode sees every key anyway.
    causal = call.q.shape[2] > 1

    def run() -> object:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(
                call.q, call.k, call.v, is_causal=causal, scale=call.scale, enable_gqa=True
            )

    return run


def flex(call: Attention) -> Callable[[], object]:
    tokens, window, rel_logits = call.q.shape[2], call.window, call.rel_logits

    def causal(b: Any, h: Any, i: Any, j: Any) -> Any:
        return i >= j

    def windowed(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (i >= j) & (i - j < window)

    def biased(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        assert rel_logits is not None
        extent = rel_logits.shape[2]
        bias = rel_logits[h, i, (i - j).clamp(0, extent - 1)]
        return score + torch.where(i - j < extent, bias, 0)

    visible = windowed if window < tokens else causal
    # Its default tiles do not fit in shared memory at head size 512.
    small_tiles = {"BLOCK_M": 64, "BLOCK_N": 32, "num_stages": 2, "num_warps": 8}
    options = {
        "score_mod": None if rel_logits is None else biased,
        "block_mask": create_block_mask(visible, None, None, tokens, tokens, device="cuda"),
        "kernel_options": small_tiles if call.q.shape[3] > 256 else None,
    }
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(call.q, call.k, call.v, scale=call.scale, enable_gqa=True, **options)


def measure(description: dict[str, Any]) -> dict[str, object]:
    call = Attention.like(description)
    return {
        "peer_ms": median_ms({"cudnn": cudnn, "flex": flex}[description["peer"]](call)),
        "peer_version": f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}",
        "flop": call.flop(),
        "bytes": call.bytes(),
    }


if __name__ == "__main__":
    print(json.dumps([measure(description) for description in json.loads(sys.argv[1])]))
