// The weights of the experts that were chosen. An item is a token.
// uses: exact, items, tensor

struct Args {
    scores: Tensor,
    ids: Tensor,
    weights: Tensor,
    top_k: u32,
    renormalizes: u32,
    routed_scale: f32,
}

fn run_item(token: u32) {
    let scores = sub(args.scores, token);
    let ids = sub(args.ids, token);
    var total = 0.0;
    for (var choice = 0u; choice < args.top_k; choice++) {
        total += read(scores, read_code(ids, choice));
    }
    let divisor = select(ONE, bits(total), args.renormalizes != 0 && total != 0.0);
    for (var choice = 0u; choice < args.top_k; choice++) {
        let weight = divide(read_code(scores, read_code(ids, choice)), divisor);
        write(sub(args.weights, token), choice, number(weight) * args.routed_scale);
    }
}
