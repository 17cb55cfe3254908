// A thread takes one pair. There are so few that f64 costs nothing.
#include "tensor.cuh"

extern "C" __global__ void rope_frequencies(const __grid_constant__ Args args) {
    const int pair = blockIdx.x * blockDim.x + threadIdx.x;
    if (pair == 0) store(args.factor_of_attention, args.attention_factor, 0);
    if (pair >= args.pairs) return;
    const double base = exp2(args.log2_step * pair);
    const double place = args.per_frequency * base + args.zero - args.per_pair * pair;
    const double kept = fmin(fmax(place * args.slope, 0.0), 1.0);
    store(pair < args.turning_pairs ? base * (kept + (1.0 - kept) / args.factor) : 0.0, args.inv_freq, pair);
}
