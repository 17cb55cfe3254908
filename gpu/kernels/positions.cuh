// Which positions a row may use, and where they lie.
#pragma once
#include "tensor.cuh"

__device__ inline Span visible_columns(const Window& window, int row) {
    const auto clamped = [](long long x, long long most) { return int(max(min(x, most), 0LL)); };
    const int end =
        window.end.data ? clamped(load_index(window.end, row) / window.pool, window.columns) : window.columns;
    const int start = window.start.data ? clamped(load_index(window.start, row), end) : 0;
    return {start, end - start};
}

// -1 for a position that has no page.
__device__ inline long long slot_of(const PageMap& map, int row, long long position) {
    if (position < 0) return -1;
    if (!map.page_size) return position;
    const long long request = map.row_request.data ? load_index(map.row_request, row) : row;
    const long long column = position / map.page_size;
    if (request < 0 || request >= map.requests || column >= map.columns) return -1;
    const long long page = load_index(map.table, request, column);
    return page < 0 || page >= map.pages ? -1 : map.base + page * map.page_stride + position % map.page_size;
}
