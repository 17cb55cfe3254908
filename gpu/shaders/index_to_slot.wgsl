// `index_to_slot`. An item is an entry.
// uses: items, page_table

struct Args {
    indices: Tensor,
    slots: Tensor,
    mapping: Mapping,
    width: u32,
}

fn run_item(item: u32) {
    let row = item / args.width;
    let column = item % args.width;
    let position = read_int(sub(args.indices, row), column);
    write_int(sub(args.slots, row), column, slot_of(args.mapping, row, position));
}
