// Rotates `q` and `k`. A block takes one token, and finds each pair's cos and sin once for all heads.
#include "eights.cuh"

__device__ long long position(const Args& args, int token, int pair) {
    if (!args.has_sections) return load_index(args.positions, token);
    int row = (pair >= args.time_pairs) + (pair >= args.time_pairs + args.height_pairs);
    if (args.sections_in_turn) {
        const int pairs_of_row = pair % 3 == 1 ? args.height_pairs : args.width_pairs;
        row = pair / 3 < pairs_of_row ? pair % 3 : 0;
    }
    return load_index(args.positions, row, token);
}

__device__ void find_sin_cos(const Args& args, long long position, int pair, float& sine, float& cosine) {
    if (args.cos_sin.data) {
        cosine = load(args.cos_sin, position, pair);
        sine = load(args.cos_sin, position, args.pairs + pair);
        return;
    }
    const float frequency = load(args.inv_freq, pair);
    const double angle = args.exact_angle ? position * double(frequency) : __fmul_rn(position, frequency);
    // An f32 holds the angle closely enough only once the whole turns are taken off.
    const double turns = angle * 0.15915494309189535;
    sincospif(2.0 * (turns - rint(turns)), &sine, &cosine);
}

// Eight pairs of one head. The heads of `k` follow those of `q`.
struct Piece {
    int head, pair, first, second, first_end;
    const Tensor &x, &y;

    __device__ Piece(const Args& args, int number, int per_head)
        : head(number / per_head), pair(number % per_head * 8),
          x(head < args.q_heads ? args.q : args.k), y(head < args.q_heads ? args.new_q : args.new_k) {
        if (head >= args.q_heads) head -= args.q_heads;
        first = args.offset + (args.interleaved ? 2 * pair : pair);
        second = first + (args.interleaved ? 8 : args.pairs);
        first_end = args.offset + (args.interleaved ? 2 * args.pairs : args.pairs);
    }
};

__device__ void rotate(const Args& args, const Piece& piece, const Eight& low, const Eight& high,
                       const float* cosines, const float* sines) {
    float x1[8], x2[8], y1[8], y2[8];
    unzip(low, high, args.interleaved, x1, x2);
#pragma unroll
    for (int quad = 0; quad < 8; quad += 4) {
        const float4 c = *(const float4*)(cosines + piece.pair + quad), s = *(const float4*)(sines + piece.pair + quad);
        const float cosine[4] = {c.x, c.y, c.z, c.w}, sine[4] = {s.x, s.y, s.z, s.w};
#pragma unroll
        for (int at = 0; at < 4; ++at) {
            y1[quad + at] = x1[quad + at] * cosine[at] - x2[quad + at] * sine[at];
            y2[quad + at] = x2[quad + at] * cosine[at] + x1[quad + at] * sine[at];
        }
    }
    const int token = blockIdx.x, end = args.offset + 2 * args.pairs;
    if (args.interleaved) {
        store_eight({y1[0], y2[0], y1[1], y2[1], y1[2], y2[2], y1[3], y2[3]}, piece.y, token, piece.head, piece.first, end);
        store_eight({y1[4], y2[4], y1[5], y2[5], y1[6], y2[6], y1[7], y2[7]}, piece.y, token, piece.head, piece.second, end);
    } else {
        store_eight(y1, piece.y, token, piece.head, piece.first, piece.first_end);
        store_eight(y2, piece.y, token, piece.head, piece.second, end);
    }
}

__device__ void copy_channels(const Tensor& x, const Tensor& y, int heads, int start, int end) {
    const int per_head = (end - start + 7) / 8;
    for (int number = threadIdx.x; number < heads * per_head; number += blockDim.x) {
        const int head = number / per_head, channel = start + number % per_head * 8;
        const Eight e = load_eight(x, blockIdx.x, head, channel, end);
        store_eight({e[0], e[1], e[2], e[3], e[4], e[5], e[6], e[7]}, y, blockIdx.x, head, channel, end);
    }
}

extern "C" __global__ void __launch_bounds__(512) rope(const __grid_constant__ Args args) {
    extern __shared__ float4 turns[];
    const int token = blockIdx.x, per_head = (args.pairs + 7) / 8, end = args.offset + 2 * args.pairs;
    const int pieces = (args.q_heads + args.kv_heads) * per_head;
    float *cosines = (float*)turns, *sines = cosines + 8 * per_head;

    // The angles wait for this load, so it goes first.
    const long long own_position = position(args, token, min(int(threadIdx.x), args.pairs - 1));

    for (int start = 0; start < pieces; start += 2 * blockDim.x) {
        Eight low[2], high[2];
#pragma unroll
        for (int b = 0; b < 2; ++b) {
            const int number = start + b * blockDim.x + threadIdx.x;
            if (number >= pieces) break;
            const Piece piece(args, number, per_head);
            low[b] = load_eight(piece.x, token, piece.head, piece.first, piece.first_end);
            high[b] = load_eight(piece.x, token, piece.head, piece.second, end);
        }
        // The angles are found while the first loads are under way.
        if (start == 0) {
            for (int pair = threadIdx.x; pair < 8 * per_head; pair += blockDim.x) {
                float sine = 0.0f, cosine = 0.0f;
                const long long place = pair == threadIdx.x || !args.has_sections ? own_position : position(args, token, pair);
                if (pair < args.pairs) find_sin_cos(args, place, pair, sine, cosine);
                sines[pair] = sine * args.sin_factor;
                cosines[pair] = cosine * args.cos_factor;
            }
            __syncthreads();
        }
#pragma unroll
        for (int b = 0; b < 2; ++b) {
            const int number = start + b * blockDim.x + threadIdx.x;
            if (number < pieces) rotate(args, Piece(args, number, per_head), low[b], high[b], cosines, sines);
        }
    }
    if (2 * args.pairs == args.head_size) return;
    copy_channels(args.q, args.new_q, args.q_heads, 0, args.offset);
    copy_channels(args.q, args.new_q, args.q_heads, end, args.head_size);
    copy_channels(args.k, args.new_k, args.kv_heads, 0, args.offset);
    copy_channels(args.k, args.new_k, args.kv_heads, end, args.head_size);
}
