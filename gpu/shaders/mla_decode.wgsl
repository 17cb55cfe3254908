// `mla_cache_decode`. An item is four channels of a slot.
// uses: exact, items, latent

struct Args {
    cache: Packed,
    rows: Tensor,
    width: u32,
}

fn run_item(item: u32) {
    let slot = item / (args.width / 4);
    let first = item % (args.width / 4) * 4;
    let planes = planes_of(args.cache, slot);
    let quad = unscaled_quad(args.cache, planes, first);
    var scale = ONE;
    if first < args.cache.coded {
        scale = scale_at(args.cache, planes, first);
    }
    for (var at = 0u; at < 4; at++) {
        write_code(sub(args.rows, slot), first + at, multiply(quad[at], scale));
    }
}
