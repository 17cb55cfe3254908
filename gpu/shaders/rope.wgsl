// `rope` on `q` or `k`. An item is one element of the output.
// uses: exact, items, tensor

struct Args {
    x: Tensor,
    y: Tensor,
    // Three rows. Without sections they are all the same.
    positions: Tensor,
    cos_sin: Tensor,
    inv_freq: Tensor,
    // Row e is the part of a turn that 2^(e - LEAST_EXPONENT - 150) radians leave, in two words.
    turns: Tensor,
    heads: u32,
    head_size: u32,
    pairs: u32,
    offset: u32,
    interleaved: u32,
    exact_angle: u32,
    sections_in_turn: u32,
    time_pairs: u32,
    height_pairs: u32,
    width_pairs: u32,
    cos_factor: f32,
    sin_factor: f32,
}

// The exponent of the least subnormal number, once it is unpacked, is above minus this.
const LEAST_EXPONENT = 32;

// The part of a turn, in units of 2^-32, that count * 2^(exponent - 150) radians leave. Whole turns
// drop out as the product wraps.
fn turn_of(count: u32, exponent: i32) -> u32 {
    let row = sub(args.turns, u32(exponent + LEAST_EXPONENT));
    return count * read_code(row, 0) + u32(f32(count) * f32(read_code(row, 1)) / 4294967296.0);
}

fn turn_at(position: u32, frequency: Bits) -> u32 {
    var turn = 0u;
    if args.exact_angle != 0 {
        // The product has 48 bits, so it is made of four that have 24.
        let factor = unpack(frequency);
        let high = factor.significand >> 12;
        let low = factor.significand & 0xFFF;
        turn = turn_of((position >> 12) * high, factor.exponent + 24)
            + turn_of((position >> 12) * low, factor.exponent + 12)
            + turn_of((position & 0xFFF) * high, factor.exponent + 12)
            + turn_of((position & 0xFFF) * low, factor.exponent);
    } else {
        let angle = unpack(multiply(bits(f32(position)), frequency));
        turn = turn_of(angle.significand, angle.exponent);
    }
    return select(turn, 0 - turn, frequency >= SIGN);
}

// WGSL's own sin and cos may be off by 2^-11, so these are series around the nearest quarter turn.
fn cos_sin_of(turn: u32) -> vec2f {
    let quarter = (turn + 0x20000000) >> 30;
    let x = f32(bitcast<i32>(turn - (quarter << 30))) * (6.283185307179586 / 4294967296.0);
    let s = x * x;
    let sine = x + x * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s * (1.0 / 362880))));
    let cosine = 1 + s * (-0.5 + s * (1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320))));
    let turned = select(vec2f(cosine, sine), vec2f(-sine, cosine), quarter % 2 == 1);
    return select(turned, -turned, quarter >= 2);
}

fn position_of(token: u32, pair: u32) -> u32 {
    var row = u32(pair >= args.time_pairs) + u32(pair >= args.time_pairs + args.height_pairs);
    if args.sections_in_turn != 0 {
        let pairs_of_row = select(args.width_pairs, args.height_pairs, pair % 3 == 1);
        row = select(0, pair % 3, pair / 3 < pairs_of_row);
    }
    return read_count(sub(args.positions, row), token);
}

fn run_item(item: u32) {
    let channel = item % args.head_size;
    let head = item / args.head_size % args.heads;
    let token = item / args.head_size / args.heads;
    let x = sub2(args.x, token, head);
    let y = sub2(args.y, token, head);
    if channel < args.offset || channel >= args.offset + 2 * args.pairs {
        write_code(y, channel, read_code(x, channel));
        return;
    }

    let place = channel - args.offset;
    let is_interleaved = args.interleaved != 0;
    let pair = select(place % args.pairs, place / 2, is_interleaved);
    let is_second = select(place >= args.pairs, place % 2 == 1, is_interleaved);
    let distance = select(args.pairs, 1, is_interleaved);
    let position = position_of(token, pair);
    var cos_sin: vec2f;
    if exists(args.cos_sin) {
        let row = sub(args.cos_sin, position);
        cos_sin = vec2f(read(row, pair), read(row, args.pairs + pair));
    } else {
        cos_sin = cos_sin_of(turn_at(position, read_bits(args.inv_freq, pair)));
    }
    cos_sin *= vec2f(args.cos_factor, args.sin_factor);
    let other = read(x, select(channel + distance, channel - distance, is_second));
    write(y, channel, read(x, channel) * cos_sin.x + select(-other, other, is_second) * cos_sin.y);
}
