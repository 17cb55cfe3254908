"""vLLM's NVFP4 emulation settles ties otherwise on a GPU than its PyTorch reference does."""

import torch
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as nvfp4

BLOCK = 16

torch.manual_seed(0)
x = torch.randn(4096, 256).bfloat16()
for amax in float(x.abs().max()), 6.0, 7.0:
    global_scale = torch.tensor(448.0 * 6.0) / amax
    codes, scales = nvfp4.ref_nvfp4_quant(x, global_scale, BLOCK)
    reference = codes.view(len(x), -1, BLOCK) * (scales / global_scale)[..., None]
    kernel = nvfp4.ref_nvfp4_quant_dequant(x.cuda(), global_scale.cuda(), BLOCK).cpu()
    # The kernel's own formula, with IEEE division, tells its order of operations from its division.
    scaled = x.float().view(len(x), -1, BLOCK) * (global_scale / scales)[..., None]
    own = nvfp4.cast_to_fp4(scaled.clamp(-6, 6)) * (scales / global_scale)[..., None]
    counts = [int((y.flatten(1).bfloat16() != kernel).sum()) for y in (reference, own)]
    print(
        f"amax {amax:.3f}: of {x.numel()} values, {counts[0]} differ from the reference,",
        f"and {counts[1]} from the kernel's formula with IEEE division",
    )
