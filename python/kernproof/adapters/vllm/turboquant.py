"""The Triton kernels of the TurboQuant cache."""

import functools
import math
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.quantization.turboquant.centroids import get_centroids
from vllm.model_executor.layers.quantization.turboquant.config import TurboQuantConfig
from vllm.triton_utils import triton
from vllm.v1.attention.ops import triton_turboquant_decode as decoding
from vllm.v1.attention.ops.triton_turboquant_store import triton_turboquant_store

import kernproof
from kernproof.adapters._gpu import ints, need_e4m3, packed
from kernproof.adapters._shared import E4M3, Params, Run, Tensors


class Codec(NamedTuple):
    config: Any
    centroids: torch.Tensor
    rotation: torch.Tensor

    def sizes(self) -> dict[str, Any]:
        """The arguments that the store and the attention share."""
        return {
            "mse_bits": self.config.key_mse_bits,
            "key_packed_size": self.config.key_packed_size,
            "value_quant_bits": self.config.effective_value_quant_bits,
            "key_fp8": self.config.key_fp8,
        }

    def pages(self, cache: torch.Tensor, page_size: int, heads: int) -> torch.Tensor:
        shape = page_size, heads, self.config.slot_size_aligned
        return cache[:, : math.prod(shape)].unflatten(1, shape)


@functools.cache
def load_codec(preset: str, head_size: int, device: torch.device) -> Codec:
    config = TurboQuantConfig.from_cache_dtype(preset, head_size)
    hadamard = torch.ones(1, 1)
    while len(hadamard) < head_size:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    centroids = get_centroids(head_size, config.centroid_bits).float()
    return Codec(config, centroids.to(device), (hadamard / math.sqrt(head_size)).to(device))


def codec_of(params: Params, head_size: int, device: torch.device) -> Codec:
    codec = load_codec(params["preset"], head_size, device)
    if codec.config.key_fp8 and params["key_fp8_format"] == "e4m3":
        need_e4m3(E4M3)
    # vLLM picks the flavour of FP8 by the GPU's age, and keeps it here. The case picks it instead.
    decoding._FP8_E4B15[device.index or 0] = int(params["key_fp8_format"] == "e4b15")
    return codec


@kernproof.kernel("turboquant_encode", device="cuda")
def store(params: Params, tensors: Tensors) -> Run:
    key, value = packed(tensors["key"]), packed(tensors["value"])
    tokens, heads, head_size = key.shape
    codec = codec_of(params, head_size, key.device)
    if "cache" in tensors:
        cache = codec.pages(tensors["cache"], params["block_size"], heads)
        slots = packed(tensors["slot_mapping"])
    else:
        cache = key.new_zeros(tokens, 1, heads, codec.config.slot_size_aligned, dtype=torch.uint8)
        slots = torch.arange(tokens, device=key.device)
    midpoints = (codec.centroids[1:] + codec.centroids[:-1]) / 2

    def run() -> Tensors:
        triton_turboquant_store(
            key, value, cache, slots, codec.rotation, midpoints, **codec.sizes()
        )
        return {} if "cache" in tensors else {"slots": cache[:, 0]}

    return run


@kernproof.kernel("turboquant_decode", device="cuda")
def dequantize(params: Params, tensors: Tensors) -> Run:
    """vLLM launches this kernel inside its back end, when a prefill continues a cached prefix."""
    cache, head_size = tensors["slots"][:, None], params["head_size"]
    tokens, _, heads, _ = cache.shape
    codec = codec_of(params, head_size, cache.device)
    config, value_bits = codec.config, codec.config.effective_value_quant_bits
    table = torch.arange(tokens, dtype=torch.int, device=cache.device)[None]
    key, value = cache.new_empty(2, 1, heads, tokens, head_size, dtype=torch.half)
    strides = *key.stride()[:3], *value.stride()[:3], *cache.stride()[:3], table.stride(0)

    def run() -> Tensors:
        decoding._tq_full_dequant_kv[tokens, heads](
            *(cache, table, codec.centroids, key, value, *strides),
            HEAD_DIM=head_size,
            BLOCK_SIZE=1,
            NUM_KV_HEADS=heads,
            MSE_BYTES=triton.cdiv(head_size * config.key_mse_bits, 8),
            KPS=config.key_packed_size,
            VQB=value_bits,
            VAL_DATA_BYTES=triton.cdiv(head_size * value_bits, 8),
            MSE_BITS=config.key_mse_bits,
            KEY_FP8=int(config.key_fp8),
            BLOCK_D=triton.next_power_of_2(head_size),
            NORM_CORRECTION=int(config.norm_correction),
            FP8_E4B15=int(params["key_fp8_format"] == "e4b15"),
            num_warps=4,
        )
        unrotated = key if config.key_fp8 else key @ codec.rotation.half()
        return {"key": unrotated[0].transpose(0, 1), "value": value[0].transpose(0, 1)}

    return run


@kernproof.kernel("turboquant_attention", device="cuda")
def decode_attention(params: Params, tensors: Tensors) -> Run:
    query = tensors["query"]
    codec = codec_of(params, query.shape[2], query.device)
    cache = codec.pages(tensors["cache"], params["block_size"], params["num_kv_heads"])
    table, lengths = ints(tensors["block_table"]), ints(tensors["seq_lens"])
    lse = torch.empty(query.shape[:2], device=query.device)

    def run() -> Tensors:
        output = decoding.triton_turboquant_decode_attention(
            *(query, cache, table, lengths, codec.rotation, codec.centroids, params["scale"]),
            **codec.sizes(),
            norm_correction=codec.config.norm_correction,
            PiT=codec.rotation,
            lse_buf=lse,
        )
        return {"output": output, "lse": lse}

    return run
