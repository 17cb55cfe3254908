// Flash-style attention on tensor cores, for prefill and for split-KV decode.
//
// A block takes BLOCK_ROWS rows of one sequence and KV head. The query heads of a group are folded
// into the rows, so that they share every K and V tile. WARPS_M warps divide the rows. WARPS_D
// warps divide the dims, and add up their parts of each score through shared memory.
constexpr int WARP_ROWS = M_TILES * 16, BLOCK_ROWS = WARPS_M * WARP_ROWS;

#include "lossy.cuh"
#include "partial_scores.cuh"
#include "tile.cuh"
#include "work.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_D;
constexpr int N_TILES = BLOCK_KEYS / 8, D_TILES = DV / WARPS_D / 8;
// Quantizing is bound by latency, so a second block pays where the registers allow it. 0 is no wish.
constexpr int RESIDENT = LOSSY && DK <= 128 && BLOCK_KEYS == 32 ? 2 : 0;
static_assert(BLOCK_KEYS <= THREADS && BLOCK_ROWS <= THREADS, "one thread locates each row and key");

typedef float Scores[M_TILES][N_TILES][4];
typedef float Accumulator[M_TILES][D_TILES][4];

struct Shared {
    Tile<BLOCK_ROWS, DK> q;
    Tile<BLOCK_KEYS, DK> k;
    Tile<BLOCK_KEYS, DV> v;
#if WARPS_D > 1
    PartialScores<M_TILES, N_TILES> partial_scores[WARPS_M];
#endif
    Row rows[BLOCK_ROWS];
    const char* q_rows[BLOCK_ROWS];
    const char* k_rows[BLOCK_KEYS];
    const char* v_rows[BLOCK_KEYS];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host sizes shared memory differently");

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) attention(const __grid_constant__ Args args) {
    extern __shared__ __align__(16) char shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
    const int thread = threadIdx.x, warp_m = thread / 32 / WARPS_D, warp_d = thread / 32 % WARPS_D;

    const Work work(args, blockIdx.x);
    if (work.is_idle(args)) return;

    const int first_position = work.position(args, 0), kv_head = work.stored_head(args);
    const KeyRange of_first = work.keys_of(args, 0), of_last = work.keys_of(args, BLOCK_ROWS - 1);
    KeyRange range = {of_first.start, of_last.end};
    auto [start, end] = work.share_of(args, range, BLOCK_KEYS);
    float scale = args.scale, q_global = 0.0f;
    if (LOSSY) {
        // The splits are part of the definition: equal runs of the whole sequence's tiles.
        const int run = ((work.keys.length + BLOCK_KEYS - 1) / BLOCK_KEYS + args.splits - 1) / args.splits;
        start = max(range.start / BLOCK_KEYS * BLOCK_KEYS, work.split * run * BLOCK_KEYS);
        end = range.start < range.end ? min(range.end, (work.split + 1) * run * BLOCK_KEYS) : 0;
        // A block of V shares its scale with keys that no row may see.
        if (args.v_global > 0.0f) {
            range = {range.start & -NVFP4_BLOCK, min((range.end + NVFP4_BLOCK - 1) & -NVFP4_BLOCK, work.keys.length)};
        }
        q_global = args.q_amax ? *(const float*)args.q_amax / UNIT_AMAX : args.q_global;
        if (q_global > 0.0f) scale *= q_global;
    }

    Softmax<M_TILES> softmax;
    Accumulator o = {};
    if (start < end) {
        if (thread < BLOCK_ROWS) {
            const int token = work.queries.start + work.query(args, thread);
            shared.q_rows[thread] = address(args.q, token, work.head(args, thread));
            shared.rows[thread] = work.describe(args, thread);
        }
        if (thread < BLOCK_KEYS) {
            const Slot slot(args, work, range, start + key_order(thread));
            shared.k_rows[thread] = address(args.k, slot.page, slot.token, kv_head);
            shared.v_rows[thread] = address(args.v, slot.page, slot.token, kv_head);
        }
        __syncthreads();
        load_tile<THREADS>(shared.q, shared.q_rows, args.q.dtype, args.head_size);
        load_tile<THREADS>(shared.k, shared.k_rows, args.k.dtype, args.head_size);
    }

    // V arrives while the scores are formed, and the next K while they are used.
    for (int key = start; key < end; key += BLOCK_KEYS) {
        await_tiles();
        load_tile<THREADS>(shared.v, shared.v_rows, args.v.dtype, args.v_head_size);
        if (LOSSY && q_global > 0.0f && key == start) quantize_rows<THREADS, true>(shared.q, q_global);
        if (LOSSY && args.k_global > 0.0f) quantize_rows<THREADS, false>(shared.k, args.k_global);
        const Slot next(args, work, range, key + BLOCK_KEYS + key_order(thread % BLOCK_KEYS));
        const bool within_extent = args.extent && first_position - (key + BLOCK_KEYS - 1) < args.extent;
        if (within_extent && thread < BLOCK_ROWS) {
            prefetch_rel_logits(args, shared.rows[thread], key, BLOCK_KEYS);
        }

        Scores s = {};
        constexpr int WARP_DK = DK / WARPS_D;
        multiply_keys<WARP_DK, DK + 8>(s, &shared.q.at[warp_m * WARP_ROWS][warp_d * WARP_DK],
                                       &shared.k.at[0][warp_d * WARP_DK]);
        if (thread < BLOCK_KEYS) shared.k_rows[thread] = address(args.k, next.page, next.token, kv_head);
#if WARPS_D > 1
        shared.partial_scores[warp_m].share(s, warp_d);
#endif

        await_tiles();
        if (key + BLOCK_KEYS < end) load_tile<THREADS>(shared.k, shared.k_rows, args.k.dtype, args.head_size);
        if (thread < BLOCK_KEYS) shared.v_rows[thread] = address(args.v, next.page, next.token, kv_head);
#if WARPS_D > 1
        shared.partial_scores[warp_m].add_others(s, warp_d);
#endif

        const Row* rows = &shared.rows[warp_m * WARP_ROWS];
        const float to_log2 = apply_biases(s, args, rows, key, scale, within_extent);
        if (key < of_last.start || key + BLOCK_KEYS > of_first.end) {
            apply_mask(s, args, rows, key, work.keys.length);
        }
        if (LOSSY) {
            if (args.sparsity_n && work.queries.length > 1) {
                args.sparsity_m == 4 ? sparsify<4>(s, args, rows, key) : sparsify<8>(s, args, rows, key);
            }
            const bool may_skip = args.log2_skip_threshold > -INFINITY_F32;
            if (may_skip && __syncthreads_and(softmax.is_faint(s, to_log2, args.log2_skip_threshold))) continue;
            const int first_raw = args.v_cache_quantized ? work.keys.length & -NVFP4_BLOCK : 0;
            if (args.v_global > 0.0f) quantize_columns<THREADS>(shared.v, args.v_global, first_raw - key);
        }
        softmax.absorb(s, to_log2, o);
        if (LOSSY && args.p_global > 0.0f) quantize_weights(s, args);
        multiply_values<DV + 8>(o, s, &shared.v.at[0][warp_d * D_TILES * 8]);
    }
    store_rows(args, work, softmax, o, warp_m * WARP_ROWS, warp_d * D_TILES * 8);
}
