// `rope_frequencies`. An item is a pair.
// uses: items, tensor

struct Args {
    inv_freq: Tensor,
    attention_factor: Tensor,
    turning_pairs: u32,
    factor_of_attention: f32,
    inverse_factor: f32,
    // The logarithm of the ratio between neighbouring base frequencies. Any pair times the first part is exact.
    log2_step: f32,
    log2_step_rest: f32,
    // The `Blend`, whose zero is a whole number and a rest.
    per_frequency: f32,
    per_pair: f32,
    zero: i32,
    zero_rest: f32,
    slope: f32,
}

fn run_item(pair: u32) {
    let coarse = args.log2_step * f32(pair);
    let rest = args.log2_step_rest * f32(pair);
    let whole = round(coarse + rest);
    // The conversion keeps a compiler from adding the two parts first.
    let fraction = narrowed(args.inv_freq.format, coarse - whole) + rest;
    let base = ldexp(exp2(fraction), i32(whole));
    let from_zero = f32(args.zero - i32(args.per_pair * f32(pair)));
    let kept = saturate((args.per_frequency * base + from_zero + args.zero_rest) * args.slope);
    let frequency = base * (kept + (1.0 - kept) * args.inverse_factor);
    write(args.inv_freq, pair, select(0.0, frequency, pair < args.turning_pairs));
    if pair == 0 {
        write(args.attention_factor, 0, args.factor_of_attention);
    }
}
