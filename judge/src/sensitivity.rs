//! Says how small an error a verdict would have caught. A pass means little if the budgets are so
//! wide that almost any output fits them.

use kernproof_reference::{DType, Element, Expected, Precision, Result, Rule, Scope};
use rayon::prelude::*;

use crate::{Evidence, Measure, rule};

/// A pass that would hold with a larger relative error in the main output proves next to nothing.
pub const LOOSE_ABOVE: f64 = 0.5;

/// The RMS limit of a larger output is estimated from a sample of this size, to keep it cheap.
const MAX_SAMPLE: usize = 2048;
const CHUNK: usize = 1 << 14;
/// Larger errors are all given as this one, since JSON has no infinity.
const LARGEST_ERROR: f64 = 1e30;

/// The exact values of an output, measured in their own budgets.
#[derive(Clone, Copy, Default)]
struct Signal {
    /// How many elements a factor would change.
    scaled: usize,
    /// The largest |value| / bound.
    in_bounds: f64,
    /// Σ (value / sigma)², and the number of elements that have a sigma.
    squares: f64,
    terms: usize,
}

/// The smallest e for which the exact output times 1 + e breaks a bound or the RMS limit.
/// `None` if the output has no budget, or no element that a factor would change.
pub fn detectable_error(expected: &Expected, dtype: DType) -> Option<f64> {
    let Rule::Budget { independent, .. } = expected.rule else { return None };
    let elements = expected.elements.as_slice()?;
    let parts = elements.par_chunks(CHUNK).map(|chunk| Signal::of(chunk, dtype));
    // The parts are added in order, so that every run gives the same figure.
    let signal = Vec::from_par_iter(parts).into_iter().reduce(Signal::merge)?;
    if signal.scaled == 0 {
        return None;
    }
    let by_bound = 1.0 / signal.in_bounds;
    let threshold = rule::threshold_of(sample(elements), independent, dtype);
    let by_rms = threshold / (signal.squares / signal.terms.max(1) as f64).sqrt();
    Some(by_bound.min(by_rms).min(LARGEST_ERROR))
}

/// Whether the declared precision has left an output with next to nothing to catch. It is not to
/// blame if the default precision does about the same, as where sinks bring the output near zero.
pub fn is_loose_by_declaration(
    evidence: &Evidence,
    measure: &Measure,
    scope: &Scope,
) -> Result<bool> {
    let error = measure.detectable_error.unwrap_or_default();
    if error <= LOOSE_ABOVE || scope.precision == Precision::default() {
        return Ok(false);
    }
    let mut undeclared = scope.clone();
    undeclared.precision = Precision::default();
    let expected = evidence.expect(&undeclared)?;
    let own =
        evidence.outputs.iter().zip(&expected).find(|(output, _)| output.name == measure.name);
    let by_default = own.and_then(|(output, expected)| detectable_error(expected, output.dtype));
    Ok(by_default.is_none_or(|by_default| by_default <= LOOSE_ABOVE || error > 2.0 * by_default))
}

impl Signal {
    fn of(elements: &[Element], dtype: DType) -> Self {
        // A value that the output's type holds as zero, or not at all, is the same under any factor.
        let representable = dtype.half_ulp(0.0).next_up()..=dtype.largest();
        let mut signal = Self::default();
        for element in elements {
            let size = element.value.abs();
            signal.terms += usize::from(element.sigma > 0.0);
            if !representable.contains(&size) {
                continue;
            }
            signal.scaled += 1;
            if size > signal.in_bounds * f64::from(element.bound) {
                signal.in_bounds = size / f64::from(element.bound);
            }
            if element.sigma > 0.0 {
                signal.squares += (size / f64::from(element.sigma)).powi(2);
            }
        }
        signal
    }

    fn merge(self, other: Self) -> Self {
        Self {
            scaled: self.scaled + other.scaled,
            in_bounds: self.in_bounds.max(other.in_bounds),
            squares: self.squares + other.squares,
            terms: self.terms + other.terms,
        }
    }
}

/// Elements with a sigma from all over the output. The step is prime, to meet every head and channel.
fn sample(elements: &[Element]) -> impl Iterator<Item = &Element> + Clone {
    const STEP: u64 = 2_654_435_761;
    let place = |draw: usize| (draw as u64 * STEP % elements.len() as u64) as usize;
    let drawn = (0..elements.len().min(MAX_SAMPLE)).map(place).map(|at| &elements[at]);
    drawn.filter(|element| element.sigma > 0.0)
}

/// A relative error as a percentage with two significant digits, such as "0.39%".
pub fn percent(error: f64) -> String {
    let percent = 100.0 * error;
    match percent {
        1000.0.. => "over 1000%".to_owned(),
        ..1e-4 => "under 0.0001%".to_owned(),
        _ => format!("{percent:.*}%", (1.0 - percent.log10().floor()).max(0.0) as usize),
    }
}

/// A line that gives the detectable error of each output. Of several calls, the best one counts.
pub fn describe_sensitivity(outputs: &[Measure]) -> Option<String> {
    let mut errors: Vec<(&Measure, f64)> = Vec::new();
    for output in outputs {
        let Some(error) = output.detectable_error else { continue };
        let is_same = |other: &Measure| other.op == output.op && other.name == output.name;
        match errors.iter_mut().find(|(other, _)| is_same(other)) {
            Some((_, least)) => *least = least.min(error),
            None => errors.push((output, error)),
        }
    }
    let first_op = &errors.first()?.0.op;
    let has_one_op = errors.iter().all(|(output, _)| output.op == *first_op);
    let parts = errors.iter().map(|(output, error)| {
        let owner = if has_one_op { String::new() } else { format!(" of {}", output.op) };
        format!("{} in `{}`{owner}", percent(*error), output.name)
    });
    Some(format!("smallest error caught: {}", Vec::from_iter(parts).join(", ")))
}
