// The step between an expert's two products, with each part rounded to the type of `out`. An item is a
// channel of a slot.
// uses: gating, items, tensor

struct Args {
    projected: Tensor,
    out: Tensor,
    gating: Gating,
    width: u32,
    squares_relu: u32,
}

fn run_item(item: u32) {
    let slot = item / args.width;
    let channel = item % args.width;
    let projected = sub(args.projected, slot);
    if args.squares_relu != 0 {
        let positive = max(read(projected, channel), 0.0);
        write(sub(args.out, slot), channel, positive * positive);
        return;
    }
    let factors = gated_factors(args.gating, projected, channel, args.width);
    write(sub(args.out, slot), channel, narrowed(args.out.format, factors.x) * factors.y);
}
