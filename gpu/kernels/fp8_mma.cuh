// Products of E4M3 tiles that are 128 deep, on FP8 tensor cores.
//
// Four warps share a product, and each gets 16 of its 64 rows, in the layout of `mma.cuh`. SM 9.0
// takes `wgmma`, since its `mma.sync` would widen the operands to 16 bits first.
#pragma once
#include "hopper/wgmma.cuh"

#if __CUDA_ARCH__ < 890
#error "FP8 tensor cores start at SM 8.9"
#endif

// Starts the copy. `row_at(row)` is null for a row of zeros, and columns from `width` on become zero.
template <int THREADS, int ROWS, typename RowAt>
__device__ inline void load_fp8_tile(SwizzledTile<ROWS>& tile, int width, RowAt row_at) {
    const int piece = threadIdx.x % 8;
#pragma unroll
    for (int first = 0; first < ROWS; first += THREADS / 8) {
        const int row = first + threadIdx.x / 8;
        if (ROWS % (THREADS / 8) != 0 && row >= ROWS) break;
        const char* from = row_at(row);
        copy_async(tile.piece(row, piece), from + 16 * piece, from && 16 * piece < width);
    }
}

// Waits for all but the newest PENDING groups of copies, and makes them visible to the tensor cores.
template <int PENDING = 0>
__device__ inline void await_fp8_tiles() {
    if (PENDING == 0)
        asm volatile("cp.async.wait_all;" ::: "memory");
    else
        asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#if __CUDA_ARCH__ == 900
    publish_to_async();
#endif
    __syncthreads();
}

#if __CUDA_ARCH__ == 900

// c = A B^T, for 64 rows of A from `a_row` on and 8 N rows of B from `b_row` on.
template <int N, int A_ROWS, int B_ROWS>
__device__ inline void multiply_fp8(float (&c)[N][4], const SwizzledTile<A_ROWS>& a, int a_row,
                                    const SwizzledTile<B_ROWS>& b, int b_row) {
    start_dots(c, a, a_row, b, b_row);
    await_product(c);
}

#else

template <int N, int A_ROWS, int B_ROWS>
__device__ inline void multiply_fp8(float (&c)[N][4], const SwizzledTile<A_ROWS>& a, int a_row,
                                    const SwizzledTile<B_ROWS>& b, int b_row) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) c[i / 4][i % 4] = 0.0f;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        unsigned x[4], y[4];
        load_fragments(x, a.piece(a_row + 16 * warp + lane % 16, 2 * step + lane / 16));
#pragma unroll
        for (int n = 0; n < N; ++n) {
            if (n % 2 == 0)
                load_fragments(y, b.piece(b_row + 8 * n + lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
            asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
                "{%8, %9}, {%0, %1, %2, %3};"
                : "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
                : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[n % 2 * 2]), "r"(y[n % 2 * 2 + 1]));
        }
    }
}

#endif
