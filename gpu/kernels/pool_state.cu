// Copies the newest tokens of a stream into its ring. A thread takes one element.
#include "tensor.cuh"

extern "C" __global__ void pool_state(const __grid_constant__ Args args) {
    const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (at >= (long long)args.tokens * args.channels) return;
    const int token = at / args.channels, channel = at % args.channels;
    store(load(args.fresh, token, channel), args.ring, (args.first_position + token) % args.ring_rows,
          channel);
}
