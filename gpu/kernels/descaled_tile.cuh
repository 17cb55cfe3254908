// Loads a tile whose rows have descales. The scaled values are rounded to the tile's type.
#pragma once
#include "descales.cuh"
#include "tile.cuh"

// Eight stored values, which the tile's type holds exactly.
__device__ inline uint4 load_stored(const char* row, int dtype, int column) {
    if (dtype == U8) {
        const unsigned codes = *(const unsigned*)(row + column / 2);
        const auto pair = [&](int byte) {
            return pack(decode(codes >> 8 * byte & 0xF, E2M1_FORMAT), decode(codes >> (8 * byte + 4) & 0xF, E2M1_FORMAT));
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }
    if (dtype == BF16 || dtype == F16) return *(const uint4*)(row + 2 * column);
    return widen_fp8(*(const uint2*)(row + column), dtype);
}

template <int THREADS, int ROWS, int WIDTH>
__device__ inline void load_descaled_tile(Tile<ROWS, WIDTH>& tile, const char* const (&rows)[ROWS],
                                          const ScaleRow (&scales)[ROWS], const Descale& descale, int dtype, int width) {
    if (!descale.scales.data) return load_tile<THREADS>(tile, rows, dtype, width);
    const bool share_a_scale = descale.group_size % 8 == 0;
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < ROWS; row += THREADS / 8) {
#pragma unroll 1
        for (int column = threadIdx.x % 8 * 8; column < WIDTH; column += 64) {
            uint4 values = {0, 0, 0, 0};
            if (column < width) {
                const uint4 stored = load_stored(rows[row], dtype, column);
                const float first = scales[row].of_channel(descale, column);
                const auto scale = [&](int at) { return share_a_scale ? first : scales[row].of_channel(descale, column + at); };
                const auto pair = [&](unsigned word, int at) { return pack(widen(word) * scale(at), widen(word >> 16) * scale(at + 1)); };
                values = {pair(stored.x, 0), pair(stored.y, 2), pair(stored.z, 4), pair(stored.w, 6)};
            }
            *(uint4*)&tile.at[row][column] = values;
        }
    }
}
