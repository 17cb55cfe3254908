// Stores the result of a row-wise kernel: as it is, or as E4M3 codes with their scales.
//
// A block has one token and head, and thread t puts the channels from 8 * t on in each turn.
#pragma once
#include "eights.cuh"
#include "reduce.cuh"

// The values of `Ending::mode`. The host picks the last three only with VECTORS.
constexpr int PLAIN = 0, GROUP_SCALES = 1, GIVEN_SCALE = 2, TOKEN_SCALE = 3;

struct RowWriter {
    const Ending& ending;
    int token, head, width;
    float amax = 0.0f;

    __device__ RowWriter(const Ending& ending, int token, int head, int width)
        : ending(ending), token(token), head(head), width(width) {}

    __device__ void put(int channel, const float (&y)[8]) {
        if (!VECTORS || ending.mode == PLAIN) return store_eight(y, ending.y, token, head, channel, width);
        if (ending.mode == GIVEN_SCALE) return store_codes(channel, y, load(ending.given_scale, 0));
        float largest = 0.0f;
#pragma unroll
        for (int at = 0; at < 8; ++at) largest = fmaxf(largest, fabsf(y[at]));
        if (ending.mode == TOKEN_SCALE) {
            amax = fmaxf(amax, largest);
            return KeptRow(width).put(channel, y);
        }
        // The lanes of a group are all inside the row, or all past its end. A whole warp shuffles much faster.
        const int lanes = 1 << (ending.group_log2 - 3), first_lane = threadIdx.x % 32 & -lanes;
        if (width % 256 == 0) largest = group_max(largest, lanes, ~0u);
        else largest = group_max(largest, lanes, ~0u >> (32 - lanes) << first_lane);
        const float scale = scale_of(largest);
        if (threadIdx.x % 32 == first_lane) {
            *(float*)address(ending.scale, token, (head * width + channel) >> ending.group_log2) = scale;
        }
        store_codes(channel, y, scale);
    }

    // Every thread of the block must call it.
    __device__ void finish() {
        if (VECTORS && ending.mode == GIVEN_SCALE && blockIdx.x == 0 && threadIdx.x == 0) {
            *(float*)ending.scale.data = load(ending.given_scale, 0);
        }
        if (!VECTORS || ending.mode != TOKEN_SCALE) return;
        const float scale = scale_of(block_max(amax));
        if (threadIdx.x == 0) *(float*)address(ending.scale, token) = scale;
        for (int channel = 8 * threadIdx.x; channel < width; channel += 8 * blockDim.x) {
            float y[8];
            KeptRow(width).get(channel, y);
            store_codes(channel, y, scale);
        }
    }

private:
    __device__ static float group_max(float x, int lanes, unsigned members) {
#pragma unroll
        for (int step = 16; step > 0; step /= 2) {
            if (step < lanes) x = fmaxf(x, __shfl_xor_sync(members, x, step));
        }
        return x;
    }

    __device__ float scale_of(float largest) const {
        const float scale = fmaxf(fmaxf(fminf(largest, ending.amax_limit), ending.eps) * (1.0f / 448.0f), ending.min_scale);
        return ending.is_pow2 ? power_of_two_from(scale) : scale;
    }

    __device__ void store_codes(int channel, const float (&y)[8], float scale) const {
        const float inverse = scale == 0.0f ? 0.0f : __fdividef(1.0f, scale);
        const auto pair = [&](int at) { return e4m3_pair(y[at] * inverse, y[at + 1] * inverse); };
        char* codes = address(ending.y, token) + head * width + channel;
        *(uint2*)codes = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
    }
};
