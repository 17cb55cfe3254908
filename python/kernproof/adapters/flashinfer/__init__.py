"""FlashInfer's kernels. It compiles a module with nvcc for each new type, head size and mask."""

from kernproof.adapters._gpu import require_gpu
from kernproof.adapters._libraries import require

require("flashinfer")
require_gpu()
