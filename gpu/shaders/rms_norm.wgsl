// An RMS norm, a factor and a rotation of the last pairs, each optional. A workgroup takes a head
// of a token.
// uses: lanes, tensor

struct Args {
    x: Tensor,
    out: Tensor,
    weight: Tensor,
    // By token.
    factors: Tensor,
    cosines: Tensor,
    sines: Tensor,
    heads: u32,
    width: u32,
    pairs: u32,
    eps: f32,
}

fn weighed(x: Tensor, dim: u32, factor: f32) -> f32 {
    return read(x, dim) * factor * select(1.0, read(args.weight, dim), exists(args.weight));
}

fn run_group(group: u32) {
    let token = group / args.heads;
    let x = sub2(args.x, token, group % args.heads);
    var squares = 0.0;
    for (var dim = lane; dim < args.width; dim += LANES) {
        let value = read(x, dim);
        squares += value * value;
    }
    let mean = sum_of_lanes(squares) / f32(args.width);
    let norm = select(1.0, inverseSqrt(mean + args.eps), exists(args.weight));
    let factor = norm * select(1.0, read(args.factors, token), exists(args.factors));

    let unrotated = args.width - 2 * args.pairs;
    for (var dim = lane; dim < args.width; dim += LANES) {
        var y = weighed(x, dim, factor);
        if dim >= unrotated {
            let at = dim - unrotated;
            let partner = weighed(x, unrotated + (at ^ 1), factor) * select(1.0, -1.0, at % 2 == 0);
            let cosine = read(sub(args.cosines, token), at / 2);
            y = y * cosine + partner * read(sub(args.sines, token), at / 2);
        }
        write(sub2(args.out, token, group % args.heads), dim, y);
    }
}
