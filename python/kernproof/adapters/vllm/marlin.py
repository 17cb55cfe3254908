"""The kernels that multiply FP8 weights, or experts in FP8 or MXFP4, by 16-bit activations."""

from kernproof._registry import keep_only
from kernproof.adapters.vllm import experts, linear

keep_only(linear.marlin, experts.marlin_experts)
