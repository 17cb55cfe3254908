// Merges the splits of each row with its sink. A workgroup takes 64 channels of a block.
// uses: block, maths

struct Args {
    blocks: Tensor,
    partials: Tensor,
    totals: Tensor,
    // By token and head.
    sinks: Tensor,
    out: Tensor,
    lse: Tensor,
    max_logits: Tensor,
    group: u32,
    v_head_size: u32,
    v_scale: f32,
    // From natural logarithms to those of `lse`.
    lse_factor: f32,
    lse_includes_sink: u32,
    empty_lse: Bits,
}

const CHANNELS = 64u;

// The top score of some keys, and the sum of their weights below it.
struct Total {
    top: f32,
    sum: f32,
}

fn read_total(partial: u32) -> Total {
    let totals = sub(args.totals, partial);
    return Total(number(read_code(totals, 0)), number(read_code(totals, 1)));
}

fn run_group(group: u32) {
    let slices = div_ceil(args.v_head_size, CHANNELS);
    let block = read_block(args.blocks, group / slices);
    if lane >= block.rows {
        return;
    }
    let row = own_row(block, args.group);
    let start = block.first_partial + lane;
    let end = start + block.splits * block.rows;

    var keys = Total(HIDDEN, 0.0);
    for (var partial = start; partial < end; partial += block.rows) {
        keys.top = max(keys.top, read_total(partial).top);
    }
    for (var partial = start; partial < end; partial += block.rows) {
        let split = read_total(partial);
        keys.sum += split.sum * softmax_weight(split.top, keys.top);
    }
    let stored_sink = read_bits(sub(args.sinks, row.token), row.head);
    let sink_bits = select(MINUS_INFINITY, stored_sink, exists(args.sinks));
    let sink = bounded(sink_bits);
    let top = max(keys.top, sink);
    let share = select(softmax_weight(keys.top, top), 1.0, keys.top == top);
    let sum = keys.sum * share + softmax_weight(sink, top);
    let factor = select(0.0, args.v_scale * share / sum, sum > 0.0);

    let out = sub2(args.out, row.token, row.head);
    let first = group % slices * CHANNELS;
    for (var dim = first; dim < min(first + CHANNELS, args.v_head_size); dim += 4) {
        var merged = vec4f();
        for (var partial = start; partial < end; partial += block.rows) {
            let split = read_total(partial);
            // A split without keys may not have written its sums.
            if split.top != HIDDEN {
                let sums = read_quad(sub(args.partials, partial), dim, args.v_head_size);
                merged += sums * softmax_weight(split.top, keys.top);
            }
        }
        for (var at = 0u; at < min(args.v_head_size - dim, 4); at++) {
            write(out, dim + at, merged[at] * factor);
        }
    }

    if first == 0 {
        var lse = log_of(keys);
        if args.lse_includes_sink != 0 {
            lse = select(log_of(Total(top, sum)), INFINITY, sink_bits == INFINITY);
        }
        write_code(sub(args.lse, row.token), row.head, lse);
        let largest = select(bits(keys.top), MINUS_INFINITY, keys.top == HIDDEN);
        write_code(sub(args.max_logits, row.token), row.head, largest);
    }
}

fn log_of(total: Total) -> Bits {
    let lse = (total.top + logarithm(total.sum)) * args.lse_factor;
    return select(args.empty_lse, bits(lse), total.sum > 0.0);
}
