// One side of a `kv_cache_write` with descales. An item is the channels under one scale.
// uses: descales, items, nvfp4, tensor

struct Args {
    rows: Tensor,
    slot_mapping: Tensor,
    // Both by page, token and head.
    cache: Tensor,
    scales: Tensor,
    page_size: u32,
    heads: u32,
    groups: u32,
    group_size: u32,
    is_nvfp4: u32,
    is_interleaved: u32,
    global: Bits,
    least_scale: Bits,
}

fn run_item(item: u32) {
    let token = item / args.groups / args.heads;
    let head = item / args.groups % args.heads;
    let slot = read_int(args.slot_mapping, token);
    if slot < 0 {
        return;
    }
    let page = u32(slot) / args.page_size;
    let offset = u32(slot) % args.page_size;
    let row = sub2(args.rows, token, head);
    let start = item % args.groups * args.group_size;
    let end = start + args.group_size;

    var largest = 0u;
    for (var dim = start; dim < end; dim++) {
        largest = max(largest, magnitude(read_bits(row, dim)));
    }
    var scale = max(divide(largest, bits(448.0)), args.least_scale);
    if args.is_nvfp4 != 0 {
        scale = rounded_saturating(E4M3, block_ratio(largest, args.global));
    }
    let place = scale_place(offset, item % args.groups, args.groups, args.is_interleaved != 0);
    write_bits(sub(sub2(args.scales, page, place.x), head), place.y, scale);

    let inverse = select(divide(ONE, multiply(scale, args.global)), 0, scale == 0);
    let cached = sub(sub2(args.cache, page, offset), head);
    var low = 0u;
    for (var dim = start; dim < end; dim++) {
        let scaled = multiply(read_bits(row, dim), inverse);
        if args.is_nvfp4 == 0 {
            write_code(cached, dim, encode_saturating(E4M3, scaled));
        } else if dim % 2 == 0 {
            low = encode_saturating(E2M1, scaled);
        } else {
            write_code(cached, dim / 2, low | (encode_saturating(E2M1, scaled) << 4));
        }
    }
}
