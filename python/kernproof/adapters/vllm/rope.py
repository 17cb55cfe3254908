"""The rotary embedding: in CUDA, and in Triton for M-RoPE."""

import torch
from vllm import _custom_ops as ops

import kernproof
from kernproof.adapters._gpu import packed, rope_table
from kernproof.adapters._shared import Params, Run, Tensors, exactly, need


@kernproof.kernel("rope", device="cuda", supports={"frequencies": False})
def rotary_embedding(params: Params, tensors: Tensors) -> Run:
    table, positions = rope_table(params, tensors), packed(tensors["positions"].long())
    # The kernels work in place, and a case's inputs must stay as they are.
    copies = {name: packed(tensors[name]).clone() for name in "qk" if name in tensors}
    if params["mrope_section"]:
        return plan_sections(params, copies, table[positions])
    q, k = (copies[name].flatten(1) if name in copies else None for name in "qk")
    arguments = positions, q, k, tensors["q"].shape[2], table, params["style"] == "neox"

    def run() -> Tensors:
        ops.rotary_embedding(*arguments, params["rotary_offset"], params["inverse"])
        return copies

    return run


def plan_sections(params: Params, copies: Tensors, cos_sin: torch.Tensor) -> Run:
    from vllm.model_executor.layers.rotary_embedding.mrope import triton_mrope

    need("k" in copies, "M-RoPE without K")
    need(not params["rotary_offset"] and not params["inverse"], "M-RoPE with an offset, or back")
    # The kernel computes in the table's type, so the engine gives it a table in that of Q.
    if torch.finfo(cos_sin.dtype).eps > torch.finfo(copies["q"].dtype).eps:
        cos_sin = exactly(cos_sin, copies["q"].dtype, "cosines and sines")
    operands = copies["q"].flatten(1), copies["k"].flatten(1), *map(packed, cos_sin.chunk(2, 2))
    sizes = params["mrope_section"], copies["q"].shape[2], cos_sin.shape[2]

    def run() -> Tensors:
        triton_mrope(*operands, *sizes, params["mrope_interleaved"], params["style"] == "neox")
        return copies

    return run
