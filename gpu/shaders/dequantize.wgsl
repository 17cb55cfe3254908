// Makes a packed f32 copy of Q, K or V, with its descales applied. An item is up to 16 channels of one
// token and head.
// uses: descales, exact, items, kv_cache

const RUN = 16u;

struct Args {
    stored: Cache,
    scales: Cache,
    copy: Cache,
    // In place of `scales`: by sequence and KV head.
    head_scales: Tensor,
    // For each run of up to 16 tokens: its sequence, its first token and their number.
    runs: Tensor,
    heads: u32,
    // The heads that share a KV head.
    readers: u32,
    width: u32,
    groups: u32,
    is_nvfp4: u32,
    is_interleaved: u32,
}

fn scale_of(sequence: u32, token: u32, head: u32, channel: u32) -> Bits {
    if exists(args.head_scales) {
        return read_bits(sub(args.head_scales, sequence), head / args.readers);
    }
    let group = channel / (args.width / args.groups);
    let place = scale_place(token, group, args.groups, args.is_interleaved != 0);
    return read_bits(cached_row(args.scales, sequence, place.x, head), place.y);
}

fn run_item(item: u32) {
    let pieces = div_ceil(args.width, RUN);
    let head = item / pieces % args.heads;
    let number = item / pieces / args.heads;
    let run = sub(args.runs, number / RUN);
    if number % RUN >= read_code(run, 2) {
        return;
    }
    let sequence = read_code(run, 0);
    let token = read_code(run, 1) + number % RUN;
    let stored = cached_row(args.stored, sequence, token, head);
    let copy = cached_row(args.copy, sequence, token, head);
    let start = item % pieces * RUN;
    for (var channel = start; channel < min(start + RUN, args.width); channel++) {
        var x = 0u;
        if args.is_nvfp4 != 0 {
            x = decode(E2M1, (read_code(stored, channel / 2) >> (channel % 2 * 4)) & 0xF);
        } else {
            x = read_bits(stored, channel);
        }
        write_code(copy, channel, multiply(x, scale_of(sequence, token, head, channel)));
    }
}
