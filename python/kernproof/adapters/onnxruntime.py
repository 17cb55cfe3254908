"""ONNX Runtime's CPU kernels for standard operators. Each call builds a model of one node."""

from collections.abc import Sequence
from typing import Any

import torch

import kernproof
from kernproof.adapters._libraries import require
from kernproof.adapters._shared import (
    UNSCALED,
    Params,
    Tensors,
    additive_mask,
    each_sequence,
    is_plainly_causal,
    masked_topk,
)

require("onnxruntime", "onnx")

import onnxruntime
from onnx import TensorProto, helper

CONTRIB = "com.microsoft"
OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid(CONTRIB, 1)]
IR_VERSION = 10
ATTENTION = {"kv_dtype": ["f16", "f32"], "alibi": False, "lossy": False, **UNSCALED}
FP8_TYPES = {
    "e4m3fn": TensorProto.FLOAT8E4M3FN,
    "e4m3fnuz": TensorProto.FLOAT8E4M3FNUZ,
    "e5m2": TensorProto.FLOAT8E5M2,
    "e5m2fnuz": TensorProto.FLOAT8E5M2FNUZ,
}


def open_session(nodes: list[Any], inputs: list[Any], outputs: list[str]) -> Any:
    untyped = [helper.make_empty_tensor_value_info(name) for name in outputs]
    model = helper.make_model(
        helper.make_graph(nodes, "kernel", inputs, untyped),
        ir_version=IR_VERSION,
        opset_imports=OPSETS,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)


def run_node(
    op: str, inputs: Sequence[torch.Tensor | None], outputs: int = 1, **attributes: Any
) -> list[torch.Tensor]:
    """An input of None is an optional one that is left out."""
    feeds = {f"in{at}": x.contiguous().numpy() for at, x in enumerate(inputs) if x is not None}
    names = [f"in{at}" if x is not None else "" for at, x in enumerate(inputs)]
    while not names[-1]:
        names.pop()
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    results = [f"out{at}" for at in range(outputs)]
    session = open_session([helper.make_node(op, names, results, **attributes)], declared, results)
    return [torch.from_numpy(result) for result in session.run(results, feeds)]


def past_and_new(x: torch.Tensor, past: int) -> tuple[torch.Tensor | None, torch.Tensor]:
    """These kernels align a causal mask by the length of the past."""
    return x[None, :, :past] if past else None, x[:, past:]


def causal_past(seq: kernproof.Sequence) -> int | None:
    """The length of the past, if the kernel's own causal mask serves."""
    queries, keys = seq.visible.shape
    return keys - queries if keys >= queries and is_plainly_causal(seq) else None


@kernproof.kernel("attention", device="cpu", supports={**ATTENTION, "sinks": "none"})
def standard_attention(params: Params, tensors: Tensors) -> Tensors:
    """`Attention`, of opset 23."""

    def attend(seq: kernproof.Sequence) -> torch.Tensor:
        past = causal_past(seq)
        mask = None if past is not None or seq.visible.all() else seq.visible
        if seq.bias is not None:
            mask = additive_mask(seq, seq.q.dtype)[None]
        past_k, k = past_and_new(seq.k, past or 0)
        past_v, v = past_and_new(seq.v, past or 0)
        out, *_ = run_node(
            "Attention",
            [seq.q[None], k[None], v[None], mask, past_k, past_v],
            outputs=3 if past else 1,
            scale=float(params["scale"]),
            softcap=float(params["softcap"]),
            is_causal=int(past is not None),
        )
        return out[0].transpose(0, 1)

    return each_sequence(params, tensors, attend)


@kernproof.kernel("cast", device="cpu", supports={"format": list(FP8_TYPES)})
def cast(params: Params, tensors: Tensors) -> Tensors:
    """NumPy has no FP8, so the codes go in and out through the memory of a tensor."""
    narrow, is_decoding = FP8_TYPES[params["format"]], params["direction"] == "decode"
    given = tensors["codes" if is_decoding else "x"].contiguous()
    result = torch.empty(given.shape, dtype=torch.float if is_decoding else torch.uint8)
    source, target = (narrow, TensorProto.FLOAT) if is_decoding else (TensorProto.FLOAT, narrow)
    options = {} if is_decoding else {"saturate": int(params["saturate"])}
    node = helper.make_node("Cast", ["in"], ["out"], to=target, **options)
    session = open_session([node], [helper.make_tensor_value_info("in", source, None)], ["out"])
    binding = session.io_binding()
    binding.bind_input("in", "cpu", 0, source, list(given.shape), given.data_ptr())
    binding.bind_output("out", "cpu", 0, target, list(result.shape), result.data_ptr())
    session.run_with_iobinding(binding)
    return {"y" if is_decoding else "codes": result}


@kernproof.kernel("topk", device="cpu")
def top_k(params: Params, tensors: Tensors) -> Tensors:
    def select(logits: torch.Tensor, k: int) -> torch.Tensor:
        return run_node("TopK", [logits.float(), torch.tensor([k])], outputs=2, sorted=0)[1]

    return masked_topk(params, tensors, select)
