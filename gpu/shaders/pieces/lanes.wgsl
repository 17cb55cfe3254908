// Sums and maxima over a workgroup, through its memory. Every lane must make the call.
// uses: bits

const INTEGER_SUM = 0u;
const FLOAT_SUM = 1u;
const MAXIMUM = 2u;

var<workgroup> lane_values: array<u32, LANES>;
var<workgroup> octet_values: array<u32, 8>;

struct Scan {
    // Of the lanes before this one.
    before: u32,
    total: u32,
}

fn scan_further(so_far: Scan, operation: u32, x: u32, is_before: bool) -> Scan {
    var total = max(so_far.total, x);
    if operation == INTEGER_SUM {
        total = so_far.total + x;
    } else if operation == FLOAT_SUM {
        total = bits(number(so_far.total) + number(x));
    }
    return Scan(select(so_far.before, total, is_before), total);
}

fn scan_lanes(operation: u32, x: u32) -> Scan {
    lane_values[lane] = x;
    workgroupBarrier();
    var octet = Scan();
    for (var at = 0u; at < 8; at++) {
        octet = scan_further(octet, operation, lane_values[lane / 8 * 8 + at], at < lane % 8);
    }
    if lane % 8 == 0 {
        octet_values[lane / 8] = octet.total;
    }
    workgroupBarrier();
    var whole = Scan();
    for (var at = 0u; at < 8; at++) {
        whole = scan_further(whole, operation, octet_values[at], at < lane / 8);
    }
    return Scan(whole.before + octet.before, whole.total);
}

fn count_lanes(count: u32) -> Scan {
    return scan_lanes(INTEGER_SUM, count);
}

fn sum_of_lanes(x: f32) -> f32 {
    return number(scan_lanes(FLOAT_SUM, bits(x)).total);
}

fn max_of_lanes(x: u32) -> u32 {
    return scan_lanes(MAXIMUM, x).total;
}

// This lane's run of the range from `start` to `end`, so that lanes keep the range's order.
fn lane_share(start: u32, end: u32) -> vec2u {
    return min(start + div_ceil(end - start, LANES) * vec2u(lane, lane + 1), vec2u(end));
}
