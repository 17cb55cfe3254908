"""SGLang's own kernels: in Triton, and in CUDA that it compiles with nvcc on first use."""

from kernproof.adapters._gpu import require_gpu
from kernproof.adapters._libraries import require

require("sglang")
require_gpu()
