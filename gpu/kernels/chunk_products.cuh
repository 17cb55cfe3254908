// The products of `chunk_scan.cu`. Hopper runs them in the background until `await_product`. Other GPUs
// finish each at once.
#pragma once
#include "chunk.cuh"

#if IS_HOPPER
#include "hopper/wgmma.cuh"

// c = a bᵀ, or c += a bᵀ, where b has a row for each token.
template <bool IS_TRIANGULAR, int DEPTH>
__device__ inline void start_by_rows(float (&c)[8][4], const unsigned (&a)[DEPTH][4], const TokenRows<16 * DEPTH>& b, bool adds) {
    const auto b_at = describe(b, 0);
    if (adds) pin(c);
    start_product<DEPTH>([&](int step) { wgmma_by_rows(c, a[step], advance(b_at, step_offset<CHUNK>(step)), adds || step); });
}
#else
// The same. If b is triangular, the tiles above its diagonal are zeros, and are skipped.
template <bool IS_TRIANGULAR, int DEPTH>
__device__ inline void start_by_rows(float (&c)[8][4], const unsigned (&a)[DEPTH][4], const TokenRows<16 * DEPTH>& b, bool adds) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int at = 0; at < 32 && !adds; ++at) c[at / 4][at % 4] = 0.0f;
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
#pragma unroll
        for (int n = IS_TRIANGULAR ? d : 0; n < 4; ++n) {
            unsigned f[4];
            load_fragments(f, b.piece(lane % 8 + lane / 16 * 8, 2 * d + lane / 8 % 2) + 16 * n * 128);
            mma(c[2 * n], a[d], f[0], f[1]);
            mma(c[2 * n + 1], a[d], f[2], f[3]);
        }
    }
}

// c += a b
__device__ inline void start_values(float (&c)[KEYS / 8][4], const unsigned (&a)[4][4], const TokenRows<KEYS>& b) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int d = 0; d < 4; ++d) {
#pragma unroll
        for (int n = 0; n < KEYS / 8; n += 2) {
            unsigned f[4];
            load_fragments_transposed(f, b.piece(lane % 16, n + lane / 16) + 16 * d * 128);
            mma(c[n], a[d], f[0], f[1]);
            mma(c[n + 1], a[d], f[2], f[3]);
        }
    }
}

template <int PENDING = 0, int N>
__device__ inline void await_product(float (&)[N][4]) {}
#endif
