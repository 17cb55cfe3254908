// Stores one tensor of new tokens in its paged cache. A block takes one token.
#include "tensor.cuh"

extern "C" __global__ void cache_write(const __grid_constant__ Args args) {
    const long long slot = load_index(args.slot_mapping, blockIdx.x);
    if (slot < 0) return;
    const long long page = slot / args.page_size, offset = slot % args.page_size;
    for (int head = threadIdx.x / 32; head < args.heads; head += blockDim.x / 32) {
        for (int dim = threadIdx.x % 32; dim < args.head_size; dim += 32) {
            const float x = __fdiv_rn(load(args.tokens, blockIdx.x, head, dim), args.scale);
            store(x, args.cache, page, offset, head, dim);
        }
    }
}
