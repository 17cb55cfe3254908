// Flash-style attention on tensor cores, for prefill and for split-KV decode.
//
// A block takes BLOCK_ROWS rows of one sequence and KV head. The query heads of a group are folded
// into the rows, so that they share every K and V tile. WARPS_M warps divide the rows. WARPS_D
// warps divide the dims, and add up their parts of each score through shared memory.
//
// The EXTENDED build also takes a mask, spans, chunks and descales, and skips the tiles that the mask hides.
constexpr int WARP_ROWS = M_TILES * 16, BLOCK_ROWS = WARPS_M * WARP_ROWS;

#include "descaled_tile.cuh"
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

// A tile of Q, K or V, and where its rows are.
template <int ROWS, int WIDTH>
struct Operand : Tile<ROWS, WIDTH> {
    const char* rows[ROWS];
#if EXTENDED
    ScaleRow scales[ROWS];
#endif

    __device__ void locate(int row, const Tensor& values, const Descale& descale, const Work& work, int page, int token,
                           int head) {
        rows[row] = address(values, page, token, head);
#if EXTENDED
        scales[row] = descale.by_sequence ? ScaleRow(descale, work.sequence, 0, work.kv_head)
                                          : ScaleRow(descale, page, token, head);
#endif
    }

    __device__ void load(const Tensor& values, const Descale& descale, int width) {
#if EXTENDED
        load_descaled_tile<THREADS>(tile(), rows, scales, descale, values.dtype, width);
#else
        load_tile<THREADS>(tile(), rows, values.dtype, width);
#endif
    }

    __device__ Tile<ROWS, WIDTH>& tile() { return *this; }
};

struct Shared {
    Operand<BLOCK_ROWS, DK> q;
    Operand<BLOCK_KEYS, DK> k;
    Operand<BLOCK_KEYS, DV> v;
#if WARPS_D > 1
    PartialScores<M_TILES, N_TILES> partial_scores[WARPS_M];
#endif
    Row rows[BLOCK_ROWS];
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
        range = with_whole_blocks(args, range, work.keys.length);
        q_global = args.q_amax ? *(const float*)args.q_amax / UNIT_AMAX : args.q_global;
        if (q_global > 0.0f) scale *= q_global;
    }

    Softmax<M_TILES> softmax;
    Accumulator o = {};
    if (start < end && thread < BLOCK_ROWS) {
        const int token = work.queries.start + work.query(args, thread);
        shared.q.locate(thread, args.q_by_page, args.q_descale, work, 0, token, work.head(args, thread));
        shared.rows[thread] = work.describe(args, thread);
    }
#if EXTENDED
    const int prefix = args.mask_is_newest ? work.keys.length - work.queries.length : 0;
    const auto first_tile_from = [&, end = end](int key) { return first_shown_tile(args, shared.rows, range, prefix, key, end); };
    __syncthreads();
#else
    const auto first_tile_from = [](int key) { return key; };
#endif
    start = first_tile_from(start);
    if (start < end) {
        if (thread < BLOCK_KEYS) {
            const Slot slot(args, work, range, start + key_order(thread));
            shared.k.locate(thread, args.k, args.k_descale, work, slot.page, slot.token, kv_head);
            shared.v.locate(thread, args.v, args.v_descale, work, slot.page, slot.token, kv_head);
        }
        __syncthreads();
        shared.q.load(args.q, args.q_descale, args.head_size);
        shared.k.load(args.k, args.k_descale, args.head_size);
    }

    // V arrives while the scores are formed, and the next K while they are used.
    for (int key = start, next_key; key < end; key = next_key) {
        await_tiles();
        shared.v.load(args.v, args.v_descale, args.v_head_size);
        if (LOSSY && q_global > 0.0f && key == start) quantize_rows<THREADS, true>(shared.q.tile(), q_global);
        if (LOSSY && args.k_global > 0.0f) quantize_rows<THREADS, false>(shared.k.tile(), args.k_global);
        next_key = first_tile_from(key + BLOCK_KEYS);
        const Slot next(args, work, range, next_key + key_order(thread % BLOCK_KEYS));
        const bool within_extent = args.extent && first_position - (key + BLOCK_KEYS - 1) < args.extent;
        if (within_extent && thread < BLOCK_ROWS) {
            prefetch_rel_logits(args, shared.rows[thread], key, BLOCK_KEYS);
        }

        Scores s = {};
        constexpr int WARP_DK = DK / WARPS_D;
        multiply_keys<WARP_DK, DK + 8>(s, &shared.q.at[warp_m * WARP_ROWS][warp_d * WARP_DK],
                                       &shared.k.at[0][warp_d * WARP_DK]);
        if (thread < BLOCK_KEYS) shared.k.locate(thread, args.k, args.k_descale, work, next.page, next.token, kv_head);
#if WARPS_D > 1
        shared.partial_scores[warp_m].share(s, warp_d);
#endif

        await_tiles();
        if (next_key < end) shared.k.load(args.k, args.k_descale, args.head_size);
        if (thread < BLOCK_KEYS) shared.v.locate(thread, args.v, args.v_descale, work, next.page, next.token, kv_head);
#if WARPS_D > 1
        shared.partial_scores[warp_m].add_others(s, warp_d);
#endif

        const Row* rows = &shared.rows[warp_m * WARP_ROWS];
        float to_log2 = apply_biases(s, args, rows, key, scale, within_extent);
#if EXTENDED
        if (args.mask.data && key + BLOCK_KEYS > prefix) {
            apply_explicit_mask(s, args, rows, key, prefix, to_log2);
            to_log2 = 1.0f;
        } else
#endif
        if (key < of_last.start || key + BLOCK_KEYS > of_first.end) {
            apply_mask(s, args, rows, key, work.keys.length);
        }
        if (LOSSY) {
            if (work.queries.length > 1) sparsify(s, args, rows, key);
            const bool may_skip = args.log2_skip_threshold > -INFINITY_F32;
            if (may_skip && __syncthreads_and(softmax.is_faint(s, to_log2, args.log2_skip_threshold))) continue;
            const int first_raw = first_raw_key(args, work.keys.length);
            if (args.v_global > 0.0f) quantize_columns<THREADS>(shared.v.tile(), args.v_global, first_raw - key);
        }
        softmax.absorb(s, to_log2, o);
        if (LOSSY && args.p_global > 0.0f) quantize_weights(s, args);
        multiply_values<DV + 8>(o, s, &shared.v.at[0][warp_d * D_TILES * 8]);
    }
    store_rows(args, work, softmax, o, warp_m * WARP_ROWS, warp_d * D_TILES * 8);
}
