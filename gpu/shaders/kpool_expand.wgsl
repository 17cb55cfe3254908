// `kpool_expand`. An item is an entry of `indices`; a row without any has one for its count.
// uses: items, page_table

const COMPACT_TAIL = 1u;
const NO_TAIL = 2u;

struct Args {
    seq_lens: Tensor,
    pool_ids: Tensor,
    indices: Tensor,
    counts: Tensor,
    mapping: Mapping,
    width: u32,
    pool: u32,
    pools: u32,
    tail: u32,
}

fn run_item(item: u32) {
    let row = item / max(args.width, 1);
    let column = item % max(args.width, 1);
    let length = read_count(args.seq_lens, row);
    let finished = length / args.pool;
    let tail = select(length % args.pool, 0, args.tail == NO_TAIL);
    let listed = min(finished, args.pools) * args.pool;
    if column == 0 {
        write_code(args.counts, row, listed + tail);
    }

    let tail_column = select(args.pools * args.pool, listed, args.tail == COMPACT_TAIL);
    var entry = -1;
    if column < tail_column {
        let id = u32(read_int(sub(args.pool_ids, row), column / args.pool));
        entry = select(-1, i32(id * args.pool + column % args.pool), id < finished);
    } else if column - tail_column < tail {
        entry = i32(finished * args.pool + column - tail_column);
    }
    if exists(args.mapping.table.pages) {
        entry = slot_of(args.mapping, row, entry);
    }
    if column < args.width {
        write_int(sub(args.indices, row), column, entry);
    }
}
