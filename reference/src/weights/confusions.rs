//! The known misreadings of a weight format. Every operation that takes weights has them.

use super::matrix::Row;
use super::quantizer::tiled_index;
use super::{Matrix, WeightFormat};
use crate::confusion::Misread;
use crate::{Expected, Format, Op, Scope};

/// An operation whose problem holds weights.
pub(crate) trait TakesWeights: Op {
    fn matrices<'a, 'b>(problem: &'b mut Self::Problem<'a>) -> Vec<&'b mut Matrix<'a>>;
}

/// Changes a matrix. `None` if the misreading does not apply to it.
type Change = fn(&mut Matrix) -> Option<()>;

pub(crate) fn misread<O: TakesWeights>(
    call: &Misread,
    scope: &Scope,
    change: Change,
) -> Option<Vec<Expected>> {
    let mut problem = call.problem::<O>()?;
    let changed = O::matrices(&mut problem).into_iter().filter_map(change).count();
    (changed > 0).then(|| O::expect(&problem, scope).ok())?
}

/// An operation's own confusions, followed by those of the formats.
macro_rules! with_weight_confusions {
    ($op:ty; $($own:expr),* $(,)?) => {
        $crate::weights::confusions::with_weight_confusions!(@list $op; [$($own),*];
            nibbles_swapped, "nibbles-swapped", "takes the high half of each byte first";
            codes_signed, "codes-signed", "reads the unsigned codes of the weights as signed ones";
            zeros_ignored, "zeros-ignored", "ignores the zero points";
            zeros_one_higher, "zeros-one-too-high",
                "adds 1 to the zero points, as if `gptq_v2` were `gptq`";
            zeros_one_lower, "zeros-one-too-low",
                "takes zero points that are 1 too low, as if `gptq` were `gptq_v2`";
            act_order_ignored, "act-order-ignored", "takes runs of columns for groups, and ignores their list";
            q4_0_as_nibbles, "q4-0-as-nibbles", "takes the two codes in a byte of `q4_0` for neighbours";
            minimum_ignored, "minimum-ignored", "does not subtract the minimums of `q4_k`";
            global_ignored, "global-scale-ignored", "ignores the global scale of the weights";
            global_inverted, "global-scale-inverted", "takes the reciprocal of the weights' global scale";
            global_of_first_row, "global-scale-of-first-row", "gives all rows the global scale of the first";
            exponent_higher, "e8m0-one-too-high", "takes 126 for the bias of E8M0, and so doubles the scales";
            exponent_lower, "e8m0-one-too-low", "takes 128 for the bias of E8M0, and so halves the scales";
            scales_as_tiled, "scales-read-as-tiled", "reads linear block scales as if their layout were 128x4";
        )
    };
    (@list $op:ty; [$($own:expr),*]; $($change:ident, $name:literal, $text:literal;)*) => {
        &[$($own,)* $($crate::Confusion::computed($name, $text, |call, scope| {
            use $crate::weights::confusions as known;
            known::misread::<$op>(call, scope, known::$change)
        })),*]
    };
}
pub(crate) use with_weight_confusions;

fn in_each_row(
    matrix: &mut Matrix,
    applies: bool,
    misread: fn(&Matrix, [usize; 2], &mut Row),
) -> Option<()> {
    applies.then(|| matrix.misread = misread)
}

/// The number of codes of an integer format.
fn levels(matrix: &Matrix) -> f64 {
    2.0 * f64::from(matrix.format.zero())
}

pub(crate) fn nibbles_swapped(matrix: &mut Matrix) -> Option<()> {
    let applies = matrix.format.has_nibbles() && !matrix.codes.fields.spans_rows;
    in_each_row(matrix, applies, |_, _, row| row.codes.chunks_mut(2).for_each(<[f64]>::reverse))
}

pub(crate) fn codes_signed(matrix: &mut Matrix) -> Option<()> {
    in_each_row(matrix, matrix.format.is_integer(), |matrix, _, row| {
        let levels = levels(matrix);
        row.codes.iter_mut().for_each(|code| *code = (*code + levels / 2.0) % levels);
    })
}

pub(crate) fn zeros_ignored(matrix: &mut Matrix) -> Option<()> {
    matrix.zero.take().map(drop)
}

pub(crate) fn zeros_one_higher(matrix: &mut Matrix) -> Option<()> {
    in_each_row(matrix, matrix.format.is_integer(), |matrix, _, row| shift_zeros(matrix, row, 1.0))
}

pub(crate) fn zeros_one_lower(matrix: &mut Matrix) -> Option<()> {
    in_each_row(matrix, matrix.format.is_integer(), |matrix, _, row| shift_zeros(matrix, row, -1.0))
}

/// A zero point in a packed field wraps around.
fn shift_zeros(matrix: &Matrix, row: &mut Row, shift: f64) {
    let wraps = matrix.packing.has_words(matrix.format);
    for zero in row.groups.iter_mut().map(|group| &mut group.zero) {
        *zero = if wraps { (*zero + shift).rem_euclid(levels(matrix)) } else { *zero + shift };
    }
}

pub(crate) fn act_order_ignored(matrix: &mut Matrix) -> Option<()> {
    matrix.group.take().map(drop)
}

pub(crate) fn q4_0_as_nibbles(matrix: &mut Matrix) -> Option<()> {
    in_each_row(matrix, matrix.format == WeightFormat::Q4_0, |_, _, row| {
        for block in row.codes.chunks_mut(32) {
            let mixed: [f64; 32] = std::array::from_fn(|i| block[i / 2 + i % 2 * 16]);
            block.copy_from_slice(&mixed);
        }
    })
}

pub(crate) fn minimum_ignored(matrix: &mut Matrix) -> Option<()> {
    in_each_row(matrix, matrix.format == WeightFormat::Q4K, |_, _, row| {
        row.groups.iter_mut().for_each(|group| group.minimum = 0.0);
    })
}

pub(crate) fn global_ignored(matrix: &mut Matrix) -> Option<()> {
    matrix.global.take().map(drop)
}

pub(crate) fn global_inverted(matrix: &mut Matrix) -> Option<()> {
    in_each_row(matrix, matrix.global.is_some(), |_, _, row| row.global = row.global.recip())
}

pub(crate) fn global_of_first_row(matrix: &mut Matrix) -> Option<()> {
    in_each_row(matrix, matrix.global?.view.width() > 1, |matrix, [expert, _], row| {
        row.global = matrix.global.map_or(1.0, |global| global.get(expert * matrix.rows));
    })
}

pub(crate) fn exponent_higher(matrix: &mut Matrix) -> Option<()> {
    in_each_row(matrix, matrix.format.is_mx(), |_, _, row| row.global = 2.0)
}

pub(crate) fn exponent_lower(matrix: &mut Matrix) -> Option<()> {
    in_each_row(matrix, matrix.format.is_mx(), |_, _, row| row.global = 0.5)
}

/// With partial tiles, such a kernel would read past the scales.
pub(crate) fn scales_as_tiled(matrix: &mut Matrix) -> Option<()> {
    let has_whole_tiles = matrix.rows.is_multiple_of(128) && matrix.groups().is_multiple_of(4);
    let applies = has_whole_tiles && matrix.format.code_format().is_some();
    in_each_row(matrix, applies, |matrix, [expert, number], row| {
        let (Some(scales), count) = (matrix.scale, matrix.groups()) else { return };
        for (at, group) in row.groups.iter_mut().enumerate() {
            let place = expert * matrix.rows * count + tiled_index([number, at], count);
            let scale = scales.tensor.get(place);
            group.scale =
                if matrix.format.is_mx() { Format::E8M0.decode(scale as u16) } else { scale };
        }
    })
}
