// `mla_cache_encode`, over zeros. An item is a group of a row's channels.
// uses: exact, items, latent

const FP4_RULE = 0u;
const AMAX = 1u;
const POW2 = 2u;
const POW2_MIN_SCALE = 3u;
const POW2_MIN_AMAX = 4u;

struct Args {
    rows: Tensor,
    cache: Packed,
    width: u32,
    rule: u32,
}

fn run_item(item: u32) {
    let groups = div_ceil(args.width, args.cache.group);
    let row = sub(args.rows, item / groups);
    let planes = planes_of(args.cache, item / groups);
    let start = item % groups * args.cache.group;
    let end = min(start + args.cache.group, args.width);
    if start >= args.cache.coded {
        for (var channel = start; channel < end; channel++) {
            let code = encode(BF16, read_bits(row, channel));
            store_bytes(planes.z + 2 * (channel - args.cache.coded), 2, code);
        }
        return;
    }

    var largest = 0u;
    for (var channel = start; channel < end; channel++) {
        largest = max(largest, magnitude(read_bits(row, channel)));
    }
    let scale = scale_for(largest);
    let is_e8m0 = args.cache.scale_kind == E8M0_SCALE;
    let narrow = select(encode(E4M3, scale), encode_e8m0(scale, true), is_e8m0);
    let size = scale_bytes(args.cache);
    store_bytes(planes.y + item % groups * size, size, select(narrow, scale, size == 4));

    let reciprocal = divide(ONE, scale);
    for (var channel = start; channel < end; channel++) {
        let x = read_bits(row, channel);
        if args.cache.code_bits == 4 {
            let shift = channel % 2 * 4;
            let code = encode(E2M1, multiply(x, reciprocal));
            store_field(planes.x + channel / 2, 0xFu << shift, code << shift);
        } else {
            store_field(planes.x + channel, 0xFF, encode_saturating(E4M3, divide(x, scale)));
        }
    }
}

fn scale_for(largest: Bits) -> Bits {
    let floor = bits(1e-4);
    let ratio = divide(max(largest, select(0, floor, args.rule == POW2_MIN_AMAX)), bits(448.0));
    switch args.rule {
        case FP4_RULE: {
            return rounded_saturating(E4M3, divide(max(largest, bits(6.0 / 512.0)), bits(6.0)));
        }
        case AMAX: {
            return select(ratio, ONE, largest == 0);
        }
        case POW2: {
            return select(power_of_two_from(max(ratio, LEAST_NORMAL / 2)), ONE, largest == 0);
        }
        default: {
            return power_of_two_from(max(ratio, select(0, floor, args.rule == POW2_MIN_SCALE)));
        }
    }
}
