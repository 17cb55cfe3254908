// The largest magnitude of a tensor of three axes. Floats that are not negative order like their
// bits, and the poison that `result` starts with is -1.
#include "tensor.cuh"

extern "C" __global__ void amax(const __grid_constant__ Args args) {
    float largest = 0.0f;
    const long long stride = (long long)gridDim.x * blockDim.x;
    for (long long at = blockIdx.x * blockDim.x + threadIdx.x; at < args.count; at += stride) {
        const long long row = at / args.inner;
        largest = fmaxf(largest, fabsf(load(args.x, row / args.middle, row % args.middle, at % args.inner)));
    }
    const int of_warp = __reduce_max_sync(~0u, __float_as_int(largest));
    if (threadIdx.x % 32 == 0) atomicMax((int*)args.result, of_warp);
}
