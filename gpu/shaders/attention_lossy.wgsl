// `attention` with N:M, quantized weights or skipped tiles.
//
// The last two depend on the running maximum of the call's schedule, whose tiles need not be ours.
// So a survey first finds the top score of each, and `attention_schedule` walks over those.
// uses: dense, nvfp4, ranking

const UNQUANTIZED = 0u;
const P_NVFP4 = 1u;
const P_FP8 = 2u;

struct Args {
    walk: Walk,
    dense: Dense,
    // By token, head and tile: the rank of a score. Absent without a schedule.
    tops: Tensor,
    // Likewise: 1 at the first of the queries that vote together, if they keep the tile.
    votes: Tensor,
    is_survey: u32,
    kv_tile: u32,
    q_tile: u32,
    p_qdq: u32,
    p_amax: Bits,
    sparsity_n: u32,
    sparsity_m: u32,
    dense_sink_tokens: u32,
    dense_recent_tokens: u32,
}

fn weigh(first_key: u32, columns: u32) {
    let largest = score_row(first_key, columns);
    if args.sparsity_n > 0 && block.queries > 1 {
        sparsify(first_key, columns);
    }
    if args.is_survey != 0 {
        survey(first_key, columns);
    } else if exists(args.tops) {
        absorb_on_schedule(first_key, columns);
    } else {
        // N:M keeps the largest score.
        absorb(columns, largest);
    }
}

fn sparsify(first_key: u32, columns: u32) {
    let size = args.sparsity_m;
    for (var first = 0u; first < columns; first += size) {
        var losers = 0u;
        for (var own = 0u; own < size; own++) {
            let own_rank = rank(bits(tile_entry(lane, first + own)));
            var better = 0u;
            for (var other = 0u; other < size; other++) {
                let other_rank = rank(bits(tile_entry(lane, first + other)));
                better += u32(beats(other_rank, other, own_rank, own, size == 8));
            }
            losers |= u32(better >= args.sparsity_n) << own;
        }
        for (; losers != 0; losers &= losers - 1) {
            let column = first + firstTrailingBit(losers);
            let key = first_key + column;
            let is_recent = u32(position - i32(key)) < args.dense_recent_tokens;
            if !is_recent && key >= args.dense_sink_tokens {
                set_own_entry(column, HIDDEN);
            }
        }
    }
}

fn survey(first_key: u32, columns: u32) {
    let tops = sub2(args.tops, row.token, row.head);
    for (var column = 0u; column < columns; column++) {
        let x = tile_entry(lane, column);
        if x != HIDDEN {
            raise_to(tops, (first_key + column) / args.kv_tile, rank(bits(x)));
        }
    }
}

// The schedule's running maximum at a key, or HIDDEN if the key has no weight.
fn scheduled_top(key: u32, x: f32) -> f32 {
    if x == HIDDEN {
        return HIDDEN;
    }
    let at = key / args.kv_tile;
    let votes = sub2(args.votes, row.token - row.query % args.q_tile, row.head);
    let is_skipped = exists(args.votes) & (read_code(votes, at) == 0);
    let running = of_rank(read_code(sub2(args.tops, row.token, row.head), at));
    return select(number(running), HIDDEN, is_skipped);
}

// Each weight is quantized under the schedule's maximum, and then brought to ours.
fn absorb_on_schedule(first_key: u32, columns: u32) {
    var largest = HIDDEN;
    for (var column = 0u; column < columns; column++) {
        largest = max(largest, scheduled_top(first_key + column, tile_entry(lane, column)));
    }
    raise_top(largest);

    let fp8_step = divide(args.p_amax, bits(448.0));
    for (var first = 0u; first < columns; first += NVFP4_BLOCK) {
        var weights: array<Bits, NVFP4_BLOCK>;
        var factors: array<f32, NVFP4_BLOCK>;
        var heaviest = 0u;
        var sum = 0.0;
        for (var at = 0u; at < NVFP4_BLOCK; at++) {
            let x = tile_entry(lane, first + at);
            let running = scheduled_top(first_key + first + at, x);
            let weight = softmax_weight(select(x, HIDDEN, running == HIDDEN), running);
            let factor = softmax_weight(running, top);
            let narrow = rounded(args.walk.p_format, bits(weight));
            sum += weight * factor;
            heaviest = max(heaviest, narrow);
            weights[at] = narrow;
            factors[at] = factor;
        }
        total += sum;

        var step = fp8_step;
        var format = E4M3;
        if args.p_qdq == P_NVFP4 {
            step = nvfp4_step(heaviest, args.p_amax);
            format = E2M1;
        }
        for (var at = 0u; at < NVFP4_BLOCK; at++) {
            let quantized = requantize(format, weights[at], step);
            let weight = select(quantized, weights[at], args.p_qdq == UNQUANTIZED);
            set_own_entry(first + at, number(weight) * factors[at]);
        }
    }
}
