// Two 4-bit weights at a time, in 16-bit arithmetic. It rounds them as the f32 of `formatted_gemm.cu` does.
#pragma once

constexpr unsigned BOTH = 0x00010001;
constexpr unsigned ONES = (IS_BF16 ? 0x3F80 : 0x3C00) * BOTH, NEGATIVE_ZEROS = 0x8000 * BOTH;
// The least power of two whose last bit counts 1. A code in its low bits needs no conversion.
constexpr unsigned INTEGER_BASES = (IS_BF16 ? 0x4300 : 0x6400) * BOTH;

__device__ inline unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
    unsigned result;
#if IS_BF16
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
#else
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
#endif
    return result;
}

// The INT4 codes in the low four bits of each half, less their zero point.
__device__ inline unsigned centred_pair(unsigned codes, unsigned zero) {
    unsigned raised;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(raised) : "r"(codes), "n"(15 * BOTH), "n"(INTEGER_BASES));
    return fma_pairs(raised, ONES, zero * BOTH | INTEGER_BASES | NEGATIVE_ZEROS);
}
