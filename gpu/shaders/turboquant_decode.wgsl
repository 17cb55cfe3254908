// `turboquant_decode`, up to the rotation. An item is a head of a token.
// uses: exact, items, turboquant

struct Args {
    slot: Slot,
    slots: Tensor,
    key: Tensor,
    value: Tensor,
    heads: u32,
}

fn run_item(item: u32) {
    let token = item / args.heads;
    let head = item % args.heads;
    let opened = open_slot(address_of(sub(args.slots, token), head));
    for (var first = 0u; first < args.slot.width; first += 4) {
        let points = key_points(opened.address, first);
        let codes = value_codes(opened.address, first);
        for (var at = 0u; at < min(args.slot.width - first, 4); at++) {
            let key = multiply(points[at], bits(opened.key_factor));
            write_bits(sub2(args.key, token, head), first + at, key);
            let value = add(multiply(bits(codes[at]), opened.step), opened.minimum);
            write_bits(sub2(args.value, token, head), first + at, value);
        }
    }
}
