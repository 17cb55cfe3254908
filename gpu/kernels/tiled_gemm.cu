// Tokens times the weights of their expert, or of a dense layer, in tiles of any legal size.
//
// The weights are the 16 rows of a product and the tokens its 8 columns, which suits small batches.
// FP8 tokens meet FP8 weights on FP8 tensor cores. Beside 16-bit tokens, FP8 weights are scaled and
// rounded on their way from shared memory to the registers, as in Marlin.
#include "linear.cuh"
#include "mma.cuh"

#if FP8_TOKENS && __CUDA_ARCH__ < 890
#error "FP8 tensor cores start at SM 8.9"
#endif

constexpr int TOKEN_BYTES = FP8_TOKENS ? 1 : 2, WEIGHT_BYTES = FP8_WEIGHTS ? 1 : 2;
// The padding spreads rows over the banks.
constexpr int TOKEN_PITCH = TILE_K * TOKEN_BYTES + 16, WEIGHT_PITCH = TILE_K * WEIGHT_BYTES + 16;
constexpr int STAGE_BYTES = TILE_M * TOKEN_PITCH + TILE_N * WEIGHT_PITCH;
constexpr int STEPS = TILE_K * TOKEN_BYTES / 32;
constexpr int WARPS_N = WARPS < TILE_N / 16 ? WARPS : TILE_N / 16;
constexpr int WARPS_M = WARPS / WARPS_N < TILE_M / 8 ? WARPS / WARPS_N : TILE_M / 8;
constexpr int FRAGMENTS_N = TILE_N / 16 / WARPS_N, FRAGMENTS_M = TILE_M / 8 / WARPS_M;

// Starts the copy of rows of which `valid` bytes exist. `row_at(row)` is null for a row of zeros.
template <int ROWS, int PITCH, typename RowAt>
__device__ inline void load_rows(char* tile, int valid, RowAt row_at) {
    constexpr int PIECES = PITCH / 16 - 1;
#pragma unroll 2
    for (int at = threadIdx.x; at < ROWS * PIECES; at += 32 * WARPS) {
        const int row = at / PIECES, first = at % PIECES * 16;
        const char* start = row_at(row);
        const int bytes = start ? max(min(valid - first, 16), 0) : 0;
        char* to = tile + row * PITCH + first;
        if (bytes == 0 || (unsigned long long)start % 16 == 0) {
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                         "l"(bytes ? start + first : nullptr), "r"(bytes)
                         : "memory");
        } else {
#pragma unroll 1
            for (int byte = 0; byte < 16; ++byte) to[byte] = byte < bytes ? start[first + byte] : 0;
        }
    }
}

// The same for a tile of weights that is whole and aligned.
__device__ inline void load_whole_weights(char* tile, const char* from, long long stride) {
    constexpr int PIECES = WEIGHT_PITCH / 16 - 1;
#pragma unroll 8
    for (int at = threadIdx.x; at < TILE_N * PIECES; at += 32 * WARPS) {
        const unsigned row = unsigned(at) / PIECES, first = unsigned(at) % PIECES * 16;
        copy_async(shared_address(tile) + row * WEIGHT_PITCH + first, from + row * stride + first, true);
    }
}

// Waits for all but the newest `pending` groups of copies.
template <int MOST = MAX_STAGES - 2>
__device__ inline void await_copies(int pending) {
    if (pending >= MOST)
        asm volatile("cp.async.wait_group %0;" ::"n"(MOST) : "memory");
    else if constexpr (MOST > 0)
        await_copies<MOST - 1>(pending);
}

__device__ inline void load_two_fragments(unsigned (&f)[2], const char* at) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(f[0]), "=r"(f[1])
                 : "r"(shared_address(at))
                 : "memory");
}

// One step of 16 rows. Widened weights leave a lane with four neighbouring columns, not two pairs.
__device__ inline void load_weights(unsigned (&f)[4], const char* rows, int step, const float (&scales)[2]) {
    const int lane = threadIdx.x % 32;
    if constexpr (TOKEN_BYTES == WEIGHT_BYTES) {
        load_fragments(f, shared_address(rows + lane % 16 * WEIGHT_PITCH + step * 32 + lane / 16 * 16));
    } else {
        unsigned codes[2];
        load_two_fragments(codes, rows + lane % 16 * WEIGHT_PITCH + step * 16);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float2 pair = from_e4m3_pair(codes[i % 2] >> (i / 2 * 16));
            const float scale = round_to(scales[i % 2], IS_BF16 ? BF16 : F16);
            f[i] = pack(pair.x * scale, pair.y * scale);
        }
    }
}

// c += one step of the weights times that of 8 tokens.
__device__ inline void multiply(float (&c)[4], const unsigned (&w)[4], const char* tokens, int step) {
    const int lane = threadIdx.x % 32;
    unsigned x[2];
    if constexpr (TOKEN_BYTES == WEIGHT_BYTES) {
        load_two_fragments(x, tokens + lane % 8 * TOKEN_PITCH + step * 32 + lane / 8 % 2 * 16);
    } else {
        const uint2 four = *(const uint2*)(tokens + lane / 4 * TOKEN_PITCH + step * 32 + lane % 4 * 8);
        x[0] = four.x, x[1] = four.y;
    }
#if FP8_TOKENS
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x[0]), "r"(x[1]));
#else
    mma(c, w, x[0], x[1]);
#endif
}

extern "C" __global__ __launch_bounds__(32 * WARPS) void tiled_gemm(const Args args) {
    extern __shared__ __align__(16) char shared[];
    // For each token of the tile: its row of `out`, and of `a`. -1 is padding.
    int *slots = (int*)shared, *sources = slots + TILE_M;
    char* stages = (char*)(sources + TILE_M);

    const TilePlace tile = tile_of(blockIdx.x, args.tiles_m, args.tiles_n, args.group);
    const int expert = args.expert_ids.data ? load_index(args.expert_ids, tile.m) : 0;
    if (expert < 0) return;
    for (int at = threadIdx.x; at < TILE_M; at += 32 * WARPS) {
        const int place = tile.m * TILE_M + at,
                  slot = args.sorted_ids.data ? load_index(args.sorted_ids, place) : place;
        slots[at] = slot < args.slots ? slot : -1;
        sources[at] = slot < args.slots ? slot / args.slots_per_row : -1;
    }
    __syncthreads();

    const int first_row = tile.n * TILE_N, tiles = (args.depth + TILE_K - 1) / TILE_K;
    const char* first_weight = address(args.w, expert, first_row);
    const long long stride = args.w.byte_strides[1];
    const bool has_whole_rows = first_row + TILE_N <= args.rows && ((long long)first_weight | stride) % 16 == 0;
    const auto start_loading = [&](int number) {
        if (number < tiles) {
            char* stage = stages + number % args.stages * STAGE_BYTES;
            const int k = number * TILE_K;
            if (has_whole_rows && k + TILE_K <= args.depth) {
                load_whole_weights(stage, first_weight + k * WEIGHT_BYTES, stride);
            } else {
                load_rows<TILE_N, WEIGHT_PITCH>(stage, (args.depth - k) * WEIGHT_BYTES, [&](int at) {
                    return first_row + at < args.rows ? address(args.w, expert, first_row + at, k) : nullptr;
                });
            }
            load_rows<TILE_M, TOKEN_PITCH>(
                stage + TILE_N * WEIGHT_PITCH, (args.depth - k) * TOKEN_BYTES,
                [&](int at) { return sources[at] >= 0 ? address(args.a, sources[at], k) : nullptr; });
        }
        commit_copies();
    };

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int own_row = warp % WARPS_N * FRAGMENTS_N * 16, own_token = warp / WARPS_N * FRAGMENTS_M * 8;
    // Padding comes last, so a warp that starts with it only loads.
    const bool has_work = warp < WARPS_N * WARPS_M && slots[own_token] >= 0;
    const int ahead = args.stages - 1;
    float sums[FRAGMENTS_N][FRAGMENTS_M][4] = {};
#pragma unroll 1
    for (int number = -ahead; number < tiles; ++number) {
        if (number >= 0) {
            await_copies(ahead - 1);
            __syncthreads();
        }
        start_loading(number + ahead);
        if (ahead == 0) await_tiles();
        if (number < 0 || !has_work) continue;

        const char* weights = stages + number % args.stages * STAGE_BYTES;
        const char* tokens = weights + TILE_N * WEIGHT_PITCH + own_token * TOKEN_PITCH;
        const int block = number * TILE_K / args.block_depth;
        float token_scales[FRAGMENTS_M][2];
#pragma unroll
        for (int i = 0; i < 2 * FRAGMENTS_M * FP8_TOKENS; ++i) {
            const int source = sources[own_token + i / 2 * 8 + lane % 4 * 2 + i % 2];
            token_scales[i / 2][i % 2] = source >= 0 ? load_scale(args.a_scale, source, block) : 0.0f;
        }
#pragma unroll
        for (int n = 0; n < FRAGMENTS_N; ++n) {
            float scales[2] = {};
#pragma unroll
            for (int half = 0; half < 2 * FP8_WEIGHTS; ++half) {
                const int row = min(first_row + own_row + 16 * n + lane / 4 + 8 * half, args.rows - 1);
                scales[half] = load_scale(args.w_scale, expert, row / args.block_rows, block);
            }
            unsigned w[STEPS][4];
#pragma unroll
            for (int step = 0; step < STEPS; ++step)
                load_weights(w[step], weights + (own_row + 16 * n) * WEIGHT_PITCH, step, scales);
#pragma unroll
            for (int m = 0; m < FRAGMENTS_M; ++m) {
                float part[4] = {};
#pragma unroll
                for (int step = 0; step < STEPS; ++step)
                    multiply(FP8_TOKENS ? part : sums[n][m], w[step], tokens + 8 * m * TOKEN_PITCH, step);
#pragma unroll
                for (int i = 0; i < 4 * FP8_TOKENS; ++i)
                    sums[n][m][i] += part[i] * (scales[i / 2] * token_scales[m][i % 2]);
            }
        }
    }
    if (!has_work) return;

#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS_M; ++i) {
        const int slot = slots[own_token + i / 2 * 8 + lane % 4 * 2 + i % 2];
        if (slot < 0) continue;
        const float weight = args.topk_weights.data
                                 ? load(args.topk_weights, slot / args.top_k, slot % args.top_k)
                                 : 1.0f;
#pragma unroll
        for (int j = 0; j < 2 * FRAGMENTS_N; ++j) {
            const int row = first_row + own_row + 8 * j + lane / 4;
            if (row >= args.rows) continue;
            const float bias = args.expert_bias.data ? load(args.expert_bias, expert, row) : 0.0f;
            const float sum = sums[j / 2][i / 2][j % 2 * 2 + i % 2] + bias;
            store_biased(sum * weight, args.bias, args.out, slot, row);
        }
    }
}
