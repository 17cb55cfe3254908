// The product with INT4 or MXFP4 weights as they are usually served.
#include "nibble_pairs.cuh"
#include "overlap.cuh"
#include "shared_columns.cuh"
#include "shared_memory.cuh"

constexpr int STEP = 128 * WARPS, STAGES = 2;

// The 32 weights that a lane has of one row. The default is zeros.
struct Run {
    alignas(16) unsigned words[4] = {};
    // As they are stored.
    unsigned scale = 0, zero = 0;

    // Whether 2^126 times an MXFP4 scale is finite, as it is in any real model. That saves a product.
    __device__ bool can_fold() const { return scale <= 128; }

    template <bool FOLDED>
    __device__ unsigned scales() const {
        if (!IS_MXFP4) return scale * BOTH;
        if (FOLDED) return (scale + 126 << 7) * BOTH;
        return (scale == 0 ? 0x0040 : scale == 0xFF ? 0x7FC0 : scale << 7) * BOTH;
    }

    // Weights `place` and `place + 4` of one word, before their scale.
    template <bool FOLDED>
    __device__ unsigned unscaled_pair(int word, int place) const {
        if (!IS_MXFP4) return centred_pair(words[word] >> 4 * place, zero);
        // One product copies each code to the sign and to the magnitude of a bf16, which is then its value times 2^-126.
        const int shift = place % 2 * 4;
        const unsigned codes = words[word] >> place / 2 * 8 & (15 << shift) * BOTH;
        const unsigned tiny = codes * (0x1040 >> shift) & 0x81C0 * BOTH;
        return FOLDED ? tiny : fma_pairs(tiny, 0x7E80 * BOTH, NEGATIVE_ZEROS);
    }
};

// Rows `lane / 4`, and each eighth after it.
struct Runs {
    Run of_row[2 * FRAGMENTS_N];
};

// A lane's codes for its next steps. Each lane reads only what it has copied itself, so no barrier is needed.
struct CodeStream {
    const Matrix& w;
    const char* codes;
    uint4 (&stages)[STAGES][2 * FRAGMENTS_N][32 * WARPS];

    __device__ void start(unsigned step, unsigned first) const {
#pragma unroll
        for (int i = 0; i < 2 * FRAGMENTS_N && first < w.depth; ++i) {
            const unsigned to = shared_address(&stages[step % STAGES][i][threadIdx.x]);
            const char* from = codes + 8 * i * w.codes.tensor.byte_strides[1] + first / 2;
            // The first hint suits the many experts of MXFP4, and the second one dense layer.
            if (IS_MXFP4) asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
            else asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "l"(evict_first()) : "memory");
        }
        commit_copies();
    }

    // Takes the oldest step.
    __device__ void take(Runs& runs, unsigned step) const {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
#pragma unroll
        for (int i = 0; i < 2 * FRAGMENTS_N; ++i) *(uint4*)runs.of_row[i].words = stages[step % STAGES][i][threadIdx.x];
    }
};

// Past the last column the scales are zeros, so whatever a stage holds there is finite.
__device__ inline Runs load_scales(const Matrix& w, const Job& job, unsigned first) {
    Runs runs;
    if (first >= w.depth) return runs;
    const int row = job.first_row + threadIdx.x % 32 / 4, group = first / (IS_MXFP4 ? 32u : w.group_size);
    const char* scales = address(w.scales.tensor, job.expert, row, group);
    const char* zeros = address(w.zeros.tensor, job.expert, row, group);
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS_N; ++i) {
        Run& run = runs.of_row[i];
        const char* scale = scales + 8 * i * w.scales.tensor.byte_strides[1];
        run.scale = IS_MXFP4 ? __ldg((const unsigned char*)scale) : __ldg((const Element*)scale);
        run.zero = HAS_ZEROS ? __ldg((const unsigned char*)zeros + 8 * i * w.zeros.tensor.byte_strides[1]) & 15 : 8;
    }
    return runs;
}

template <bool FOLDED, int USED_M>
__device__ inline void multiply_runs(Sums& sums, const Runs& runs, const uint4 (&tokens)[USED_M][4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const int word = i / 2, place = i % 2 * 2;
        unsigned b[USED_M][2];
#pragma unroll
        for (int m = 0; m < USED_M; ++m) {
            const uint4 eight = tokens[m][word];
            const unsigned low = place ? eight.y : eight.x, high = place ? eight.w : eight.z;
            b[m][0] = __byte_perm(low, high, 0x5410), b[m][1] = __byte_perm(low, high, 0x7632);
        }
#pragma unroll
        for (int n = 0; n < FRAGMENTS_N; ++n) {
            unsigned w[4];
#pragma unroll
            for (int at = 0; at < 4; ++at) {
                const Run& run = runs.of_row[2 * n + at % 2];
                w[at] = fma_pairs(run.unscaled_pair<FOLDED>(word, place + at / 2), run.scales<FOLDED>(), NEGATIVE_ZEROS);
            }
#pragma unroll
            for (int m = 0; m < USED_M; ++m) mma(sums[n][m], w, b[m][0], b[m][1]);
        }
    }
}

// Multiplies the first `8 * USED_M` tokens of the tile, whose slots this lane has.
template <int USED_M>
__device__ inline void multiply(Sums& sums, const Args& args, const Job& job, const int (&slots)[FRAGMENTS_M],
                                const CodeStream& stream, Runs next, unsigned first) {
    const char* sources[USED_M];
#pragma unroll
    for (int m = 0; m < USED_M; ++m) sources[m] = slots[m] < 0 ? nullptr : address(args.a, slots[m] / args.slots_per_row);
#pragma unroll 1
    for (int step = 0; first / 128 * 128 < args.w.depth; ++step, first += STEP) {
        uint4 tokens[USED_M][4];
#pragma unroll
        for (int i = 0; i < 4 * USED_M; ++i) {
            const bool exists = sources[i / 4] && first < args.w.depth;
            tokens[i / 4][i % 4] = exists ? __ldg((const uint4*)(sources[i / 4] + 2 * first) + i % 4) : uint4{};
        }
        Runs runs = next;
        bool can_fold = IS_MXFP4;
#pragma unroll
        for (const Run& run : runs.of_row) can_fold &= run.can_fold();
        next = load_scales(args.w, job, first + STEP);
        stream.take(runs, step);
        if (IS_MXFP4 && __all_sync(~0u, can_fold)) multiply_runs<true>(sums, runs, tokens);
        else multiply_runs<false>(sums, runs, tokens);
        stream.start(step, first + STAGES * STEP);
    }
}

extern "C" __global__ __launch_bounds__(32 * WARPS, IS_MXFP4 ? 5 : 4) void nibble_gemm(const __grid_constant__ Args args) {
    __shared__ uint4 stages[STAGES][2 * FRAGMENTS_N][32 * WARPS];
    overlap_launches();
    const int first = threadIdx.x / 32 * 128 + threadIdx.x % 4 * 32, quad = threadIdx.x % 32 / 4;
    const Job job = job_of_block(args);
    const int slots[FRAGMENTS_M] = {slot_of(args, job.tile, quad), slot_of(args, job.tile, 8 + quad)};
    if (job.expert < 0) return;
    const CodeStream stream = {args.w, address(args.w.codes.tensor, job.expert, job.first_row + quad), stages};
    const Runs runs = load_scales(args.w, job, first);
#pragma unroll
    for (int step = 0; step < STAGES; ++step) stream.start(step, first + step * STEP);
    Sums sums = {};
    if (__all_sync(~0u, slots[1] < 0)) multiply<1>(sums, args, job, slots, stream, runs, first);
    else multiply<FRAGMENTS_M>(sums, args, job, slots, stream, runs, first);
    store_sums(sums, args, job);
}
