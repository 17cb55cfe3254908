"""vLLM's own kernels, in CUDA and in Triton.

A module that belongs to one model takes seconds to import, so its kernel imports it when called.
"""

import os

from kernproof.adapters._gpu import require_gpu
from kernproof.adapters._libraries import require

require("vllm")
require_gpu()

# Where DeepGEMM is usable, vLLM rounds the scales of activations up to powers of two, also for its
# Triton experts. That is another quantization than the one which `fused_moe` defines.
os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"
