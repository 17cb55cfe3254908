// The scores of `moe_route`, and the keys that experts compete with. A workgroup takes a token.
// uses: lanes, maths, ranking, tensor

// The values of `Scoring`.
const SIGMOID = 1u;
const SQRT_SOFTPLUS = 2u;

struct Args {
    logits: Tensor,
    bias: Tensor,
    scores: Tensor,
    keys: Tensor,
    merits: Tensor,
    experts: u32,
    scoring: u32,
    group_size: u32,
    kept_groups: u32,
    // A group's merit is the sum of its best two keys, not its best one.
    counts_two: u32,
}

fn run_group(token: u32) {
    score_experts(token);
    storageBarrier();
    let groups = args.experts / args.group_size;
    let contested = select(0, groups, args.kept_groups < groups);
    let keys = sub(args.keys, token);
    let merits = sub(args.merits, token);
    for (var group = lane; group < contested; group += LANES) {
        write_code(merits, group, rank(bits(merit(keys, group))));
    }
    storageBarrier();
    for (var group = lane; group < contested; group += LANES) {
        let own = read_code(merits, group);
        var better = 0u;
        for (var other = 0u; other < groups; other++) {
            better += u32(beats(read_code(merits, other), other, own, group, false));
        }
        for (var at = 0u; at < select(0, args.group_size, better >= args.kept_groups); at++) {
            write_code(keys, group * args.group_size + at, MINUS_INFINITY);
        }
    }
}

fn score_experts(token: u32) {
    let logits = sub(args.logits, token);
    var highest = 0u;
    for (var expert = lane; expert < args.experts; expert += LANES) {
        let logit = read_bits(logits, expert);
        highest = max(highest, rank(select(logit, INFINITY, is_nan(logit))));
    }
    // Unless this is finite, the softmax is NaN, which counts as 0.
    let top = of_rank(max_of_lanes(highest));
    var sum = 0.0;
    for (var expert = lane; expert < args.experts; expert += LANES) {
        sum += exponential(min(bounded(read_bits(logits, expert)) - bounded(top), 0.0));
    }
    let total = sum_of_lanes(sum);

    for (var expert = lane; expert < args.experts; expert += LANES) {
        let logit = read_bits(logits, expert);
        var score = select(0.0, exponential(bounded(logit) - bounded(top)) / total, is_finite(top));
        if args.scoring == SIGMOID {
            score = select(sigmoid(bounded(logit)), 0.0, is_nan(logit));
        } else if args.scoring == SQRT_SOFTPLUS {
            let square = softplus(bounded(logit));
            score = select(sqrt(square), 0.0, is_nan(logit) || square == 0.0);
        }
        write(sub(args.scores, token), expert, score);
        write(sub(args.keys, token), expert, score + read(args.bias, expert));
    }
}

fn merit(keys: Tensor, group: u32) -> f32 {
    var best = HIDDEN;
    var second = HIDDEN;
    for (var at = 0u; at < args.group_size; at++) {
        let key = read(keys, group * args.group_size + at);
        second = max(second, min(best, key));
        best = max(best, key);
    }
    return best + select(0.0, second, args.counts_two != 0);
}
