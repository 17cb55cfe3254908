// The product with INT4 or MXFP4 weights as they are usually served. Two weights at a time are unpacked in
// 16-bit arithmetic, which rounds them as the f32 of `formatted_gemm.cu` does.
#include "overlap.cuh"
#include "shared_columns.cuh"

constexpr int STEP = 128 * WARPS;
constexpr unsigned BOTH = 0x00010001;
constexpr unsigned ONES = (IS_BF16 ? 0x3F80 : 0x3C00) * BOTH, NEGATIVE_ZEROS = 0x8000 * BOTH;
// The least power of two whose last bit counts 1. A code in its low bits needs no conversion.
constexpr unsigned INTEGER_BASES = (IS_BF16 ? 0x4300 : 0x6400) * BOTH;

__device__ inline unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
    unsigned result;
#if IS_BF16
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
#else
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
#endif
    return result;
}

// The 32 weights that a lane has of one row. The default is zeros.
struct Run {
    unsigned words[4] = {};
    // As they are stored.
    unsigned scale = 0, zero = 0;

    __device__ void load_codes(const char* at) {
        asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
            : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(at));
    }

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
        if (!IS_MXFP4) {
            unsigned raised;
            asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(raised) : "r"(words[word] >> 4 * place), "n"(15 * BOTH), "n"(INTEGER_BASES));
            return fma_pairs(raised, ONES, zero * BOTH | INTEGER_BASES | NEGATIVE_ZEROS);
        }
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

__device__ inline Runs load_runs(const Matrix& w, const Job& job, int first) {
    Runs runs;
    if (first >= w.depth) return runs;
    const int row = job.first_row + threadIdx.x % 32 / 4, group = first / w.group_size;
    const char* codes = address(w.codes.tensor, job.expert, row) + first / 2;
    const char* scales = address(w.scales.tensor, job.expert, row, group);
    const char* zeros = address(w.zeros.tensor, job.expert, row, group);
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS_N; ++i) {
        Run& run = runs.of_row[i];
        const char* scale = scales + 8 * i * w.scales.tensor.byte_strides[1];
        run.load_codes(codes + 8 * i * w.codes.tensor.byte_strides[1]);
        run.scale = IS_MXFP4 ? __ldg((const unsigned char*)scale) : __ldg((const Element*)scale);
        run.zero = HAS_ZEROS ? __ldg((const unsigned char*)zeros + 8 * i * w.zeros.tensor.byte_strides[1]) & 15 : 8;
    }
    return runs;
}

// Asks the L2 cache for a warp's columns around `first`. Unlike a load, this holds no register.
__device__ inline void prefetch(const Matrix& w, const Job& job, int first) {
    const char* codes = address(w.codes.tensor, job.expert, job.first_row + threadIdx.x % 32) + first / 128 * 64;
    if (first < w.depth) asm volatile("prefetch.global.L2 [%0];" ::"l"(codes));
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

// Multiplies the first `8 * USED_M` tokens of the tile.
template <int USED_M>
__device__ inline void multiply(Sums& sums, const Args& args, const Job& job, Runs runs, int first) {
    const char* sources[USED_M];
#pragma unroll
    for (int m = 0; m < USED_M; ++m) {
        const int slot = slot_of(args, job.tile, 8 * m + threadIdx.x % 32 / 4);
        sources[m] = slot < 0 ? nullptr : address(args.a, slot / args.slots_per_row);
    }
#pragma unroll 1
    for (; first / 128 * 128 < args.w.depth; first += STEP) {
        prefetch(args.w, job, first + STEP);
        uint4 tokens[USED_M][4];
#pragma unroll
        for (int i = 0; i < 4 * USED_M; ++i) {
            const bool exists = sources[i / 4] && first < args.w.depth;
            tokens[i / 4][i % 4] = exists ? __ldg((const uint4*)(sources[i / 4] + 2 * first) + i % 4) : uint4{};
        }
        bool can_fold = IS_MXFP4;
#pragma unroll
        for (const Run& run : runs.of_row) can_fold &= run.can_fold();
        if (IS_MXFP4 && __all_sync(~0u, can_fold)) multiply_runs<true>(sums, runs, tokens);
        else multiply_runs<false>(sums, runs, tokens);
        runs = load_runs(args.w, job, first + STEP);
    }
}

extern "C" __global__ __launch_bounds__(32 * WARPS, RESIDENT) void nibble_gemm(const __grid_constant__ Args args) {
    overlap_launches();
    const Job job = job_of_block(args);
    if (job.expert < 0) return;
    const int first = threadIdx.x / 32 * 128 + threadIdx.x % 4 * 32;
    const Runs runs = load_runs(args.w, job, first);
    Sums sums = {};
    if (slot_of(args, job.tile, 8) < 0) multiply<1>(sums, args, job, runs, first);
    else multiply<FRAGMENTS_M>(sums, args, job, runs, first);
    store_sums(sums, args, job);
}
