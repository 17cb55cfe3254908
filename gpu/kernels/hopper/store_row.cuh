// Stores a row of an accumulator in pieces of 16 bytes.
#pragma once

// The four lanes of a row each hold a pair of columns from four fragments. Afterwards each holds
// one whole fragment.
__device__ inline uint4 transpose_in_quad(unsigned (&x)[4]) {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
        const bool upper = threadIdx.x & bit;
#pragma unroll
        for (int low = 0; low < 4; ++low) {
            if (low & bit) continue;
            const unsigned theirs = __shfl_xor_sync(~0u, upper ? x[low] : x[low + bit], bit);
            x[low] = upper ? theirs : x[low];
            x[low + bit] = upper ? x[low + bit] : theirs;
        }
    }
    return {x[0], x[1], x[2], x[3]};
}

// `pair(d)` gives this lane's two 16-bit values of fragment d. Columns from `width` on are left out,
// and so is a null row. The whole warp takes part.
template <int FRAGMENTS, typename Pair>
__device__ inline void store_row(char* row, int first_column, int width, Pair pair) {
#pragma unroll
    for (int d = 0; d < FRAGMENTS; d += 4) {
        unsigned pairs[4] = {pair(d), pair(d + 1), pair(d + 2), pair(d + 3)};
        const uint4 piece = transpose_in_quad(pairs);
        const int column = first_column + 8 * (d + threadIdx.x % 4);
        if (row && column < width) *(uint4*)(row + 2 * column) = piece;
    }
}
