// A block takes one token.
#include "row_writer.cuh"
#include "sigmoid.cuh"

// The values of `Args::activation`.
constexpr int SILU = 0, GELU = 1;
// Each output takes two loads.
constexpr int PAIRS = (BATCH + 1) / 2;

__device__ void activate(const Args& args, float (&g)[8]) {
    if (args.activation == SILU) {
#pragma unroll
        for (int at = 0; at < 8; ++at) g[at] *= sigmoid(args.alpha * g[at]);
    } else if (args.activation == GELU) {
#pragma unroll
        for (int at = 0; at < 8; ++at) g[at] *= 0.5f + 0.5f * erff(g[at] * 0.70710678f);
    } else {
        // (1 + tanh(z)) / 2 is sigmoid(2 z).
#pragma unroll
        for (int at = 0; at < 8; ++at) g[at] *= sigmoid(1.59576912f * g[at] * (1.0f + 0.044715f * g[at] * g[at]));
    }
}

extern "C" __global__ void __launch_bounds__(512, 2) gated_activation(const __grid_constant__ Args args) {
    const int token = blockIdx.x, width = args.width, turn = 8 * blockDim.x;
    RowWriter writer(args.ending, token, 0, width);
    for (int first = 8 * threadIdx.x; first < width; first += PAIRS * turn) {
        // The gates and the ups, or the first and the second four pairs.
        Eight low[PAIRS], high[PAIRS];
#pragma unroll
        for (int b = 0; b < PAIRS; ++b) {
            const int channel = first + b * turn;
            if (channel >= width) break;
            const int start = args.interleaved ? 2 * channel : channel;
            low[b] = load_eight(args.x, token, 0, start, 2 * width);
            high[b] = load_eight(args.x, token, 0, start + (args.interleaved ? 8 : width), 2 * width);
        }
#pragma unroll
        for (int b = 0; b < PAIRS; ++b) {
            const int channel = first + b * turn;
            if (channel >= width) break;
            float y[8], up[8];
            unzip(low[b], high[b], args.interleaved, y, up);
#pragma unroll
            for (int at = 0; at < 8; ++at) y[at] = fminf(y[at], args.limit);
            activate(args, y);
#pragma unroll
            for (int at = 0; at < 8; ++at) y[at] *= fmaxf(fminf(up[at], args.limit), -args.limit) + args.up_offset;
            writer.put(channel, y);
        }
    }
    writer.finish();
}
