// The product with INT4 weights, on a persistent grid. A task is TILE_M tokens and 128 rows of weights.
//
// The weights are the rows of each product, and are unpacked into registers once for all of the task's
// tokens. One group of warps fetches, and two take 64 rows each.
#include "hopper/roles.cuh"
#include "hopper/tma.cuh"
#include "hopper/wgmma.cuh"
#include "mma.cuh"
#include "nibble_pairs.cuh"
#include "tensor.cuh"

constexpr int TILE_N = 128, TILE_K = 256, STAGES = TILE_M > 32 ? 4 : 6;
// A warp unpacks a stage in so many parts, to save registers.
constexpr int PARTS = 2;
// A run is 32 columns, which share a scale.
constexpr int RUNS = TILE_K / 32;

typedef float Sums[TILE_M / 8][4];

struct Stage {
    SwizzledTile<TILE_N> w;
    SwizzledTile<TILE_M, 2 * TILE_K> a;
    // A scale in the low half, and a zero point in the high one.
    unsigned groups[RUNS][TILE_N];
};

struct Shared {
    Stage stages[STAGES];
    Ring<STAGES> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

// Calls visit(first_token, first_row, steps).
template <typename Visit>
__device__ inline void for_own_tiles(const Args& args, Visit visit) {
    const int tiles_n = (args.w.rows + TILE_N - 1) / TILE_N, tasks = (args.slots + TILE_M - 1) / TILE_M * tiles_n;
    for (int task = blockIdx.x; task < tasks; task += gridDim.x) {
        visit(task / tiles_n * TILE_M, task % tiles_n * TILE_N, (args.w.depth + TILE_K - 1) / TILE_K);
    }
}

__device__ inline void feed_tiles(Shared& shared, const Args& args, const TensorMap& a, const TensorMap& w) {
    unsigned turn = 0;
    for_own_tiles(args, [&](int first_token, int first_row, int steps) {
        for (int step = 0; step < steps; ++step, ++turn) {
            Barrier& full = shared.ring.claim(turn);
            Stage& stage = shared.stages[turn % STAGES];
            full.expect(sizeof stage.w + sizeof stage.a);
            copy_box(stage.w.piece(0, 0), w, full, step * TILE_K / 2, first_row);
#pragma unroll
            for (int panel = 0; panel < stage.a.PANELS; ++panel) {
                copy_box(stage.a.piece(0, 8 * panel), a, full, step * TILE_K + 64 * panel, first_token);
            }
        }
    });
}

// Each thread has a row. Past the last column the scales are zeros.
__device__ inline void feed_groups(Shared& shared, const Args& args) {
    const Matrix& w = args.w;
    unsigned turn = 0;
    for_own_tiles(args, [&](int, int first_row, int steps) {
        const int row = min(first_row + int(threadIdx.x), w.rows - 1);
        const char *scale = address(w.scales.tensor, 0, row), *zero = address(w.zeros.tensor, 0, row);
        int column = 0, group_end = 0;
        unsigned group = 0;
        for (int step = 0; step < steps; ++step, ++turn) {
            unsigned scales[RUNS] = {}, zeros[RUNS] = {}, starts = 0;
#pragma unroll
            for (int run = 0; run < RUNS; ++run, column += 32) {
                if (column < group_end || column >= w.depth) continue;
                scales[run] = __ldg((const Element*)scale);
                zeros[run] = w.zeros.tensor.data ? __ldg((const unsigned char*)zero) : 8;
                starts |= 1 << run, group_end += w.group_size;
                scale += w.scales.tensor.byte_strides[2], zero += w.zeros.tensor.byte_strides[2];
            }
            Barrier& full = shared.ring.claim(turn);
#pragma unroll
            for (int run = 0; run < RUNS; ++run) {
                if (starts >> run & 1) group = scales[run] | zeros[run] % 16 << 16;
                shared.stages[turn % STAGES].groups[run][threadIdx.x] = step * TILE_K + 32 * run < w.depth ? group : 0;
            }
            full.arrive();
        }
    });
}

// The two fragments of a run. A lane's columns in them are one byte of each of a row's four words.
__device__ inline void unpack_run(unsigned (&first)[4], unsigned (&second)[4], const Stage& stage, int row, int run) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const uint4 words = *(const uint4*)(stage.w.bytes + stage.w.offset(row + 8 * half, run));
        const unsigned group = stage.groups[run][row + 8 * half], scales = __byte_perm(group, 0, 0x1010);
        const auto pair = [&](unsigned word) {
            // The product puts the byte's high code into the high half.
            const unsigned codes = __byte_perm(word, 0, 0x4440 + threadIdx.x % 4) * 0x1001;
            return fma_pairs(centred_pair(codes, group >> 16), scales, NEGATIVE_ZEROS);
        };
        first[half] = pair(words.x), first[2 + half] = pair(words.y);
        second[half] = pair(words.z), second[2 + half] = pair(words.w);
    }
}

__device__ inline void store_sums(const Sums& sums, const Args& args, int first_token, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = first_row + 8 * half;
        if (row >= args.w.rows) return;
        const float bias = args.bias.data ? load(args.bias, 0, row) : 0.0f;
#pragma unroll
        for (int at = 0; at < TILE_M / 4; ++at) {
            const int token = first_token + at / 2 * 8 + at % 2;
            if (token < args.slots) *(Element*)address(args.out, token, row) = pack(sums[at / 2][2 * half + at % 2] + bias, 0.0f);
        }
    }
}

__device__ inline void consume(Shared& shared, const Args& args) {
    constexpr int PART_STEPS = TILE_K / 16 / PARTS;
    const int row = 16 * (warp_index() % 8) + threadIdx.x % 32 / 4;
    unsigned turn = 0;
    for_own_tiles(args, [&](int first_token, int first_row, int steps) {
        Sums sums = {};
#pragma unroll 1
        for (int step = 0; step < steps; ++step, ++turn) {
            shared.ring.await(turn);
            const Stage& stage = shared.stages[turn % STAGES];
            const auto a_at = describe(stage.a, 0);
#pragma unroll
            for (int part = 0; part < PARTS; ++part) {
                unsigned w[PART_STEPS][4];
#pragma unroll
                for (int at = 0; at < PART_STEPS; at += 2) unpack_run(w[at], w[at + 1], stage, row, (part * PART_STEPS + at) / 2);
                start_product<PART_STEPS>([&](int at) {
                    wgmma_by_rows(sums, w[at], advance(a_at, step_offset<TILE_M>(part * PART_STEPS + at)), true);
                });
                await_product(sums);
            }
            shared.ring.release(turn);
        }
        store_sums(sums, args, first_token + threadIdx.x % 4 * 2, first_row + row);
    });
}

extern "C" __global__ void __launch_bounds__(416, 1)
    hopper_int4_gemm(const __grid_constant__ Args args, const __grid_constant__ TensorMap a,
                     const __grid_constant__ TensorMap w) {
    Shared& shared = shared_storage<Shared>();
    if (threadIdx.x == 0) shared.ring.init(1 + TILE_N, 8);
    sync_blocks();
    if (warp_index() < 4) feed_groups(shared, args);
    else if (warp_index() < 12) consume(shared, args);
    else if (threadIdx.x % 32 == 0) feed_tiles(shared, args, a, w);
}
