// `nm_sparsify`. An item is an element.
// uses: flat, items, ranking

struct Args {
    x: Flat,
    y: Flat,
    width: u32,
    n: u32,
    m: u32,
    by_magnitude: u32,
    keeps_ties: u32,
}

fn rank_at(index: u32) -> u32 {
    let x = read_bits(element(args.x, index), 0);
    return rank(select(x, magnitude(x), args.by_magnitude != 0));
}

fn run_item(item: u32) {
    let column = item % args.width;
    let start = item - column % args.m;
    let end = min(start + args.m, item - column + args.width);
    let own = rank_at(item);
    var better = 0u;
    for (var other = start; other < end; other++) {
        better += u32(beats(rank_at(other), other, own, item, args.keeps_ties != 0));
    }
    let dropped = select(MINUS_INFINITY, 0, args.by_magnitude != 0);
    let x = read_bits(element(args.x, item), 0);
    write_bits(element(args.y, item), 0, select(x, dropped, better >= args.n));
}
