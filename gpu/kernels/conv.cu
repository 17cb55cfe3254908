// One channel of one token of `causal_conv1d`.
#include "conv.cuh"

extern "C" __global__ void conv(const Args args) {
    const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (at / args.channels >= args.states.tokens) return;
    const int token = at / args.channels, channel = at % args.channels;
    const Sequence sequence = sequence_of(args.states, find_sequence(args.states, token, [](int, int start) { return start; }));
    if (sequence.is_idle) return;
    float sum = args.bias.data ? load(args.bias, channel) : 0.0f;
    for (int tap = 0; tap < args.taps; ++tap) {
        sum += load(args.weight, channel, tap) * input_at(args, sequence, token - sequence.start - (args.taps - 1 - tap), channel);
    }
    store(args.has_silu ? sum / (1.0f + expf(-sum)) : sum, args.out, token, channel);
}
