"""Products with 4-bit and 8-bit weights, in Marlin and in Machete, and the reader of AWQ."""

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
from vllm.scalar_type import ScalarType, scalar_types

import kernproof
from kernproof.adapters._gpu import packed, with_bias
from kernproof.adapters._shared import Params, Run, Tensors, exactly, need
from kernproof.adapters.vllm.linear import marlin_locks

WEIGHT_ONLY = {
    "a_format": "float",
    "dtype": ["bf16", "f16"],
    "out_dtype": {"same_as": "dtype"},
    "act_order": False,
    "in_features": {"multiple_of": 128},
}


def integer_type(params: Params, tensors: Tensors) -> ScalarType:
    """Without zero points, the type itself has the usual one."""
    if "w_zero" in tensors:
        return scalar_types.uint4 if params["format"] == "int4" else scalar_types.uint8
    return scalar_types.uint4b8 if params["format"] == "int4" else scalar_types.uint8b128


def by_group(tensors: Tensors) -> torch.Tensor:
    """The scales as [groups, N]."""
    return packed(exactly(tensors["w_scale"], tensors["a"].dtype, "scales").T)


@kernproof.kernel(
    "linear",
    device="cuda",
    supports={
        **WEIGHT_ONLY,
        "format": ["int4", "int8", "mxfp4", "nvfp4"],
        "group_size": [-1, 32, 64, 128],
        "row_globals": False,
        "out_features": {"multiple_of": 64},
    },
)
def marlin(params: Params, tensors: Tensors) -> Run:
    a = packed(tensors["a"])
    if params["format"].endswith("fp4"):
        return marlin_fp4(a, tensors)
    kind, rows, depth = integer_type(params, tensors), len(tensors["w"]), a.shape[1]
    # The bytes of a row are the words of GPTQ, which vLLM repacks when it loads a layer.
    words = packed(packed(tensors["w"]).view(torch.int).T)
    w = ops.gptq_marlin_repack(words, depth, rows, kind.size_bits)
    scales = marlin_utils.marlin_permute_scales(
        by_group(tensors), depth, rows, params["group_size"]
    )
    zeros = words.new_empty(0)
    if "w_zero" in tensors:
        need(params["format"] == "int4", "8-bit weights with zero points")
        unpacked = packed(tensors["w_zero"].T.int())
        zeros = marlin_utils.marlin_zero_points(unpacked, len(unpacked), rows, kind.size_bits)
    bias = marlin_utils.marlin_permute_bias(packed(tensors["bias"])) if "bias" in tensors else None
    arguments = a, w, scales, zeros, marlin_locks(a.device), kind, rows, depth, bias
    return lambda: {"y": marlin_utils.apply_gptq_marlin_linear(*arguments)}


def marlin_fp4(a: torch.Tensor, tensors: Tensors) -> Run:
    need("w_global" in tensors or a.dtype == torch.bfloat16, "MXFP4 beside f16")
    layer = torch.nn.Module()
    names = {"w": "weight", "w_scale": "weight_scale", "w_global": "weight_global_scale"}
    for name, x in tensors.items():
        if name != "a":
            copy = torch.nn.Parameter(packed(x).clone(), requires_grad=False)
            layer.register_parameter(names.get(name, name), copy)
    size = len(tensors["w"]), a.shape[1]
    layer.output_size_per_partition, layer.input_size_per_partition = size
    layer.params_dtype = a.dtype
    marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
    global_scale, bias = (getattr(layer, name, None) for name in ("weight_global_scale", "bias"))
    arguments = (
        a,
        layer.weight,
        layer.weight_scale,
        global_scale,
        marlin_locks(a.device),
        *size,
        bias,
    )
    return lambda: {"y": marlin_utils_fp4.apply_fp4_marlin_linear(*arguments)}


@kernproof.kernel(
    "linear",
    device="cuda",
    supports={
        **WEIGHT_ONLY,
        "format": ["int4", "int8"],
        "group_size": [-1, 64, 128],
        "out_features": {"multiple_of": 128},
    },
)
def machete(params: Params, tensors: Tensors) -> Run:
    need(torch.cuda.get_device_capability()[0] == 9, "it needs compute capability 9")
    a, kind, scales = packed(tensors["a"]), integer_type(params, tensors), by_group(tensors)
    w = ops.machete_prepack_B(packed(tensors["w"]).view(torch.int).T, a.dtype, kind, a.dtype)
    # It adds an offset to each scaled code, in place of a zero point.
    offsets = packed(-scales * tensors["w_zero"].T.to(a.dtype)) if "w_zero" in tensors else None
    options = {
        "b_group_scales": scales,
        "b_group_zeros": offsets,
        "b_group_size": params["group_size"],
    }
    return lambda: with_bias(ops.machete_mm(a, w, kind, **options), tensors)


@kernproof.kernel(
    "weight_dequantize",
    device="cuda",
    supports={
        "packing": "awq",
        "dtype": "f16",
        "out_dtype": "f16",
        "in_features": {"multiple_of": 128},
    },
)
def awq(_: Params, tensors: Tensors) -> Run:
    need(tensors["w_scale"].shape[1] % 64 == 0, "rows that are no multiple of 64")
    arguments = [packed(tensors[name]) for name in ("w", "w_scale", "w_zero")]
    return lambda: {"y": ops.awq_dequantize(*arguments, 0, 0, 0).T}
