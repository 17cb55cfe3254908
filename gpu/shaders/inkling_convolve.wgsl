// Inkling's short convolution with its residual. An item is a channel of a token.
// uses: items, tensor

struct Args {
    raw: Tensor,
    weight: Tensor,
    state: Tensor,
    out: Tensor,
    // For each token, its sequence and its index there.
    places: Tensor,
    start_pos: Tensor,
    channels: u32,
    width: u32,
    taps: u32,
}

fn run_item(item: u32) {
    let token = item / args.channels;
    let channel = item % args.channels;
    let head = channel / args.width;
    let dim = channel % args.width;
    let sequence = read_code(sub(args.places, token), 0);
    let index = read_code(sub(args.places, token), 1);
    let position = read_code(args.start_pos, sequence) + index;

    var sum = 0.0;
    for (var tap = 0u; tap < args.taps; tap++) {
        let back = args.taps - 1 - tap;
        var x = 0.0;
        if back <= index {
            x = read(sub2(args.raw, token - back, head), dim);
        } else if back <= position {
            x = read(sub2(args.state, sequence, tap + index), channel);
        }
        sum += read(sub(args.weight, channel), tap) * x;
    }
    write(sub2(args.out, token, head), dim, read(sub2(args.raw, token, head), dim) + sum);
}
