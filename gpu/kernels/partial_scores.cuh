// WARPS_D warps divide the dims of the same rows, and add up their parts of each score here.
#pragma once

template <int M, int N>
struct PartialScores {
    float4 parts[WARPS_D][M * N][32];

    __device__ void share(const float (&s)[M][N][4], int warp_d) {
#pragma unroll
        for (int t = 0; t < M * N; ++t) {
            const float (&c)[4] = s[t / N][t % N];
            parts[warp_d][t][threadIdx.x % 32] = {c[0], c[1], c[2], c[3]};
        }
    }

    // The order of the sums differs between warps only by commuting, so all get the same bits.
    __device__ void add_others(float (&s)[M][N][4], int warp_d) const {
        static_assert(WARPS_D <= 4, "the sum is a tree of two levels");
#pragma unroll
        for (int t = 0; t < M * N; ++t) {
            const auto part = [&](int partner) { return parts[warp_d ^ partner][t][threadIdx.x % 32]; };
            float (&c)[4] = s[t / N][t % N];
            const float4 a = part(1);
            c[0] += a.x, c[1] += a.y, c[2] += a.z, c[3] += a.w;
            if (WARPS_D == 4) {
                const float4 b = part(2), d = part(3);
                c[0] += b.x + d.x, c[1] += b.y + d.y, c[2] += b.z + d.z, c[3] += b.w + d.w;
            }
        }
    }
};
