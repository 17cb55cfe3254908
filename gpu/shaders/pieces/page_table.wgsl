// The pages of each row's request, and the slots that they give positions.
// uses: tensor

struct PageTable {
    pages: Tensor,
    // Absent if each row is a request.
    row_requests: Tensor,
    requests: u32,
    columns: u32,
    page_size: u32,
    // Pages from this one on do not exist.
    page_count: u32,
}

struct Mapping {
    table: PageTable,
    page_stride: u32,
    base: u32,
}

// -1 if the request or the page does not exist.
fn page_of(table: PageTable, row: u32, position: u32) -> i32 {
    let request = select(row, u32(read_int(table.row_requests, row)), exists(table.row_requests));
    let column = position / table.page_size;
    if request >= table.requests || column >= table.columns {
        return -1;
    }
    let page = read_int(sub(table.pages, request), column);
    return select(-1, page, u32(page) < table.page_count);
}

fn slot_of(mapping: Mapping, row: u32, position: i32) -> i32 {
    let page = page_of(mapping.table, row, u32(position));
    let offset = u32(position) % mapping.table.page_size;
    let slot = mapping.base + u32(page) * mapping.page_stride + offset;
    return select(-1, i32(slot), position >= 0 && page >= 0);
}
