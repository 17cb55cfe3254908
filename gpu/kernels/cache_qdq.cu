// Quantizes a cache in place, after the write. A block takes one new token of K, or one finished
// block of V.
#include "nvfp4.cuh"
#include "tensor.cuh"

__device__ void quantize_keys(const Args& args) {
    const long long slot = load_index(args.slot_mapping, blockIdx.x);
    if (slot < 0) return;
    const long long page = slot / args.page_size, offset = slot % args.page_size;
    const int blocks = (args.head_size + NVFP4_BLOCK - 1) / NVFP4_BLOCK;
    for (int at = threadIdx.x; at < args.heads * blocks; at += blockDim.x) {
        const int head = at / blocks, first = at % blocks * NVFP4_BLOCK;
        quantize_block(min(NVFP4_BLOCK, args.head_size - first), args.global,
                       [&](int i) { return load(args.cache, page, offset, head, first + i); },
                       [&](int i, const Nvfp4Block& block, float x) {
                           store(block.dequantized(x), args.cache, page, offset, head, first + i);
                       });
    }
}

__device__ void quantize_values(const Args& args) {
    const int sequence = blockIdx.x / args.max_blocks, keys = load_index(args.seq_lens_k, sequence);
    const int older = keys - sequence_rows(args.cu_seqlens_q, sequence, 0).length;
    const int first = (older / NVFP4_BLOCK + blockIdx.x % args.max_blocks) * NVFP4_BLOCK;
    if (first + NVFP4_BLOCK > keys) return;
    const auto page = [&](int i) { return load_index(args.block_table, sequence, (first + i) / args.page_size); };
    for (int at = threadIdx.x; at < args.heads * args.head_size; at += blockDim.x) {
        const int head = at / args.head_size, dim = at % args.head_size;
        quantize_block(NVFP4_BLOCK, args.global,
                       [&](int i) { return load(args.cache, page(i), (first + i) % args.page_size, head, dim); },
                       [&](int i, const Nvfp4Block& block, float x) {
                           store(block.dequantized(x), args.cache, page(i), (first + i) % args.page_size, head, dim);
                       });
    }
}

extern "C" __global__ void cache_qdq(const __grid_constant__ Args args) {
    if (args.max_blocks) quantize_values(args);
    else quantize_keys(args);
}
