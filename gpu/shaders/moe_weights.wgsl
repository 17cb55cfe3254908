// The weights of the experts that were chosen. It also adds the choices that no score decides. An item is
// a token.
// uses: exact, items, maths, tensor

struct Args {
    logits: Tensor,
    scores: Tensor,
    expert_scale: Tensor,
    hash_table: Tensor,
    token_ids: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: u32,
    top_k: u32,
    shared_experts: u32,
    renormalizes: u32,
    routed_scale: f32,
}

fn logit_of(token: u32, expert: u32) -> f32 {
    let logit = read_bits(sub(args.logits, token), expert);
    return select(bounded(logit), HIDDEN, is_nan(logit));
}

// With shared experts it is the sigmoid as a share of that of the `highest` logit, which f32 always holds.
fn score_of(token: u32, expert: u32, highest: f32) -> f32 {
    if args.shared_experts == 0 {
        return read(sub(args.scores, token), expert);
    }
    let logit = logit_of(token, expert);
    return select(exponential(min(softplus(-highest) - softplus(-logit), 0.0)), 0.0, logit == HIDDEN);
}

fn run_item(token: u32) {
    let ids = sub(args.ids, token);
    let count = args.top_k + args.shared_experts;
    var highest = HIDDEN;
    for (var choice = 0u; choice < count; choice++) {
        if choice >= args.top_k {
            write_code(ids, choice, args.experts + choice - args.top_k);
        } else if exists(args.hash_table) {
            write_code(ids, choice, read_count(sub(args.hash_table, read_count(args.token_ids, token)), choice));
        }
        highest = max(highest, logit_of(token, read_code(ids, choice)));
    }
    var total = 0.0;
    for (var choice = 0u; choice < count; choice++) {
        total += score_of(token, read_code(ids, choice), highest);
    }
    let divisor = select(ONE, bits(total), args.renormalizes != 0 && total != 0.0);
    for (var choice = 0u; choice < count; choice++) {
        let expert = read_code(ids, choice);
        let weight = number(divide(bits(score_of(token, expert, highest)), divisor));
        let factor = select(1.0, read(args.expert_scale, expert), exists(args.expert_scale));
        write(sub(args.weights, token), choice, weight * factor * args.routed_scale);
    }
}
