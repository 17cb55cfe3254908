// NVFP4 by the `modelopt` recipe. Each product and quotient is one IEEE operation.
#pragma once
#include "codec.cuh"

constexpr int NVFP4_BLOCK = 16;
constexpr float UNIT_AMAX = 6.0f * 448.0f;

// Saturating.
__device__ inline float round_e4m3(float x) { return decode(encode(fminf(x, 448.0f), E4M3_FORMAT), E4M3_FORMAT); }

// The steps are 0.5 below 2, 1 below 4, and 2 above; `rintf` sends ties to the even code.
__device__ inline float round_e2m1(float x) {
    const float size = fminf(fabsf(x), 6.0f), step = size < 2.0f ? 0.5f : size < 4.0f ? 1.0f : 2.0f;
    return copysignf(rintf(size * (size < 2.0f ? 2.0f : size < 4.0f ? 1.0f : 0.5f)) * step, x);
}

struct Nvfp4Block {
    float scale;  // an E4M3 value
    float step;   // times the global scale

    __device__ Nvfp4Block(float largest, float global)
        : scale(global > 0.0f ? round_e4m3(largest / (6.0f * global)) : 0.0f), step(scale * global) {}

    __device__ float code(float x) const { return step == 0.0f ? 0.0f : round_e2m1(x / step); }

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
