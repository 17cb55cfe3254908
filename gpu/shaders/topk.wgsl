// An exact radix selection of the best k columns. Equal scores go to the lower column, and the
// result is the same on every run. A workgroup takes a row.
// uses: lanes, window

struct Args {
    logits: Tensor,
    window: Window,
    indices: Tensor,
    values: Tensor,
    k: u32,
}

// A digit has a value for each lane.
const DIGIT_BITS = 6u;

// The columns that are chosen: all of a rank above the threshold, and so many that equal it.
struct Cut {
    threshold: u32,
    equal: u32,
}

var<workgroup> histogram: array<atomic<u32>, LANES>;

// 0 for a column that is no candidate.
fn rank_at(logits: Tensor, column: u32) -> u32 {
    let x = read_bits(logits, column);
    return select(rank(x), 0, (x == MINUS_INFINITY) | is_nan(x));
}

fn find_cut(logits: Tensor, visible: vec2u) -> Cut {
    var cut = Cut(0, args.k);
    for (var digits = div_ceil(32, DIGIT_BITS); digits > 0; digits--) {
        let shift = (digits - 1) * DIGIT_BITS;
        atomicStore(&histogram[lane], 0u);
        workgroupBarrier();
        for (var column = visible.x + lane; column < visible.y; column += LANES) {
            let order = rank_at(logits, column);
            if order != 0 && (order ^ cut.threshold) >> shift < LANES {
                // The highest digit comes first.
                atomicAdd(&histogram[LANES - 1 - (order >> shift) % LANES], 1u);
            }
        }
        workgroupBarrier();
        let counted = count_lanes(atomicLoad(&histogram[lane]));
        let wanted = min(cut.equal, counted.total);
        // The last digit before which too few were found, above the number that was.
        let is_short = counted.before < wanted;
        let last = max_of_lanes(select(0, lane, is_short));
        let found = max_of_lanes(select(0, counted.before, is_short));
        cut = Cut(cut.threshold | ((LANES - 1 - last) << shift), wanted - found);
    }
    return cut;
}

fn run_group(row: u32) {
    let logits = sub(args.logits, row);
    let visible = visible_columns(args.window, row);
    let cut = find_cut(logits, visible);

    let share = lane_share(visible.x, visible.y);
    var counts = vec2u();
    for (var column = share.x; column < share.y; column++) {
        let order = rank_at(logits, column);
        counts += vec2u(vec2(order > cut.threshold, order == cut.threshold));
    }
    let above = count_lanes(counts.x);
    let chosen = above.total + cut.equal;
    var places = vec2u(above.before, above.total + count_lanes(counts.y).before);

    let indices = sub(args.indices, row);
    let values = sub(args.values, row);
    for (var column = share.x; column < share.y; column++) {
        let order = rank_at(logits, column);
        let place = select(places.y, places.x, order > cut.threshold);
        if order >= cut.threshold && place < chosen {
            write_code(indices, place, column);
            write_bits(values, place, read_bits(logits, column));
        }
        places += vec2u(vec2(order > cut.threshold, order == cut.threshold));
    }
    for (var place = chosen + lane; place < args.k; place += LANES) {
        write_int(indices, place, -1);
        write_bits(values, place, MINUS_INFINITY);
    }
}
