// The inputs that a sequence's convolution sees: those of its state, and then its tokens.
#pragma once
#include "states.cuh"

// `place` counts from the sequence's first token, so it is negative in the state.
__device__ inline float input_at(const Args& args, const Sequence& sequence, int place, int channel) {
    if (place >= 0) return load(args.x, sequence.start + place, channel);
    if (sequence.source < 0) return 0.0f;
    return load(args.states.from, sequence.source, sequence.accepted - 1 + args.taps - 1 + place, channel);
}
