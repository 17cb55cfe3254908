// One weight of a matrix in any format of `linear`.
// uses: exact, tensor

// The values of `WeightFormat`.
const INT4 = 2u;
const INT8 = 3u;
const MXFP4 = 4u;
const MXFP8 = 5u;
const Q8_0 = 7u;
const Q4_0 = 8u;
const Q4_K = 9u;

// Entries that may share an element.
struct Fields {
    // By expert, row and column, whichever way it is stored.
    tensor: Tensor,
    // The rows and the columns that one element spans.
    rows: u32,
    columns: u32,
    bits: u32,
    has_awq_order: u32,
}

struct Matrix {
    codes: Fields,
    scales: Fields,
    zeros: Fields,
    // By expert and column.
    order: Tensor,
    // By expert and row.
    global: Tensor,
    format: u32,
    group_size: u32,
    usual_zero: u32,
    zero_offset: u32,
    @size(16) divides_by_global: u32,
}

// A weight is `code * scale - minimum`. The zero point has been taken off the code.
struct Weight {
    code: Bits,
    scale: Bits,
    minimum: f32,
}

fn entry(fields: Fields, expert: u32, row: u32, column: u32) -> u32 {
    let place = row % fields.rows + column % fields.columns;
    let field = select(place, place / 2 + place % 2 * 4, fields.has_awq_order != 0);
    let element = read_code(sub2(fields.tensor, expert, row / fields.rows), column / fields.columns);
    return (element >> (field * fields.bits)) & (0xFFFFFFFFu >> (32 - fields.bits));
}

fn weight_of(w: Matrix, expert: u32, row: u32, column: u32) -> Weight {
    if w.format >= Q8_0 {
        return ggml_weight(w.format, sub2(w.codes.tensor, expert, row), column);
    }
    let group = select(column / w.group_size, read_count(sub(w.order, expert), column), exists(w.order));
    let code = entry(w.codes, expert, row, column);
    let stored_scale = entry(w.scales, expert, row, group);
    var weight = Weight(decode(w.codes.tensor.format, code), decode(w.scales.tensor.format, stored_scale), 0.0);
    if w.format < INT4 {
        weight.scale = ONE;
    } else if w.format <= INT8 {
        let stored_zero = (entry(w.zeros, expert, row, group) + w.zero_offset) % (2 * w.usual_zero);
        let zero = select(w.usual_zero, stored_zero, exists(w.zeros.tensor));
        weight.code = bits(f32(i32(code) - i32(zero)));
    } else if w.format <= MXFP8 {
        weight.scale = decode_e8m0(stored_scale);
    } else {
        let global = read_bits(sub(w.global, expert), row);
        weight.scale = select(multiply(weight.scale, global), divide(weight.scale, global), w.divides_by_global != 0);
    }
    return weight;
}

fn half_at(bytes: Tensor, at: u32) -> f32 {
    return number(decode(F16, read_code(bytes, at) | (read_code(bytes, at + 1) << 8)));
}

fn signed_at(bytes: Tensor, at: u32) -> f32 {
    return f32(i32(read_code(bytes, at) ^ 128) - 128);
}

fn nibble_at(bytes: Tensor, at: u32, half: u32) -> u32 {
    return (read_code(bytes, at) >> (4 * half)) & 15;
}

// The products here have few enough bits to be exact.
fn ggml_weight(format: u32, row: Tensor, column: u32) -> Weight {
    if format == Q8_0 {
        let start = column / 32 * 34;
        return Weight(bits(signed_at(row, start + 2 + column % 32)), bits(half_at(row, start)), 0.0);
    }
    if format == Q4_0 {
        let start = column / 32 * 18;
        let code = nibble_at(row, start + 2 + column % 16, column / 16 % 2);
        return Weight(bits(f32(code) - 8.0), bits(half_at(row, start)), 0.0);
    }
    let i = column % 256;
    if format == Q4_K {
        let start = column / 256 * 144;
        let j = i / 32;
        let early = vec2u(read_code(row, start + 4 + j % 4), read_code(row, start + 8 + j % 4));
        let late = vec2u(nibble_at(row, start + 12 + j % 4, 0), nibble_at(row, start + 12 + j % 4, 1));
        let factors = vec2f(select(late + early / 64 * 16, early % 64, j < 4));
        let code = nibble_at(row, start + 16 + j / 2 * 32 + i % 32, j % 2);
        return Weight(bits(f32(code)), bits(half_at(row, start) * factors.x), half_at(row, start + 2) * factors.y);
    }
    let start = column / 256 * 210;
    let low = nibble_at(row, start + i / 128 * 64 + i % 64, i / 64 % 2);
    let high = (read_code(row, start + 128 + i / 128 * 32 + i % 32) >> (i / 32 % 4 * 2)) & 3;
    let scale = half_at(row, start + 208) * signed_at(row, start + 192 + i / 16);
    return Weight(bits(f32(low + 16 * high) - 32.0), bits(scale), 0.0);
}
