"""Products with block-FP8 weights: CUTLASS, Marlin and Triton."""

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils import fp8_utils, marlin_utils_fp8

import kernproof
from kernproof.adapters._gpu import by_columns, need_e4m3, packed, padded, with_bias
from kernproof.adapters._shared import E4M3, TYPES, Params, Run, Tensors, need

BLOCK = 128


def has_one_scale_a_row(params: Params, tensors: Tensors) -> bool:
    return bool(params["block_shape"][1] >= tensors["w"].shape[1])


@kernproof.kernel(
    "fp8_block_gemm",
    device="cuda",
    supports={"mode": "w8a8", "out_dtype": ["bf16", "f16"]},
    # With one scale for each row, it does not promote its sums.
    precision=lambda params, tensors: {"fast_accumulation": has_one_scale_a_row(params, tensors)},
)
def cutlass(params: Params, tensors: Tensors) -> Run:
    need_e4m3(E4M3)
    rows, columns = len(tensors["a"]), len(tensors["w"])
    # With other sizes, vLLM would take a Triton kernel.
    a = padded(padded(tensors["a"], 1, BLOCK), 0, 4)
    w = padded(padded(tensors["w"], 1, BLOCK), 0, 16)
    a_scale, w_scale = by_columns(tensors["a_scale"]), packed(tensors["w_scale"])
    if has_one_scale_a_row(params, tensors):
        by_row = w_scale.repeat_interleave(params["block_shape"][0], 0)[:columns]
        a_scale, w_scale = packed(a_scale), padded(by_row, 0, 16)
    else:
        need(params["block_shape"] == [BLOCK, BLOCK], "blocks other than 128 x 128, or whole rows")
        need(torch.cuda.get_device_capability()[0] >= 9, "its blocks need compute capability 9")

    def run() -> Tensors:
        y = ops.cutlass_scaled_mm(a, w.T, a_scale, w_scale.T, TYPES[params["out_dtype"]])
        return with_bias(y[:rows, :columns], tensors)

    return run


@kernproof.kernel(
    "fp8_block_gemm", device="cuda", supports={"mode": "w8a16", "out_dtype": ["bf16", "f16"]}
)
def marlin(params: Params, tensors: Tensors) -> Run:
    need(params["block_shape"][1] == BLOCK, "scales for groups of other than 128 columns")
    a, w = padded(tensors["a"], 1, BLOCK), padded(tensors["w"], 1, BLOCK)
    # vLLM repacks the weights when it loads a layer, and does so in place.
    layer = torch.nn.Module()
    loaded = {"weight": w, "weight_scale_inv": tensors["w_scale"], "bias": tensors.get("bias")}
    for name, x in loaded.items():
        copy = None if x is None else torch.nn.Parameter(packed(x).clone(), requires_grad=False)
        layer.register_parameter(name, copy)
    layer.orig_dtype, layer.weight_block_size = a.dtype, params["block_shape"]
    layer.output_size_per_partition, layer.input_size_per_partition = w.shape
    marlin_utils_fp8.prepare_fp8_layer_for_marlin(layer, size_k_first=False)
    arguments = a, layer.weight, layer.weight_scale_inv, marlin_locks(a.device), *w.shape
    return lambda: {"y": marlin_utils_fp8.apply_fp8_marlin_linear(*arguments, layer.bias)}


def marlin_locks(device: torch.device) -> torch.Tensor:
    """Four for each multiprocessor, which is what the experts' kernel needs."""
    count = 4 * torch.cuda.get_device_properties(device).multi_processor_count
    return torch.zeros(count, dtype=torch.int, device=device)


@kernproof.kernel("fp8_block_gemm", device="cuda", supports={"mode": "w8a8"})
def gemm_in_triton(params: Params, tensors: Tensors) -> Run:
    need_e4m3(E4M3)
    block = params["block_shape"]
    need(all(size in (32, 64, 128, 256) for size in block), "blocks that cannot be its tiles")
    operands = packed(tensors["a"]), tensors["w"], tensors["a_scale"], tensors["w_scale"]

    def run() -> Tensors:
        y = fp8_utils.w8a8_triton_block_scaled_mm(*operands, block, TYPES[params["out_dtype"]])
        return with_bias(y, tensors)

    return run
