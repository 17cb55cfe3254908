// Rotates `q` or `k`. A block takes one token, and finds each pair's cos and sin once for all heads.
#include "tensor.cuh"

__device__ long long position(const Args& args, int token, int pair) {
    if (!args.has_sections) return load_index(args.positions, token);
    int row = (pair >= args.time_pairs) + (pair >= args.time_pairs + args.height_pairs);
    if (args.sections_in_turn) {
        const int pairs_of_row = pair % 3 == 1 ? args.height_pairs : args.width_pairs;
        row = pair / 3 < pairs_of_row ? pair % 3 : 0;
    }
    return load_index(args.positions, row, token);
}

__device__ void find_sin_cos(const Args& args, long long position, int pair, float& sine, float& cosine) {
    if (args.cos_sin.data) {
        cosine = load(args.cos_sin, position, pair);
        sine = load(args.cos_sin, position, args.pairs + pair);
        return;
    }
    const float frequency = load(args.inv_freq, pair);
    const double angle = args.exact_angle ? position * double(frequency) : __fmul_rn(position, frequency);
    // An f32 holds the angle closely enough only once the whole turns are taken off.
    const double turns = angle * 0.15915494309189535;
    sincospif(2.0 * (turns - rint(turns)), &sine, &cosine);
}

extern "C" __global__ void rope(const __grid_constant__ Args args) {
    const int token = blockIdx.x;
    for (int pair = threadIdx.x; pair < args.pairs; pair += blockDim.x) {
        float sine, cosine;
        find_sin_cos(args, position(args, token, pair), pair, sine, cosine);
        sine *= args.sin_factor;
        cosine *= args.cos_factor;
        const int first = args.offset + (args.interleaved ? 2 * pair : pair);
        const int second = first + (args.interleaved ? 1 : args.pairs);
        for (int head = 0; head < args.heads; ++head) {
            const float x1 = load(args.x, token, head, first), x2 = load(args.x, token, head, second);
            store(x1 * cosine - x2 * sine, args.y, token, head, first);
            store(x2 * cosine + x1 * sine, args.y, token, head, second);
        }
    }
    for (int channel = threadIdx.x; channel < args.head_size; channel += blockDim.x) {
        if (channel >= args.offset && channel < args.offset + 2 * args.pairs) continue;
        for (int head = 0; head < args.heads; ++head) {
            store(load(args.x, token, head, channel), args.y, token, head, channel);
        }
    }
}
