// Flash-style attention on tensor cores, for prefill and for split-KV decode.
//
// A block takes BLOCK_ROWS rows of one sequence and KV head. The query heads of a group are folded
// into the rows, so that they share every K and V tile. WARPS_M warps divide the rows. WARPS_D
// warps divide the dims, and add up their parts of each score through shared memory.
#include "lossy.cuh"
#include "partial_scores.cuh"
#include "scores.cuh"
#include "tensor.cuh"
#include "tile.cuh"

constexpr int WARP_ROWS = M_TILES * 16, BLOCK_ROWS = WARPS_M * WARP_ROWS;
constexpr int THREADS = 32 * WARPS_M * WARPS_D;
constexpr int N_TILES = BLOCK_KEYS / 8, D_TILES = DV / WARPS_D / 8;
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

// The rows that vote on a skip may be fewer than a block has room for.
__device__ inline int block_rows(const Args& args) { return LOSSY ? args.block_rows : BLOCK_ROWS; }

// The share of the call that one block has.
struct Work {
    int sequence, kv_head, split, first_row;
    Span queries, keys;

    __device__ explicit Work(const Args& args) {
        int block = blockIdx.x;
        const auto take = [&](int count) {
            const int digit = block % count;
            block /= count;
            return digit;
        };
        // Neighbouring blocks read the same pages. Under a causal mask the last rows take longest,
        // so they start first.
        kv_head = take(args.kv_heads);
        first_row = (args.row_blocks - 1 - take(args.row_blocks)) * block_rows(args);
        split = take(args.splits);
        sequence = block;
        queries = sequence_rows(args.cu_seqlens_q, sequence, args.q_tokens);
        keys = args.page_size ? Span{0, int(load_index(args.seq_lens_k, sequence))}
                              : sequence_rows(args.cu_seqlens_k, sequence, args.k_tokens);
    }

    // Where the block's rows end.
    __device__ int rows(const Args& args) const {
        return min(queries.length * args.group, first_row + block_rows(args));
    }

    __device__ int stored_head(const Args& args) const { return LOSSY ? kv_head / args.kv_repeat : kv_head; }

    // Rows past the end repeat the last one, so that everything they read exists.
    __device__ int query(const Args& args, int row) const {
        return min(first_row + row, rows(args) - 1) / args.group;
    }

    __device__ int head(const Args& args, int row) const {
        return kv_head * args.group + min(first_row + row, rows(args) - 1) % args.group;
    }

    __device__ int position(const Args& args, int row) const {
        return query(args, row) + (args.top_left ? 0 : keys.length - queries.length);
    }
};

// Where one key lies. A packed tensor is a single page.
struct Slot {
    int page, token;

    // Keys outside `range` repeat its edge, so that memory that the call does not use is never read.
    __device__ Slot(const Args& args, const Work& work, KeyRange range, int key) {
        key = min(max(key, range.start), range.end - 1);
        page = args.page_size ? load_index(args.block_table, work.sequence, key / args.page_size) : 0;
        token = args.page_size ? key % args.page_size : work.keys.start + key;
    }
};

__device__ inline void describe_row(Shared& shared, const Args& args, const Work& work, int row) {
    const int token = work.queries.start + work.query(args, row), head = work.head(args, row);
    shared.q_rows[row] = address(args.q, token, head);
    shared.rows[row] = {(const Element*)address(args.rel_logits, token, head), work.position(args, row),
                        args.alibi_slopes.data ? load(args.alibi_slopes, head) : 0.0f};
}

// `out` and `lse` are indexed by split, token and head. Only the first split has the sink.
__device__ inline void store_rows(const Args& args, const Work& work, Softmax<M_TILES>& softmax,
                                  const Accumulator& o, int warp_m, int warp_d) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int r = 0; r < 2 * M_TILES; ++r) {
        const int m = r / 2, half = r % 2, row = warp_m * WARP_ROWS + r * 8 + lane / 4;
        const int query = work.query(args, row), head = work.head(args, row);
        const bool has_sink = args.sinks.data && work.split == 0;
        const float sink = has_sink ? load(args.sinks, work.queries.start + query, head) : -INFINITY_F32;
        const auto total = softmax.finish(m, half, __fmul_rn(sink, LOG2_E));
        if (work.first_row + row >= work.rows(args)) continue;

        const int token = query + (args.splits > 1 ? work.sequence * args.max_queries : work.queries.start);
        if (warp_d == 0 && lane % 4 == 0) {
            *(float*)address(args.lse, work.split, token, head) = total.log2_sum * args.lse_from_log2;
        }
        char* out = address(args.out, work.split, token, head);
        const float factor = total.normaliser * args.v_scale;
#pragma unroll
        for (int d = 0; d < D_TILES; ++d) {
            const int column = (warp_d * D_TILES + d) * 8 + lane % 4 * 2;
            const float low = o[m][d][2 * half] * factor, high = o[m][d][2 * half + 1] * factor;
            if (column >= args.v_head_size) continue;
            if (args.splits > 1) *(float2*)(out + 4 * column) = {low, high};
            else *(unsigned*)(out + 2 * column) = pack(low, high);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention(const __grid_constant__ Args args) {
    extern __shared__ __align__(16) char shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
    const int thread = threadIdx.x, warp_m = thread / 32 / WARPS_D, warp_d = thread / 32 % WARPS_D;

    const Work work(args);
    const bool other_launch = work.queries.length < args.min_queries || work.queries.length > args.max_queries;
    if (other_launch || work.first_row >= work.rows(args)) return;

    const int first_position = work.position(args, 0), last_position = work.position(args, BLOCK_ROWS - 1);
    const KeyRange of_first = visible_keys(args, first_position, work.keys.length);
    const KeyRange of_last = visible_keys(args, last_position, work.keys.length);
    const int kv_head = work.stored_head(args);
    KeyRange range = {of_first.start, of_last.end};
    const int aligned_start = range.start / BLOCK_KEYS * BLOCK_KEYS;
    const int tiles = range.start < range.end ? (range.end - aligned_start - 1) / BLOCK_KEYS + 1 : 0;
    int start = aligned_start + tiles * work.split / args.splits * BLOCK_KEYS;
    int end = aligned_start + tiles * (work.split + 1) / args.splits * BLOCK_KEYS;
    float scale = args.scale, q_global = 0.0f;
    if (LOSSY) {
        // The splits are part of the definition: equal runs of the whole sequence's tiles.
        const int run = ((work.keys.length + BLOCK_KEYS - 1) / BLOCK_KEYS + args.splits - 1) / args.splits;
        start = max(aligned_start, work.split * run * BLOCK_KEYS);
        end = min(aligned_start + tiles * BLOCK_KEYS, (work.split + 1) * run * BLOCK_KEYS);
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
        if (thread < BLOCK_ROWS) describe_row(shared, args, work, thread);
        if (thread < BLOCK_KEYS) {
            const Slot slot(args, work, range, start + thread);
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
        const Slot next(args, work, range, key + BLOCK_KEYS + thread % BLOCK_KEYS);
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
            if (args.sparsity_n && work.queries.length > 1) sparsify(s, args, rows, key);
            if (__syncthreads_and(softmax.is_faint(s, to_log2, args.log2_skip_threshold))) continue;
            const int first_raw = args.v_cache_quantized ? work.keys.length & -NVFP4_BLOCK : 0;
            if (args.v_global > 0.0f) quantize_columns<THREADS>(shared.v, args.v_global, first_raw - key);
        }
        softmax.absorb(s, to_log2, o);
        if (LOSSY && args.p_global > 0.0f) quantize_weights(s, args);
        multiply_values<DV + 8>(o, s, &shared.v.at[0][warp_d * D_TILES * 8]);
    }
    store_rows(args, work, softmax, o, warp_m, warp_d);
}
