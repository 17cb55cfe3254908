// Products of E4M3 tiles that are 128 deep, on FP8 tensor cores.
//
// Four warps share a product, and each gets 16 of its 64 rows, in the layout of `mma.cuh`. SM 9.0
// takes `wgmma`, since its `mma.sync` would widen the operands to 16 bits first.
#pragma once
#include "shared_memory.cuh"

#if __CUDA_ARCH__ < 890
#error "FP8 tensor cores start at SM 8.9"
#endif

// The 16-byte pieces of each row are swizzled, as `wgmma` reads them and free of bank conflicts.
template <int ROWS>
struct alignas(1024) Fp8Tile {
    char bytes[ROWS * 128];

    __device__ unsigned piece(int row, int piece) const {
        return shared_address(bytes) + row * 128 + (piece ^ row % 8) * 16;
    }
};

// Starts the copy. `row_at(row)` is null for a row of zeros, and columns from `width` on become zero.
template <int THREADS, int ROWS, typename RowAt>
__device__ inline void load_fp8_tile(Fp8Tile<ROWS>& tile, int width, RowAt row_at) {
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
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
}

#if __CUDA_ARCH__ == 900

// A matrix with the 128-byte swizzle, whose groups of eight rows are 1,024 bytes apart.
__device__ inline unsigned long long matrix_descriptor(unsigned address) {
    return (address & 0x3FFFF) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

#define FRAGMENT(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define FRAGMENTS_2(n) FRAGMENT(n), FRAGMENT(n + 1)
#define FRAGMENTS_8(n) FRAGMENTS_2(n), FRAGMENTS_2(n + 2), FRAGMENTS_2(n + 4), FRAGMENTS_2(n + 6)
#define REGISTERS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define REGISTERS_32                                                                                      \
    REGISTERS_8                                                                                           \
        ", %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, " \
        "%27, %28, %29, %30, %31"
#define WGMMA(shape, registers, a_at, b_at, adds_at, ...)                                                   \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds_at ", 0; wgmma.mma_async.sync.aligned." shape \
                 ".f32.e4m3.e4m3 {" registers "}, " a_at ", " b_at ", adds, 1, 1; }"                        \
                 : __VA_ARGS__                                                                              \
                 : "l"(a), "l"(b), "r"(adds))

__device__ inline void wgmma(float (&c)[8][4], unsigned long long a, unsigned long long b, int adds) {
    WGMMA("m64n64k32", REGISTERS_32, "%32", "%33", "%34", FRAGMENTS_8(0));
}

// c = A B^T, for 64 rows of A from `a_row` on and 8 N rows of B from `b_row` on.
template <int N, int A_ROWS, int B_ROWS>
__device__ inline void multiply_fp8(float (&c)[N][4], const Fp8Tile<A_ROWS>& a, int a_row,
                                    const Fp8Tile<B_ROWS>& b, int b_row) {
    const auto a_at = matrix_descriptor(a.piece(a_row, 0)), b_at = matrix_descriptor(b.piece(b_row, 0));
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < 4; ++step) wgmma(c, a_at + 2 * step, b_at + 2 * step, step);
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    // The compiler must not read the results before the wait.
#pragma unroll
    for (int n = 0; n < N; ++n) asm volatile("" : FRAGMENT(n)::"memory");
}

#else

template <int N, int A_ROWS, int B_ROWS>
__device__ inline void multiply_fp8(float (&c)[N][4], const Fp8Tile<A_ROWS>& a, int a_row,
                                    const Fp8Tile<B_ROWS>& b, int b_row) {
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
