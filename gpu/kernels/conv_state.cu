// Moves the last inputs of one channel of a sequence to the front of its state, once the outputs are done.
#include "conv.cuh"

extern "C" __global__ void conv_state(const Args args) {
    const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (at / args.channels >= args.states.sequences) return;
    const int channel = at % args.channels;
    const Sequence sequence = sequence_of(args.states, at / args.channels);
    if (sequence.is_idle) return;
    const int kept = args.taps - 2 + (args.states.accepted.data ? sequence.length : 1);
    // Each entry comes from a later one, so none is overwritten before it is read.
    for (int entry = 0; entry < kept; ++entry) {
        store(input_at(args, sequence, sequence.length - kept + entry, channel), args.states.to, sequence.target, entry, channel);
    }
}
