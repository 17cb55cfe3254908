// `nvfp4_qdq`. An item is a block.
// uses: flat, items, nvfp4

const MODELOPT_EXPORT = 1u;
const TORCHAO = 2u;
const VLLM = 3u;

struct Args {
    x: Flat,
    y: Flat,
    block_scales: Flat,
    amax: Tensor,
    recipe: u32,
    block_size: u32,
    // The elements along the axis, and after it.
    length: u32,
    inner: u32,
}

fn run_item(item: u32) {
    let blocks = div_ceil(args.length, args.block_size);
    let first = item / args.inner % blocks * args.block_size;
    let start = (item / args.inner / blocks * args.length + first) * args.inner + item % args.inner;
    let end = start + min(args.block_size, args.length - first) * args.inner;
    var largest = 0u;
    for (var at = start; at < end; at += args.inner) {
        largest = max(largest, magnitude(read_bits(element(args.x, at), 0)));
    }

    let amax = read_code(args.amax, 0);
    let global = global_scale(amax);
    let inverse = divide(bits(UNIT_AMAX), amax);
    let unrounded = unrounded_scale(largest, global, inverse);
    let scale = select(rounded_saturating(E4M3, unrounded), 0, amax == 0);
    write_code(element(args.block_scales, item), 0, scale);

    var step = multiply(scale, global);
    var reciprocal = divide(divide(ONE, global), scale);
    if args.recipe == VLLM {
        step = divide(scale, inverse);
        reciprocal = divide(ONE, multiply(scale, divide(ONE, inverse)));
    }
    for (var at = start; at < end; at += args.inner) {
        let x = read_bits(element(args.x, at), 0);
        let scaled = select(divide(x, step), multiply(x, reciprocal), args.recipe >= TORCHAO);
        // 0 times an infinite reciprocal is the code 0.
        let y = multiply(rounded(E2M1, scaled), step);
        write_bits(element(args.y, at), 0, select(y, 0, scale == 0));
    }
}

fn unrounded_scale(largest: Bits, global: Bits, inverse: Bits) -> Bits {
    let ratio = block_ratio(largest, global);
    switch args.recipe {
        case MODELOPT_EXPORT: {
            return select(max(ratio, bits(1.0 / 512.0)), ONE, ratio == 0);
        }
        case TORCHAO: {
            return max(divide(divide(largest, bits(6.0)), global), bits(1.0 / 64.0));
        }
        case VLLM: {
            return multiply(inverse, multiply(largest, bits(1.0 / 6.0)));
        }
        default: {
            return ratio;
        }
    }
}
