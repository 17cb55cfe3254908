// The frame of a decode. Each of STREAM_HEADS warps takes one KV head. One more fetches those heads of
// a token in one copy, so that memory is read in long runs.
#pragma once
#include "hopper/roles.cuh"
#include "hopper/tma.cuh"
#include "overlap.cuh"

constexpr int STREAM_THREADS = 32 * (STREAM_HEADS + 1);

// A stage has 32 rows, one from each lane.
template <int ROW_BYTES, int PITCH, int STAGES>
struct TokenStream {
    alignas(128) char rows[STAGES][32][PITCH];
    Ring<STAGES> ring;

    // The whole block takes part.
    __device__ void init() {
        if (threadIdx.x == 0) ring.init(1, STREAM_HEADS);
        __syncthreads();
        allow_next_launch();
    }

    // `locate(tile)` finds this lane's row, and `copy(to, found, arrival)` starts its copy. `spare` stages stay unused.
    template <typename Locate, typename Copy>
    __device__ void feed(int tiles, Locate locate, Copy copy, int spare = 0) {
        for (int tile = 0; tile < tiles; ++tile) {
            const auto found = locate(tile);
            if (spare > 0) ring.claim(tile + spare);
            Barrier& full = ring.claim(tile);
            if (threadIdx.x % 32 == 0) full.expect(32 * ROW_BYTES);
            __syncwarp();
            copy(rows[tile % STAGES][threadIdx.x % 32], found, full);
        }
    }

    // `visit(tile, first)` gets this warp's head in the first row.
    template <typename Visit>
    __device__ void for_each(int tiles, Visit visit) {
        for (int tile = 0; tile < tiles; ++tile) {
            ring.await(tile);
            visit(tile, &rows[tile % STAGES][0][threadIdx.x / 32 * (ROW_BYTES / STREAM_HEADS)]);
            ring.release(tile);
        }
    }
};
