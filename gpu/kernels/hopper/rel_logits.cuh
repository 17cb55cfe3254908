// One warp's relative logits for a tile of keys. Each row needs a run that starts anywhere and goes
// backwards, so one box of the aligned distances around them passes through shared memory.
#pragma once
#include "hopper/prefill_jobs.cuh"

typedef Element RelBox[16][REL_WIDTH];
static_assert(REL_WIDTH >= BLOCK_KEYS + 7 + 15, "room to align the box, and for 16 queries");

struct RelLogits {
    const TensorMap& map;
    RelBox& box;
    Barrier& arrival;
    unsigned arrived = 0;
    // Where the box of the first tile starts, and this lane's first score in each of its two rows.
    int3 corner;
    const Element* own[2];

    __device__ void begin(const Job& job, int warp) {
        corner = job.rel_corner(warp);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int r = 8 * half + threadIdx.x % 32 / 4;
            own[half] = &box[r][job.rows[16 * warp + r].position - job.tiles.first_key - corner.x - threadIdx.x % 4 * 2];
        }
    }

    // Starts the copy. Distances outside the extent become zero.
    __device__ void fetch(int tile) {
        __syncwarp();
        if (threadIdx.x % 32 != 0) return;
        arrival.expect(sizeof box);
        copy_box(shared_address(box), map, arrival, corner.x - tile * BLOCK_KEYS, corner.y, corner.z);
    }

    template <int N>
    __device__ void add_to(float (&s)[1][N][4], float scale) {
        arrival.wait(arrived++ % 2);
#pragma unroll
        for (int i = 0; i < 4 * N; ++i) {
            float& score = s[0][i / 4][i % 4];
            score = fmaf(score, scale, widen(own[i % 4 / 2][-(i / 4 * 8 + i % 2)]));
        }
        pin(s[0]);
    }
};
