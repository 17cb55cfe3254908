"""The kernel that prepares Q, K, V and the relative logits of an Inkling layer."""

import torch

import kernproof
from kernproof.adapters._gpu import packed
from kernproof.adapters._shared import Params, Run, Tensors

HEAD_SIZE, RANK = 128, 16


@kernproof.kernel(
    "inkling_qkv_prep",
    device="cuda",
    supports={"dtype": ["bf16", "f16"], "head_size": HEAD_SIZE, "rel_rank": RANK},
)
def qkvr_prep(params: Params, tensors: Tensors) -> Run:
    from vllm.models.inkling.nvidia.attention import compute_log_scaling_tau
    from vllm.models.inkling.nvidia.ops.qkvr_prep import fused_qkvr_prep

    tokens, heads, _ = tensors["q"].shape
    device, kv_heads = tensors["q"].device, tensors["k"].shape[1]
    offsets, starts = tensors["cu_seqlens_q"].long(), tensors["start_pos"].long()
    rows = torch.arange(tokens, device=device)
    sequences = torch.repeat_interleave(offsets.diff())
    positions = starts[sequences] + rows - offsets[sequences]
    history, table, history_slots = history_cache(tensors, sequences, positions)
    tau = None
    if floor := params["log_scaling_n_floor"]:
        tau = compute_log_scaling_tau(positions, floor, params["log_scaling_alpha"])
    # K and V go straight into the attention cache, which is one page here.
    k, v = (tensors[x].new_full((1, *tensors[x].shape), torch.nan) for x in "kv")
    weights = "k_conv_weight", "v_conv_weight", "q_norm_weight", "k_norm_weight", "rel_proj"
    arguments = (
        torch.cat([tensors[x].flatten(1) for x in "qkvr"], 1),
        *(packed(tensors[name]) for name in weights),
        *(params["eps"], heads, kv_heads, HEAD_SIZE, RANK),
        *(history, k, v, positions, table, sequences.int(), history_slots),
        *(offsets[sequences].int(), rows),
    )
    layout = {"off_k": 0, "off_v": HEAD_SIZE, "conv_block_size": history.shape[2]}

    def run() -> Tensors:
        q, rel_logits = fused_qkvr_prep(*arguments, **layout, log_scaling=tau)
        return {"q": q.view(tokens, heads, -1), "k": k[0], "v": v[0], "rel_logits": rel_logits}

    return run


def history_cache(
    tensors: Tensors, sequences: torch.Tensor, positions: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The paged cache of raw K and V that the convolution reads, its table, and the new slots."""
    starts = tensors["start_pos"].long()
    states = [tensors[f"{x}_conv_state"].unflatten(2, (-1, HEAD_SIZE)) for x in "kv"]
    state = torch.cat(states, 3)
    batch, depth, heads, channels = state.shape
    # A page is so long that a sequence's state and new tokens lie in two pages.
    page_size = 1 << (depth + len(positions)).bit_length()
    columns = torch.arange(int(positions.max()) // page_size + 2, device=state.device)
    every = torch.arange(batch, device=state.device)[:, None]
    table = 2 * every + columns % 2
    cache = state.new_full((2 * batch, heads, page_size, channels), torch.nan)
    earlier = starts[:, None] - depth + torch.arange(depth, device=state.device)
    cache[2 * every + earlier // page_size % 2, :, earlier % page_size] = state
    slots = table[sequences, positions // page_size] * page_size + positions % page_size
    return cache, table.int(), slots
