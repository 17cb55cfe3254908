// Up to 64 rows that share their keys. The query heads of a group are folded into rows.
// uses: tensor

struct Block {
    sequence: u32,
    first_token: u32,
    // Of the whole sequence.
    queries: u32,
    keys: u32,
    kv_head: u32,
    first_row: u32,
    rows: u32,
    // The keys that some row sees.
    start: u32,
    end: u32,
    splits: u32,
    // Each split leaves `rows` partial results, from this one on.
    first_partial: u32,
    // The splits of the blocks before it.
    first_part: u32,
}

// A lane past the last row repeats it.
struct Row {
    query: u32,
    token: u32,
    head: u32,
}

fn read_block(blocks: Tensor, index: u32) -> Block {
    let fields = sub(blocks, index);
    return Block(
        read_code(fields, 0), read_code(fields, 1), read_code(fields, 2), read_code(fields, 3),
        read_code(fields, 4), read_code(fields, 5), read_code(fields, 6), read_code(fields, 7),
        read_code(fields, 8), read_code(fields, 9), read_code(fields, 10), read_code(fields, 11),
    );
}

// The block that a split belongs to, among so many.
fn block_of_part(blocks: Tensor, count: u32, part: u32) -> Block {
    var found = 0u;
    for (var stride = 1u << firstLeadingBit(count); stride > 0; stride /= 2) {
        let next = min(found + stride, count - 1);
        found = select(found, next, read_block(blocks, next).first_part <= part);
    }
    return read_block(blocks, found);
}

fn own_row(block: Block, group: u32) -> Row {
    let folded = block.first_row + min(lane, block.rows - 1);
    let query = folded / group;
    return Row(query, block.first_token + query, block.kv_head * group + folded % group);
}
