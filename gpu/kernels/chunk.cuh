// A prefill in chunks of 64 tokens. With S the state before a chunk,
//
//     W = T (V - K_read S)        O = Q S + P W        S = total ∘ S + K_writeᵀ W
//
// `chunk_prepare.cu` makes these operands for all chunks at once. Only `chunk_scan.cu` is sequential.
#pragma once
#include "mma.cuh"
#include "recurrence.cuh"

constexpr int CHUNK = 64;
// The padding keeps eight rows in different banks.
constexpr int KEY_PITCH = KEYS + 8, TOKEN_PITCH = CHUNK + 8;

struct __align__(16) Operands {
    // q and k, decayed from the chunk's start, and k, decayed to its end.
    Element q[CHUNK][KEY_PITCH], k_read[CHUNK][KEY_PITCH], k_write[CHUNK][KEY_PITCH];
    // T resolves what the tokens of a chunk predict of one another. P is what each reads of the others.
    Element t[CHUNK][TOKEN_PITCH], p[CHUNK][TOKEN_PITCH];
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
