// Counts the entries of each row from its first negative one on, into zeros. An item is an entry.
// uses: items, tensor

struct Args {
    indices: Tensor,
    cut: Tensor,
    entries: u32,
}

fn run_item(item: u32) {
    let row = item / args.entries;
    let column = item % args.entries;
    if read_int(sub(args.indices, row), column) < 0 {
        raise_to(args.cut, row, args.entries - column);
    }
}
