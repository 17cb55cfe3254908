"""An encoder of FP8 rows that passes, in plain PyTorch. Put your kernel in its place."""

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


@kernproof.kernel("mla_cache_encode", supports={"format": list(FORMATS)})
def encode(params: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    _, coded, group, planar = FORMATS[params["format"]]
    rows, size, rule = tensors["rows"].float(), params["page_size"], params["scale_rule"]
    groups = rows[:, :coded].unflatten(1, (-1, group))
    largest = groups.abs().amax(2)
    # Dividing by a Python number would multiply by its reciprocal on a GPU.
    scales = largest.clamp(min=1e-4 if rule == "pow2_min_amax" else 0) / rows.new_full([1], 448)
    if rule != "amax":
        scales = scales.clamp(min=1e-4 if rule == "pow2_min_scale" else 2.0**-127)
        raised = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scales = torch.where(scales > 2.0**-127, raised, scales)
    if rule in ("amax", "pow2"):
        scales = scales.masked_fill(largest == 0, 1)
    codes = (groups / scales[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(1)
    if group < 128:
        scales = torch.nn.functional.pad(
            (scales.view(torch.int32) >> 23).byte(), (0, -(coded // group) % 4)
        )

    def pages(*parts: torch.Tensor) -> torch.Tensor:
        joined = torch.cat(
            [part.contiguous().view(torch.uint8) for part in parts if part.numel()], 1
        )
        return torch.nn.functional.pad(joined, (0, 0, 0, -len(rows) % size)).view(
            -1, size * joined.shape[1]
        )

    rest = rows[:, coded:].bfloat16()
    cache = (
        torch.cat([pages(codes, rest), pages(scales)], 1) if planar else pages(codes, scales, rest)
    )
    padding = -cache.shape[1] % 576 if params["format"] == "v4_fp8" and params["pad_page"] else 0
    return {"cache": torch.nn.functional.pad(cache, (0, padding))}
