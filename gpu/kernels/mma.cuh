// Tensor-core products of SM 8.0 and up, in bf16 if IS_BF16 and in f16 otherwise.
//
// A lane holds, of a 16 x 8 accumulator, rows lane / 4 and lane / 4 + 8 (its two "halves") at
// columns 2 * (lane % 4) and the next.
#pragma once
#include "codec.cuh"
#include "shared_memory.cuh"

typedef unsigned short Element;

__device__ inline unsigned pack(float low, float high) {
    return IS_BF16 ? pack_bf16(low, high) : pack_f16(low, high);
}

__device__ inline float widen(Element x) { return IS_BF16 ? from_bf16(x) : from_f16(x); }

__device__ inline void load_fragments_transposed(unsigned (&f)[4], unsigned address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(address) : "memory");
}

#if IS_BF16
#define MMA_INSTRUCTION "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
#else
#define MMA_INSTRUCTION "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
#endif

// c (16 x 8) += a (16 x 16) * b (16 x 8)
__device__ inline void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm(MMA_INSTRUCTION " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Rounds the fragments of a product into the first operand of the next.
template <int N>
__device__ inline void round_weights(unsigned (&p)[N / 2][4], const float (&s)[N][4]) {
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) p[i / 4][i % 4] = pack(s[i / 2][i % 2 * 2], s[i / 2][i % 2 * 2 + 1]);
}

// s += Q K^T over DEPTH dims. Both point at a tile's first row and dim, in shared memory.
template <int DEPTH, int PITCH, int M, int N>
__device__ inline void multiply_keys(float (&s)[M][N][4], const Element* q, const Element* k) {
    const int lane = threadIdx.x % 32;
    const unsigned q_at = shared_address(q + lane % 16 * PITCH + lane / 16 * 8);
    const unsigned k_at = shared_address(k + (lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * 8);
#pragma unroll
    for (int d = 0; d < DEPTH; d += 16) {
        unsigned a[M][4], b[4];
#pragma unroll
        for (int m = 0; m < M; ++m) load_fragments(a[m], q_at + 2 * (m * 16 * PITCH + d));
#pragma unroll
        for (int n = 0; n < N; n += 2) {
            load_fragments(b, k_at + 2 * (n * 8 * PITCH + d));
#pragma unroll
            for (int m = 0; m < M; ++m) {
                mma(s[m][n], a[m], b[0], b[1]);
                mma(s[m][n + 1], a[m], b[2], b[3]);
            }
        }
    }
}

// o += P V, with P rounded to the element type.
template <int PITCH, int M, int N, int D>
__device__ inline void multiply_values(float (&o)[M][D][4], const float (&p)[M][N][4], const Element* v) {
    const int lane = threadIdx.x % 32;
    const unsigned v_at = shared_address(v + lane % 16 * PITCH + lane / 16 * 8);
#pragma unroll
    for (int n = 0; n < N; n += 2) {
        unsigned a[M][4], b[4];
#pragma unroll
        for (int m = 0; m < M; ++m) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                a[m][i] = pack(p[m][n + i / 2][i % 2 * 2], p[m][n + i / 2][i % 2 * 2 + 1]);
            }
        }
#pragma unroll
        for (int d = 0; d < D; d += 2) {
            load_fragments_transposed(b, v_at + 2 * (n * 8 * PITCH + d * 8));
#pragma unroll
            for (int m = 0; m < M; ++m) {
                mma(o[m][d], a[m], b[0], b[1]);
                mma(o[m][d + 1], a[m], b[2], b[3]);
            }
        }
    }
}
