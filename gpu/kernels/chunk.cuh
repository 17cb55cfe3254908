// A prefill in chunks of 64 tokens. With S the state before a chunk,
//
//     W = T (V - K_read S)        O = Q S + P W        S = total ∘ S + K_writeᵀ W
//
// `chunk_prepare.cu` makes these operands for all chunks at once. Only `chunk_scan.cu` is sequential.
#pragma once
#include "mma.cuh"
#include "recurrence.cuh"
#include "swizzled_tile.cuh"

constexpr int CHUNK = 64;

// A row of so many elements for each token of a chunk.
template <int WIDTH>
using TokenRows = SwizzledTile<CHUNK, 2 * WIDTH>;

// They lie in global memory just as the scan needs them in shared memory.
struct Operands {
    // q and k, decayed from the chunk's start, and k, decayed to its end.
    TokenRows<KEYS> q, k_read, k_write;
    // T resolves what the tokens of a chunk predict of one another. P is what each reads of the others.
    TokenRows<CHUNK> t, p;
    // The decay of the whole chunk.
    float total[KEYS];
};
static_assert(sizeof(Operands) == OPERAND_BYTES);

// Where the chunks of a sequence start among all. Each sequence may end with a partial one.
__device__ inline int first_chunk(int number, int start) { return start / CHUNK + number; }

__device__ inline Operands& operands_of(const Args& args, int chunk, int head) {
    return ((Operands*)args.operands)[(long long)chunk * args.heads + head];
}

__device__ inline float low_half(unsigned pair) { return widen(pair & 0xFFFF); }
__device__ inline float high_half(unsigned pair) { return widen(pair >> 16); }
