// The weighted sums of `softmax_pool`. An item is a channel of a group.
// uses: items, maths, tensor

struct Stream {
    tokens: Tensor,
    // A ring of the tokens before them.
    state: Tensor,
}

struct Args {
    values: Stream,
    gates: Stream,
    bias: Tensor,
    out: Tensor,
    // What each weight and product is rounded to, and what their sum is.
    term_format: Format,
    sum_format: Format,
    start_pos: u32,
    ratio: u32,
    // The groups that take part in one.
    span: u32,
    width: u32,
}

fn member(stream: Stream, position: u32, channel: u32) -> f32 {
    if position < args.start_pos {
        return read(sub(stream.state, position % (args.span * args.ratio)), channel);
    }
    return read(sub(stream.tokens, position - args.start_pos), channel);
}

// With an overlap, a group's own tokens take part with the second half of their channels.
fn channel_at(group: u32, position: u32, dim: u32) -> u32 {
    return dim + select(0, (args.span - 1) * args.width, position >= group * args.ratio);
}

fn logit(position: u32, channel: u32) -> f32 {
    let bias = read(sub(args.bias, position % args.ratio), channel);
    return member(args.gates, position, channel) + bias;
}

fn run_item(item: u32) {
    let row = item / args.width;
    let dim = item % args.width;
    let group = args.start_pos / args.ratio + row;
    let start = (max(group + 1, args.span) - args.span) * args.ratio;
    let end = (group + 1) * args.ratio;

    var top = HIDDEN;
    for (var position = start; position < end; position++) {
        top = max(top, logit(position, channel_at(group, position, dim)));
    }
    var total = 0.0;
    for (var position = start; position < end; position++) {
        total += exponential(logit(position, channel_at(group, position, dim)) - top);
    }
    var sum = 0.0;
    for (var position = start; position < end; position++) {
        let channel = channel_at(group, position, dim);
        let share = exponential(logit(position, channel) - top) / total;
        // A lone token is passed on as it is.
        let weight = narrowed(args.term_format, select(share, 1.0, end - start == 1));
        sum += narrowed(args.term_format, weight * member(args.values, position, channel));
    }
    write_bits(sub(args.out, row), dim, rounded(args.sum_format, bits(sum)));
}
