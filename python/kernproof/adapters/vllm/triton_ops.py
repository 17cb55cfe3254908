"""The Triton kernels that vLLM takes where its CUDA ones do not serve."""

from kernproof._registry import keep_only
from kernproof.adapters.vllm import cache, linear, quantize

keep_only(
    cache.merge_in_triton, cache.write_in_triton, linear.gemm_in_triton, quantize.fp8_in_triton
)
