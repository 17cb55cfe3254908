// `gated_activation`. An item is an element of `y`.
// uses: gating, items, tensor

struct Args {
    x: Tensor,
    // By token, its one head, and channel.
    y: Tensor,
    gating: Gating,
    width: u32,
}

fn run_item(item: u32) {
    let channel = item % args.width;
    let factors = gated_factors(args.gating, sub(args.x, item / args.width), channel, args.width);
    write(sub2(args.y, item / args.width, 0), channel, factors.x * factors.y);
}
