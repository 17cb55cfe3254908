"""A decoder of FP8 rows that passes, in plain PyTorch. Put your kernel in its place."""

from typing import Any

import torch

import kernproof

# Channels, those that are codes, how many share a scale, and whether the scales follow all rows.
FORMATS = {
    "v32_fp8": (576, 512, 128, False),
    "glm_fp8": (512, 512, 128, False),
    "v4_fp8": (512, 448, 64, True),
    "v41_fp8": (512, 512, 32, False),
    "index_fp8": (128, 128, 128, True),
}


@kernproof.kernel("mla_cache_decode", supports={"format": list(FORMATS)})
def decode(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    width, coded, group, planar = FORMATS[params["format"]]
    cache, size, count = tensors["cache"], params["page_size"], coded // group
    scale_bytes, rest_bytes = 4 * count if group == 128 else count + -count % 4, 2 * (width - coded)

    def plane(start: int, *parts: int) -> Any:
        return (
            cache[:, size * start :][:, : size * sum(parts)].reshape(-1, sum(parts)).split(parts, 1)
        )

    if planar:
        (codes, rest), (scales,) = (
            plane(0, coded, rest_bytes),
            plane(coded + rest_bytes, scale_bytes),
        )
    else:
        codes, scales, rest = plane(0, coded, scale_bytes, rest_bytes)
    if group == 128:
        scales = scales.contiguous().view(torch.float32)
    else:
        # E8M0 is an exponent alone, and its last code is NaN.
        scales = (scales.double() - 127).exp2().float().masked_fill(scales == 255, torch.nan)
    rows = codes.view(torch.float8_e4m3fn).float() * scales[:, :count].repeat_interleave(group, 1)
    return {
        "rows": torch.cat([rows, rest.contiguous().view(torch.bfloat16)], 1) if rest_bytes else rows
    }
