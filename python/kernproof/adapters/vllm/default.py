"""One of vLLM's kernels for each operation: the CUDA one, where there is also one in Triton."""

from kernproof._registry import keep_only
from kernproof.adapters.vllm import (
    cache,
    experts,
    inkling,
    linear,
    quantize,
    rope,
    rows,
    sparse,
    topk,
    turboquant,
    weights,
)

keep_only(
    cache.merge_in_cuda,
    cache.write_in_cuda,
    experts.align,
    experts.experts_in_triton,
    experts.route,
    inkling.qkvr_prep,
    linear.cutlass,
    quantize.convert_fp8,
    quantize.fp8_in_cuda,
    quantize.nvfp4_emulation,
    rope.rotary_embedding,
    rows.gated_activation,
    rows.rms_norm,
    sparse.encode,
    sparse.expand_pools,
    sparse.gather,
    sparse.to_slots,
    topk.per_row_decode,
    turboquant.decode_attention,
    turboquant.dequantize,
    turboquant.store,
    weights.awq,
    weights.marlin,
)
