// Quantizes K and V once for all queries, as `attention.cu` does to each tile that it loads.
//
// A block takes one tile of one sequence and KV head; the tile's number stands where a split would. The
// copies are indexed by sequence, key and head, and have each tile's keys in `key_order`.
constexpr int BLOCK_ROWS = 1, THREADS = 256;

#include "lossy.cuh"
#include "work.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) lossy_keys(const __grid_constant__ Args args) {
    __shared__ Tile<BLOCK_KEYS, DK> tile;
    __shared__ const char* rows[BLOCK_KEYS];
    const Work work(args, blockIdx.x);
    if (work.is_idle(args)) return;
    KeyRange range = work.keys_of_sequence(args);
    const int first = work.split * BLOCK_KEYS;
    if (range.start >= range.end || first >= range.end || first + BLOCK_KEYS <= range.start) return;
    range = with_whole_blocks(args, range, work.keys.length);

    const Slot slot(args, work, range, first + key_order(threadIdx.x % BLOCK_KEYS));
    const auto read = [&](const Tensor& from, int width) {
        if (threadIdx.x < BLOCK_KEYS) rows[threadIdx.x] = address(from, slot.page, slot.token, work.kv_head);
        __syncthreads();
        load_tile<THREADS>(tile, rows, from.dtype, width);
        await_tiles();
    };
    const auto write = [&](const Tensor& to) {
        for (int at = threadIdx.x; at < BLOCK_KEYS * DK / 8; at += THREADS) {
            const int row = at / (DK / 8), column = at % (DK / 8) * 8;
            *(uint4*)address(to, work.sequence, first + row, work.kv_head, column) = *(const uint4*)&tile.at[row][column];
        }
    };
    read(args.k, args.head_size);
    if (args.k_global > 0.0f) quantize_rows<THREADS, false>(tile, args.k_global);
    write(args.k_copy);
    read(args.v, args.v_head_size);
    if (args.v_global > 0.0f) quantize_columns<THREADS>(tile, args.v_global, first_raw_key(args, work.keys.length) - first);
    write(args.v_copy);
}
