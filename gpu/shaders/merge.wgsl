// `merge_attention_states`. An item is four channels of one head of a token.
// uses: items, maths, tensor

struct Args {
    // With the parts after the token and the head.
    outs: Tensor,
    lses: Tensor,
    out: Tensor,
    lse: Tensor,
    parts: u32,
    heads: u32,
    width: u32,
    // The natural logarithm of the base, and its reciprocal.
    log_base: f32,
    lse_factor: f32,
}

fn run_item(item: u32) {
    let quads = div_ceil(args.width, 4);
    let token = item / quads / args.heads;
    let head = item / quads % args.heads;
    let dim = item % quads * 4;
    let lses = sub2(args.lses, token, head);

    var highest = rank(MINUS_INFINITY);
    for (var part = 0u; part < args.parts; part++) {
        let lse = read_code(lses, part);
        highest = max(highest, select(0, rank(lse), is_finite(lse)));
    }
    let top = of_rank(highest);
    var total = 0.0;
    var merged = vec4f();
    for (var part = 0u; part < args.parts; part++) {
        let lse = read_code(lses, part);
        if is_finite(lse) {
            let weight = exponential((bounded(lse) - bounded(top)) * args.log_base);
            merged += weight * read_quad(sub(sub2(args.outs, token, head), part), dim, args.width);
            total += weight;
        }
    }
    merged = select(vec4f(), merged / total, is_finite(top));
    for (var at = 0u; at < min(args.width - dim, 4); at++) {
        write(sub2(args.out, token, head), dim + at, merged[at]);
    }
    if dim == 0 {
        let lse = bits(number(top) + logarithm(total) * args.lse_factor);
        write_code(sub(args.lse, token), head, select(top, lse, is_finite(top)));
    }
}
