// Asynchronous products of four warps. Each warp gets 16 of the 64 rows, in the layout of `mma.cuh`.
// The host declares `wgmma` for each width that a kernel asks for.
#pragma once
#include "swizzled_tile.cuh"

// Makes ordinary writes to shared memory visible to the tensor cores and to TMA.
__device__ inline void publish_to_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Groups of eight rows are 1,024 bytes apart, and the swizzle is that of 128 bytes.
__device__ inline unsigned long long describe_at(unsigned start, int panel_bytes = 1024) {
    return (64ull | 1 << 30) << 32 | (start / 16 | panel_bytes / 16 << 16);
}

template <int ROWS, int ROW_BYTES>
__device__ inline unsigned long long describe(const SwizzledTile<ROWS, ROW_BYTES>& tile, int row, int panel = 0) {
    return describe_at((shared_address(tile.bytes) + panel * tile.PANEL_BYTES + row * 128) % (1 << 18), tile.PANEL_BYTES);
}

// Only the low word of a descriptor moves, which saves a carry. The compiler sees that only if the words are joined by hand.
__device__ inline unsigned long long advance(unsigned long long descriptor, int bytes) {
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(unsigned(descriptor) + bytes / 16), "r"(unsigned(descriptor >> 32)));
    return descriptor;
}

// Where the 32 bytes of one step lie in a row.
template <int ROWS>
__device__ constexpr int step_offset(int step) {
    return step / 4 * ROWS * 128 + step % 4 * 32;
}

// Keeps the compiler from moving work on these registers past a neighbouring start or wait.
template <int N>
__device__ inline void pin(float (&c)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

// Starts so many steps as one group.
template <int STEPS, typename Step>
__device__ inline void start_product(Step step) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int at = 0; at < STEPS; ++at) step(at);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the newest PENDING products. `c` is the result of the last that finishes.
template <int PENDING = 0, int N>
__device__ inline void await_product(float (&c)[N][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    pin(c);
}

// c = A B^T, from the descriptors of their first rows.
template <int A_ROWS, int B_ROWS, int ROW_BYTES, int N>
__device__ inline void start_described_dots(float (&c)[N][4], unsigned long long a_at, unsigned long long b_at) {
    start_product<ROW_BYTES / 32>([&](int step) {
        wgmma(c, advance(a_at, step_offset<A_ROWS>(step)), advance(b_at, step_offset<B_ROWS>(step)), step);
    });
}

// c = A B^T, for 64 rows of A from `a_row` on and 8 N rows of B from `b_row` on.
template <int N, int A_ROWS, int B_ROWS, int ROW_BYTES>
__device__ inline void start_dots(float (&c)[N][4], const SwizzledTile<A_ROWS, ROW_BYTES>& a, int a_row,
                                  const SwizzledTile<B_ROWS, ROW_BYTES>& b, int b_row = 0) {
    start_described_dots<A_ROWS, B_ROWS, ROW_BYTES>(c, describe(a, a_row), describe(b, b_row));
}

// o += P V, for 8 D columns of 16-bit V from `panel` on.
template <int D, int STEPS, int ROW_BYTES>
__device__ inline void start_values(float (&o)[D][4], const unsigned (&p)[STEPS][4],
                                    const SwizzledTile<16 * STEPS, ROW_BYTES>& v, int panel = 0) {
    const auto v_at = describe(v, 0, panel);
    pin(o);
    start_product<STEPS>([&](int step) { wgmma(o, p[step], advance(v_at, 16 * 128 * step), true); });
}
