// NVFP4 by the `modelopt` recipe. Each product and quotient is one IEEE operation.
#pragma once
#include "codec.cuh"

constexpr int NVFP4_BLOCK = 16;
constexpr float UNIT_AMAX = 6.0f * 448.0f;

// Rounds a size that is not negative to FRACTION_BITS, ties to even, by adding a large power of two.
template <int FRACTION_BITS>
__device__ inline float round_size(float size, float least_normal, float largest) {
    constexpr float SHIFT = 1 << (23 - FRACTION_BITS);
    size = fminf(size, largest);
    const float binade = __uint_as_float(__float_as_uint(fmaxf(size, least_normal)) & 0x7F800000);
    return fmaf(binade, -SHIFT, fmaf(binade, SHIFT, size));
}

__device__ inline float round_e4m3(float size) { return round_size<3>(size, 0x1p-6f, 448.0f); }
__device__ inline float round_e2m1_size(float size) { return round_size<1>(size, 1.0f, 6.0f); }
__device__ inline float round_e2m1(float x) { return copysignf(round_e2m1_size(fabsf(x)), x); }

// IEEE division without its slow path, which every zero would take. The divisor is within 2^10 of
// `global`, and is scaled so that no step underflows for a quotient that matters. An overflow may give
// NaN, which `round_size` saturates like infinity. Dividing by 0 gives 0.
struct Divisor {
    float lift, lifted, inverse;

    __device__ Divisor(float divisor, float global)
        : lift(__uint_as_float(0x7F000000 - (__float_as_uint(global) & 0x7F800000))), lifted(divisor * lift) {
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(lifted));
        inverse = divisor > 0.0f ? fmaf(fmaf(-lifted, inverse, 1.0f), inverse, inverse) : 0.0f;
    }

    __device__ float divide(float x) const {
        const float top = __fmul_rn(x, lift), guess = __fmul_rn(top, inverse);
        return fmaf(fmaf(-guess, lifted, top), inverse, guess);
    }
};

struct Nvfp4Block {
    float scale;  // an E4M3 value
    float step;   // times the global scale
    Divisor by_step;

    __device__ Nvfp4Block(float largest, float global)
        : scale(round_e4m3(Divisor(6.0f * global, global).divide(largest))), step(scale * global),
          by_step(step, global) {}

    __device__ float code_of_size(float size) const { return round_e2m1_size(by_step.divide(size)); }

    __device__ float code(float x) const { return copysignf(code_of_size(fabsf(x)), x); }

    __device__ float dequantized(float x) const { return code(x) * step; }

    // Without the global scale, the value has six bits, and both 16-bit types hold it exactly.
    __device__ float unscaled(float x) const { return code(x) * scale; }
};

// Quantizes `count` values in place. `get(i)` reads one, and `set(i, block, x)` replaces it.
template <typename Get, typename Set>
__device__ inline void quantize_block(int count, float global, Get get, Set set) {
    float largest = 0.0f;
    for (int i = 0; i < count; ++i) largest = fmaxf(largest, fabsf(get(i)));
    const Nvfp4Block block(largest, global);
    for (int i = 0; i < count; ++i) set(i, block, get(i));
}
