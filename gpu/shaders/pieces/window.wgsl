// The columns that each row sees.
// uses: tensor

struct Window {
    starts: Tensor,
    ends: Tensor,
    // `ends` counts tokens, and a column is so many of them.
    column_tokens: u32,
    columns: u32,
}

fn visible_columns(window: Window, row: u32) -> vec2u {
    let limit = min(read_count(window.ends, row) / window.column_tokens, window.columns);
    let end = select(window.columns, limit, exists(window.ends));
    return vec2u(min(read_count(window.starts, row), end), end);
}
