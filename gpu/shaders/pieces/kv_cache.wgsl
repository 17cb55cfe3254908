// Keys or values of several sequences, paged or packed.
// uses: tensor

struct Cache {
    // By page, token, head and dim. Packed rows are one long page.
    pages: Tensor,
    // Absent if packed.
    table: Tensor,
    // Each sequence's first row. Absent if paged.
    starts: Tensor,
    page_size: u32,
}

fn cached_row(cache: Cache, sequence: u32, key: u32, head: u32) -> Tensor {
    let position = read_code(sub(cache.starts, sequence), 0) + key;
    let column = position / cache.page_size;
    let page = read_code(sub(cache.table, sequence), column);
    return sub(sub2(cache.pages, page, position - column * cache.page_size), head);
}
