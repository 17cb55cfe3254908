// silu(gate) * up, with each step rounded to the type of `out`. An item is a channel of a slot.
// uses: items, maths, tensor

struct Args {
    projected: Tensor,
    out: Tensor,
    width: u32,
}

fn run_item(item: u32) {
    let slot = item / args.width;
    let channel = item % args.width;
    let projected = sub(args.projected, slot);
    let gate = read(projected, channel);
    let activation = narrowed(args.out.format, gate * sigmoid(gate));
    write(sub(args.out, slot), channel, activation * read(projected, args.width + channel));
}
