"""PyTorch's flex attention, compiled. Each new geometry costs a few seconds of compiling."""

from typing import Any

import torch
import torch.fx.experimental._config
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.functional import pad

import kernproof

Tensors = dict[str, torch.Tensor]
# Its default tiles do not fit in shared memory above head size 256, or with a bias at most sizes.
SMALL_TILES = {"BLOCK_M": 32, "BLOCK_N": 32, "num_stages": 1, "num_warps": 4}
# Shorter sequences are padded. Each would need a compilation of its own, and PyTorch 2.11 fails to
# compile a few queries with grouped heads.
LEAST_LENGTH = 129

torch.fx.experimental._config.use_duck_shape = False
# Past these limits PyTorch would run its unfused fallback in place of the kernel.
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1 << 20
compiled = torch.compile(flex_attention, dynamic=True, fullgraph=True)


def attend(seq: kernproof.Sequence, params: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    queries, keys = seq.visible.shape
    rows, columns = 1 if queries == 1 else max(queries, LEAST_LENGTH), max(keys, LEAST_LENGTH)
    bias = None if seq.bias is None else pad(seq.bias, (0, columns - keys, 0, rows - queries))
    # As tensors, these values do not cause a new compilation when they change.
    ahead = 0 if params["causal"] else params["window_right"]
    reaches = [reach if reach >= 0 else 1 << 30 for reach in (params["window_left"], ahead)]
    limits = [int(seq.distance[0, 0]), keys, *reaches]
    prefix, length, left, right = (seq.distance.new_tensor(x) for x in limits)
    cap = torch.tensor(params["softcap"], device=seq.q.device) if params["softcap"] else None

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (i + prefix - j <= left) & (j - i - prefix <= right) & (j < length)

    def score(x: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        x = x if cap is None else cap * torch.tanh(x / cap)
        return x if bias is None else x + bias[h, i, j]

    lengths = [(seq.q, rows), (seq.k, columns), (seq.v, columns)]
    q, k, v = (pad(x, (0, 0, 0, n - x.shape[1])).contiguous()[None] for x, n in lengths)
    for tensor in q, k, v:
        torch._dynamo.mark_static(tensor, [0, 1, 3])
    fits = q.shape[3] <= 256 if bias is None else q.shape[3] == 128
    if not fits and rows == 1 and len(seq.q) > SMALL_TILES["BLOCK_M"] * len(seq.k):
        raise kernproof.Unsupported("decode with more heads in a group than a small tile has rows")
    out, aux = compiled(
        q,
        k,
        v,
        score_mod=score,
        block_mask=create_block_mask(visible, None, None, rows, columns, device=q.device),
        scale=params["scale"],
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
        kernel_options=None if fits else SMALL_TILES,
    )
    return out[0, :, :queries].transpose(0, 1), aux.lse[0, :, :queries].T


@kernproof.kernel(
    "attention",
    device="cuda",
    fixed={"lse_base": "e"},
    supports={
        "kv_dtype": ["bf16", "f16"],
        "sinks": "none",
        "lossy": False,
        "head_size": {"at_least": 16},
    },
)
def flex(params: dict[str, Any], tensors: Tensors, outputs: Tensors) -> None:
    if (params["q_scale"], params["k_scale"], params["v_scale"]) != (1, 1, 1):
        raise kernproof.Unsupported("scales of Q, K and V")
    for seq in kernproof.sequences(params, tensors):
        result = attend(seq, params) if seq.k.shape[1] else (0, -torch.inf)
        outputs["out"][seq.rows], outputs["lse"][seq.rows] = result
