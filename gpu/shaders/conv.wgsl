// `causal_conv1d`. An item is a channel of a token. In a second launch, it is a channel of a sequence, whose
// last inputs it moves to the front of the state.
// uses: items, maths, tensor

struct Args {
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    out: Tensor,
    // By entry, input and channel.
    initial: Tensor,
    stored: Tensor,
    // Each has its first token, its number of tokens, its count of accepted ones, and the inputs that it
    // keeps. Then come its entry of `initial`, which counts from 1 with 0 for none, and that of `stored`.
    sequences: Tensor,
    // Each token that is no padding, and its sequence. It is absent in the second launch.
    tokens: Tensor,
    channels: u32,
    taps: u32,
    has_silu: u32,
}

// `place` counts from the first of the inputs that the state holds.
fn input_at(sequence: Tensor, place: u32, channel: u32) -> f32 {
    if place + 1 >= args.taps {
        return read(sub(args.x, read_code(sequence, 0) + place + 1 - args.taps), channel);
    }
    let source = read_code(sequence, 4);
    if source == 0 {
        return 0.0;
    }
    return read(sub2(args.initial, source - 1, read_code(sequence, 2) - 1 + place), channel);
}

fn keep_inputs(sequence: Tensor, channel: u32) {
    let kept = read_code(sequence, 3);
    let first = read_code(sequence, 1) + args.taps - 1 - kept;
    // Each entry comes from a later one, so none is overwritten before it is read.
    for (var entry = 0u; entry < kept; entry++) {
        write(sub2(args.stored, read_code(sequence, 5), entry), channel, input_at(sequence, first + entry, channel));
    }
}

fn run_item(item: u32) {
    let row = item / args.channels;
    let channel = item % args.channels;
    if !exists(args.tokens) {
        keep_inputs(sub(args.sequences, row), channel);
        return;
    }
    let token = read_code(sub(args.tokens, row), 0);
    let sequence = sub(args.sequences, read_code(sub(args.tokens, row), 1));
    var sum = read(args.bias, channel);
    for (var tap = 0u; tap < args.taps; tap++) {
        sum += read(sub(args.weight, channel), tap) * input_at(sequence, token - read_code(sequence, 0) + tap, channel);
    }
    write(sub(args.out, token), channel, select(sum, sum * sigmoid(sum), args.has_silu != 0));
}
