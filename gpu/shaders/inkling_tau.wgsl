// Inkling's factor for long contexts. An item is a token.
// uses: exact, items, maths, tensor

struct Args {
    // For each token, its sequence and its index there.
    places: Tensor,
    start_pos: Tensor,
    tau: Tensor,
    floor: Bits,
    alpha: f32,
}

fn run_item(token: u32) {
    let place = sub(args.places, token);
    let length = read_code(args.start_pos, read_code(place, 0)) + read_code(place, 1) + 1;
    // Up to the floor, the factor is exactly 1.
    let ratio = divide(bits(f32(length)), args.floor);
    write(args.tau, token, select(1.0, 1.0 + args.alpha * logarithm(number(ratio)), ratio > ONE));
}
