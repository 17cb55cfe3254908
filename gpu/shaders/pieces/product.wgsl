// A product of 64 rows by 64 columns, tiled through workgroup memory and summed in f32. Each lane
// stages one row and one column, and keeps 8 x 8 of the sums. The kernel defines `row_quad` and
// `column_quad`: four terms of the lane's row or column, with zeros past its end.

const SIDE = LANES;
// The terms that are staged at a time.
const DEPTH = 32u;
const STAGED_COLUMNS = SIDE * DEPTH / 4;

// Quad q of row r is at q * SIDE + r. It holds the operands, and then the result.
var<workgroup> tile: array<vec4f, SIDE * SIDE / 4>;

// Each matrix has a vector for each of four rows.
struct Sums {
    upper_left: mat4x4f,
    upper_right: mat4x4f,
    lower_left: mat4x4f,
    lower_right: mat4x4f,
}

fn first_own_row() -> u32 {
    return lane / 8 * 8;
}

fn first_own_column() -> u32 {
    return lane % 8 * 8;
}

fn four_of_tile(first: u32) -> mat4x4f {
    return mat4x4f(tile[first], tile[first + 1], tile[first + 2], tile[first + 3]);
}

// Adds one quad of terms. `left` and `right` have a vector of four columns for each term.
fn accumulate(sums: Sums, quad: u32, left: mat4x4f, right: mat4x4f) -> Sums {
    let upper = four_of_tile(quad * SIDE + first_own_row());
    let lower = four_of_tile(quad * SIDE + first_own_row() + 4);
    return Sums(
        sums.upper_left + left * upper,
        sums.upper_right + right * upper,
        sums.lower_left + left * lower,
        sums.lower_right + right * lower,
    );
}

// Entry i is of the lane's row i % 8 and its quad of columns i / 8.
fn quads_of(sums: Sums) -> array<vec4f, 16> {
    return array(
        sums.upper_left[0], sums.upper_left[1], sums.upper_left[2], sums.upper_left[3],
        sums.lower_left[0], sums.lower_left[1], sums.lower_left[2], sums.lower_left[3],
        sums.upper_right[0], sums.upper_right[1], sums.upper_right[2], sums.upper_right[3],
        sums.lower_right[0], sums.lower_right[1], sums.lower_right[2], sums.lower_right[3],
    );
}

// Leaves the product of the first `rows` rows in the tile.
fn multiply_into_tile(rows: u32, depth: u32) {
    let has_rows = first_own_row() < rows;
    var sums = Sums();
    for (var first = 0u; first < depth; first += DEPTH) {
        let quads = div_ceil(min(depth - first, DEPTH), 4);
        let own_quads = select(0, quads, has_rows);
        workgroupBarrier();
        for (var quad = 0u; quad < own_quads; quad++) {
            tile[quad * SIDE + lane] = row_quad(first + 4 * quad);
        }
        for (var quad = 0u; quad < quads; quad++) {
            tile[STAGED_COLUMNS + quad * SIDE + lane] = column_quad(first + 4 * quad);
        }
        workgroupBarrier();
        for (var quad = 0u; quad < own_quads; quad++) {
            let columns = STAGED_COLUMNS + quad * SIDE + first_own_column();
            let left = transpose(four_of_tile(columns));
            sums = accumulate(sums, quad, left, transpose(four_of_tile(columns + 4)));
        }
    }
    workgroupBarrier();
    var result = quads_of(sums);
    for (var at = 0u; at < select(0u, 16u, has_rows); at++) {
        tile[(first_own_column() / 4 + at / 8) * SIDE + first_own_row() + at % 8] = result[at];
    }
    workgroupBarrier();
}

fn tile_entry(row: u32, column: u32) -> f32 {
    return tile[column / 4 * SIDE + row][column % 4];
}

// Only the lane of a row's number may change it.
fn set_own_entry(column: u32, x: f32) {
    tile[column / 4 * SIDE + lane][column % 4] = x;
}
