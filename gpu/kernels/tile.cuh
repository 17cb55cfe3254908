// Loads tiles into shared memory through a table of row pointers, so that packed, strided and
// paged tensors take the same path.
#pragma once
#include "mma.cuh"

// 16 bytes of padding put the eight rows of a fragment into different banks.
template <int ROWS, int WIDTH>
struct alignas(16) Tile {
    static constexpr int PITCH = WIDTH + 8;
    Element at[ROWS][PITCH];
};

// FP8 widens exactly; its scale is applied in f32.
__device__ inline uint4 widen_fp8(uint2 codes, const Format& format) {
    const auto pair = [&](unsigned bits) {
        return pack(decode(bits & 0xFF, format), decode(bits >> 8 & 0xFF, format));
    };
    return {pair(codes.x), pair(codes.x >> 16), pair(codes.y), pair(codes.y >> 16)};
}

__device__ inline uint4 widen_fp8(uint2 codes, int dtype) {
    return dtype == E4M3   ? widen_fp8(codes, E4M3_FORMAT)
           : dtype == E5M2 ? widen_fp8(codes, E5M2_FORMAT)
                           : widen_fp8(codes, E4M3FNUZ_FORMAT);
}

// Starts the copy. Columns from `width` on become zero. Eight threads share a row.
// With GAPS, a null row is not read and becomes zero too.
template <int THREADS, bool GAPS = false, int ROWS, int WIDTH>
__device__ inline void load_tile(Tile<ROWS, WIDTH>& tile, const char* const (&rows)[ROWS], int dtype,
                                 int width) {
    const int first_row = threadIdx.x / 8, first_column = threadIdx.x % 8 * 8;
    if (dtype == E4M3 || dtype == E4M3FNUZ || dtype == E5M2) {
#pragma unroll 1
        for (int row = first_row; row < ROWS; row += THREADS / 8) {
#pragma unroll 1
            for (int column = first_column; column < WIDTH; column += 64) {
                const bool exists = column < width && (!GAPS || rows[row]);
                const uint2 codes = exists ? *(const uint2*)(rows[row] + column) : uint2{0, 0};
                *(uint4*)&tile.at[row][column] = widen_fp8(codes, dtype);
            }
        }
        return;
    }
    const unsigned first = shared_address(&tile.at[first_row][first_column]);
#pragma unroll
    for (int row = 0; row < ROWS; row += THREADS / 8) {
        if (ROWS % (THREADS / 8) != 0 && first_row + row >= ROWS) break;
        const char* from = rows[first_row + row] + 2 * first_column;
        const int end = GAPS && !rows[first_row + row] ? 0 : width;
#pragma unroll
        for (int column = 0; column < WIDTH; column += 64) {
            copy_async(first + 2 * (row * tile.PITCH + column), from + 2 * column, first_column + column < end);
        }
    }
}
