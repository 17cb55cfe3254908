"""What this GPU can do at best, as measured with cuBLAS and a copy."""

from dataclasses import dataclass
from functools import cache, partial

import torch

from .contest import Contenders, fastest, normal

# M, N and K, each with as many terms.
SHAPES = [(8192, 8192, 8192), (4096, 8192, 16384), (16384, 8192, 4096)]
FLOP = 2 * 8192**3
COPIED_BYTES = 2 << 30


@dataclass
class Limits:
    """Per second. A copy's bytes count as read and as written."""

    bf16_flop: float
    fp8_flop: float | None
    bytes: float


def bf16_products() -> Contenders:
    for m, n, k in SHAPES:
        yield f"{m} x {n} x {k}", partial(torch.mm, normal("bf16", m, k), normal("bf16", n, k).T)


def fp8_products() -> Contenders:
    scale = torch.full((), 0.01, device="cuda")
    for m, n, k in SHAPES:
        operands = normal("e4m3", m, k), normal("e4m3", n, k).T, scale, scale
        for fast in True, False:
            run = partial(
                torch._scaled_mm, *operands, out_dtype=torch.bfloat16, use_fast_accum=fast
            )
            yield f"{m} x {n} x {k}, use_fast_accum={fast}", run


def copies() -> Contenders:
    source = normal("f32", COPIED_BYTES // 4)
    target = torch.empty_like(source)
    yield "copy_", partial(target.copy_, source)
    yield "an elementwise kernel", partial(torch.neg, source, out=target)


@cache
def limits() -> Limits:
    def rate(name: str, amount: int, contenders: Contenders) -> float:
        return 1e3 * amount / fastest(name, contenders)[0]

    has_fp8 = torch.cuda.get_device_capability() >= (8, 9)
    return Limits(
        bf16_flop=rate("cuBLAS in bf16", FLOP, bf16_products()),
        fp8_flop=rate("cuBLAS in FP8", FLOP, fp8_products()) if has_fp8 else None,
        bytes=rate("2 GiB", 2 * COPIED_BYTES, copies()),
    )
