"""A k8v4 decode attention that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof


def unpack(slots: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    key, codes, halves = slots[..., : width * 3 // 2 + 4].split([width, width // 2, 4], -1)
    step, least = halves.contiguous().view(torch.float16).float().split(1, -1)
    value = torch.stack([codes & 15, codes >> 4], -1).flatten(-2) * step + least
    return key.view(torch.float8_e4m3fn).float(), value


@kernproof.kernel(
    "turboquant_attention", supports={"preset": "turboquant_k8v4", "key_fp8_format": "e4m3"}
)
def attention(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    query, size, heads = tensors["query"].float(), params["block_size"], params["num_kv_heads"]
    width = query.shape[2]
    slot_bytes = (width * 3 // 2 + 5) // 2 * 2
    # A page may be longer than its slots.
    pages = tensors["cache"][:, : size * heads * slot_bytes].unflatten(1, (size, heads, slot_bytes))
    outs, lses = [], []
    for q, blocks, length in zip(
        query, tensors["block_table"], tensors["seq_lens"].tolist(), strict=True
    ):
        key, value = unpack(pages[blocks[: -(-length // size)]].flatten(0, 1)[:length], width)
        scores = torch.einsum("hgd,nhd->hgn", q.unflatten(0, (heads, -1)), key) * params["scale"]
        outs.append(torch.einsum("hgn,nhd->hgd", scores.softmax(2), value).flatten(0, 1))
        lses.append(scores.logsumexp(2).flatten())
    return {"output": torch.stack(outs), "lse": torch.stack(lses)}
