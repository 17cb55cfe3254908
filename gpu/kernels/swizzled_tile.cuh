// The layout that TMA writes and `wgmma` reads, which is also free of bank conflicts: panels of 128
// bytes a row, whose 16-byte pieces are swizzled.
#pragma once
#include "shared_memory.cuh"

template <int ROWS, int ROW_BYTES = 128>
struct alignas(1024) SwizzledTile {
    static constexpr int PANELS = ROW_BYTES / 128, PANEL_BYTES = ROWS * 128;
    char bytes[PANELS * PANEL_BYTES];

    __device__ static int offset(unsigned row, unsigned piece) {
        return piece / 8 * PANEL_BYTES + row * 128 + (piece ^ row) % 8 * 16;
    }

    __device__ unsigned piece(int row, int piece) const { return shared_address(bytes) + offset(row, piece); }

    __device__ void store(int row, int piece, uint4 value) { *(uint4*)(bytes + offset(row, piece)) = value; }
};
