//! Probes of a long sum, such as P times V or a product with weights.

use super::{LARGE, Rig, is_near};
use crate::DType;
use crate::precision::PROMOTED_TERMS;

/// The terms of one sum that are not zero, each with its place.
pub(crate) type Column = Vec<(usize, f64)>;

/// A kernel's sum, into which any terms can be put.
pub(crate) trait Sum {
    /// The number of terms.
    fn length(&self) -> usize;

    /// The kernel's result for each column.
    fn totals(&mut self, rig: &mut Rig, columns: &[Column]) -> Option<Vec<f64>>;
}

/// The types in which a kernel keeps a sum.
pub(crate) struct SumTypes {
    /// The running sum, which is rounded again and again.
    pub accumulator: DType,
    /// The results of the parts into which the sum is split.
    pub partials: DType,
}

/// The number of places and of stretches that are tried along a sum.
const SAMPLES: usize = 8;
/// One of these should be at least two of a kernel's tiles, and less than one part of its split sum.
const DISTANCES: [usize; 3] = [32, 128, 512];

/// A small term between a large one and its negative is lost if the sum is rounded on the way.
fn cancelling(first: usize, middle: usize, last: usize, small: f64) -> Column {
    vec![(first, LARGE), (middle, small), (last, -LARGE)]
}

/// For each triple of places, whether a term 2^-bits times as large as the other two is lost.
/// `None` if the control is lost too, whose term no type rounds away.
fn losses(sum: &mut dyn Sum, rig: &mut Rig, places: &[[usize; 3]], bits: i32) -> Option<Vec<bool>> {
    let mut are_lost = |small: f64| {
        let columns = places.iter().map(|&[a, b, c]| cancelling(a, b, c, small));
        let totals = sum.totals(rig, &Vec::from_iter(columns))?;
        Some(Vec::from_iter(totals.iter().map(|total| !is_near(*total, small, 0.5))))
    };
    let lost = are_lost(LARGE / 2_f64.powi(bits))?;
    let is_sound = !lost.contains(&true) || !are_lost(LARGE / 4.0)?.contains(&true);
    is_sound.then_some(lost)
}

/// The first and the last term, with a place between them that varies from `first` to `last`.
fn across(length: usize, first: usize, last: usize) -> Vec<[usize; 3]> {
    let middle = |sample: usize| first + (last - first) * sample / (SAMPLES - 1);
    (0..SAMPLES).map(|sample| [0, middle(sample), length - 1]).collect()
}

/// Whether the sum is rounded in more than one of its stretches.
fn is_rounded_repeatedly(sum: &mut dyn Sum, rig: &mut Rig, bits: i32) -> Option<bool> {
    let steps = sum.length() - 1;
    let count = SAMPLES.min(steps / 2);
    // The small term stands beside each end in turn, since a kernel may add in either direction.
    let both_ways = |stretch: usize| {
        let [start, end] = [stretch, stretch + 1].map(|edge| steps * edge / count);
        [[start, start + 1, end], [start, end - 1, end]]
    };
    let lost = losses(sum, rig, &Vec::from_iter((0..count).flat_map(both_ways)), bits)?;
    Some(lost.chunks(2).filter(|stretch| stretch.contains(&true)).count() > 1)
}

/// Whether the small term is lost at this place with no other terms in the call, while the large ones
/// cancel without it. Parts of unequal weight are rounded unequally, which would look like a loss.
fn is_lost_alone(sum: &mut dyn Sum, rig: &mut Rig, places: [usize; 3], bits: i32) -> Option<bool> {
    let (small, [a, b, c]) = (LARGE / 2_f64.powi(bits), places);
    let totals = sum.totals(rig, &[small, 0.0].map(|term| cancelling(a, b, c, term)))?;
    Some(!is_near(totals[0], small, 0.5) && totals[1].abs() < small / 2.0)
}

/// Whether a sum that is split is also rounded inside its parts. If a term is lost at some distance
/// from both large ones, the parts are longer than that. Then not every short stretch can hold the end
/// of a part, so a loss in each of them is the accumulator's.
fn is_rounded_within_parts(sum: &mut dyn Sum, rig: &mut Rig, bits: i32) -> Option<bool> {
    let length = sum.length();
    for distance in DISTANCES.into_iter().filter(|distance| 2 * distance < length) {
        let mut is_lost = |places| is_lost_alone(sum, rig, places, bits);
        let mut is_always_lost = is_lost([0, distance, 2 * distance])?;
        for start in (0..2 * distance).step_by(distance / 2) {
            let end = start + distance / 2;
            is_always_lost = is_always_lost
                && (is_lost([start, start + 1, end])? || is_lost([start, end - 1, end])?);
        }
        if is_always_lost {
            return Some(true);
        }
    }
    Some(false)
}

/// A narrow accumulator loses the small term, unless the tile that holds it also ends the sum. Narrow
/// partial results keep it if it has a part to itself, as it does in the middle.
pub(crate) fn sum_types(sum: &mut dyn Sum, rig: &mut Rig) -> Option<SumTypes> {
    let length = Some(sum.length()).filter(|length| *length >= 3)?;
    let mut types = SumTypes { accumulator: DType::F32, partials: DType::F32 };
    for (dtype, bits) in &super::NARROW_TYPES[..2] {
        let places = across(length, 1, length - 2);
        let lost = losses(sum, rig, &places, *bits)?;
        if !lost.contains(&true) {
            break;
        }
        let mut is_running = true;
        for middle in [SAMPLES / 2 - 1, SAMPLES / 2] {
            is_running =
                is_running && lost[middle] && is_lost_alone(sum, rig, places[middle], *bits)?;
        }
        is_running = is_running && is_rounded_repeatedly(sum, rig, *bits)?;
        if is_running || is_rounded_within_parts(sum, rig, *bits)? {
            types.accumulator = *dtype;
        } else {
            types.partials = *dtype;
        }
    }
    Some(types)
}

/// FP8 tensor cores keep about 14 bits. If their sums are never promoted to f32, a term of 2^-16 is
/// lost even where it is far from the large ones.
pub(crate) fn is_unpromoted(sum: &mut dyn Sum, rig: &mut Rig) -> Option<bool> {
    let length = Some(sum.length()).filter(|length| *length > 2 * PROMOTED_TERMS)?;
    let last = (length - 1) / PROMOTED_TERMS * PROMOTED_TERMS - 1;
    Some(!losses(sum, rig, &across(length, PROMOTED_TERMS, last), 16)?.contains(&false))
}

/// Whether results that lie between two values of `out` all go to the one nearer to zero. A result
/// that is merely a little too small does not pass for that, since its error grows with its size.
pub(crate) fn truncates(sum: &mut dyn Sum, rig: &mut Rig, out: DType) -> Option<bool> {
    (sum.length() >= 2 && out.size() == 2).then_some(())?;
    let ulp = 2.0 * out.roundoff() * LARGE;
    let mut columns = Vec::new();
    let mut truncated = Vec::new();
    for large in [1.0, -1.0, 1.75, -1.75].map(|factor| factor * LARGE) {
        for ulps in [0.125, 0.875, 1.75] {
            columns.push(vec![(0, large), (1, (ulps * ulp).copysign(large))]);
            truncated.push(large + (ulps.floor() * ulp).copysign(large));
        }
    }
    Some(sum.totals(rig, &columns)? == truncated)
}

/// Runs every probe of a product with weights, and notes the findings.
pub(crate) fn measure_product(sum: &mut dyn Sum, rig: &mut Rig, is_fp8: bool) -> Option<()> {
    let last = sum.length() - 1;
    for total in sum.totals(rig, &[vec![(0, 1.0)], vec![(last, 1.0)]])? {
        rig.control(total, 1.0);
    }
    let types = sum_types(sum, rig)?;
    rig.measured.note("accumulator", types.accumulator, DType::F32);
    rig.measured.note("partials", types.partials, DType::F32);
    if is_fp8 && types.accumulator == DType::F32 {
        let is_fast = is_unpromoted(sum, rig)?;
        rig.measured.note("fast_accumulation", is_fast, false);
    }
    Some(())
}

/// Notes whether the output is rounded toward zero.
pub(crate) fn measure_rounding(sum: &mut dyn Sum, rig: &mut Rig, out: DType) {
    if let Some(is_truncated) = truncates(sum, rig, out) {
        rig.measured.note("round_toward_zero", is_truncated, false);
    }
}
