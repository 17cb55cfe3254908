//! The pass rule for the values of one output.

use kernproof_reference::{DType, Element, Expected, Output, Returned, Rule, Tensor};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::invariant;

/// The limit on the RMS of error / sigma, where many errors are independent.
const RMS_LIMIT: f64 = 1.25;
/// The RMS of n independent normal errors passes 1 + this / sqrt(n) about once in 10^9 times.
const RMS_SCATTER: f64 = 4.3;

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Measure {
    pub op: String,
    pub name: String,
    /// How many elements were judged, and how many of them are outside their bounds.
    pub elements: usize,
    pub outside: usize,
    /// How many budgets were widened because a decision could go either way.
    #[serde(default)]
    pub widened: usize,
    /// The largest error / bound, and the RMS of error / sigma over its limit. Either fails above 1.
    /// In JSON, a number that is not finite is null.
    #[schemars(with = "Option<f64>")]
    #[serde(deserialize_with = "or_infinite")]
    pub bound_used: f64,
    #[schemars(with = "Option<f64>")]
    #[serde(deserialize_with = "or_infinite")]
    pub rms_used: f64,
    pub worst: Option<Worst>,
    #[serde(skip)]
    pub not_finite: usize,
    /// The RMS of error / sigma at which `rms_used` would be 1.
    #[serde(skip)]
    pub rms_limit: f64,
    #[serde(skip)]
    pub(super) budgeted: bool,
    #[serde(skip)]
    pub broken: Option<Broken>,
}

/// The first row that breaks an invariant.
#[derive(Debug)]
pub struct Broken {
    pub start: usize,
    pub row: Vec<f64>,
    pub finding: String,
    /// Where each such row goes wrong, counting elements in row-major order.
    pub faults: Vec<usize>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Worst {
    pub index: Vec<usize>,
    #[schemars(with = "Option<f64>")]
    #[serde(deserialize_with = "or_infinite")]
    pub got: f64,
    #[schemars(with = "Option<f64>")]
    #[serde(deserialize_with = "or_infinite")]
    pub expected: f64,
    #[schemars(with = "Option<f32>")]
    #[serde(deserialize_with = "or_infinite")]
    pub bound: f32,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    outside: usize,
    not_finite: usize,
    /// Σ (error / sigma)², and the number of its terms.
    squares: f64,
    terms: usize,
    ratio: f64,
    /// The element's number, what it holds, and what it should.
    worst: Option<(usize, f64, Element)>,
}

pub fn measure(op: &str, output: &Output, expected: &Expected, returned: &Returned) -> Measure {
    let got = returned[output.name];
    if expected.rule == Rule::Invariant {
        return Measure { op: op.to_owned(), ..invariant::measure(expected, got, returned) };
    }
    let width = expected.elements.ncols();
    let runs = expected.starts.par_iter().enumerate().with_min_len(64);
    let tallies = runs.map_init(
        || vec![0.0; width],
        |values, (run, &start)| {
            got.read(start, values);
            let mut tally = Tally::default();
            for (at, (&got, element)) in
                (start..).zip(values.iter().zip(expected.elements.row(run)))
            {
                tally.add(at, got, element, expected.rule.error(output.dtype, got, element));
            }
            tally
        },
    );
    let tally = tallies.reduce(Tally::default, Tally::merge);

    let rms = (tally.squares / tally.terms.max(1) as f64).sqrt();
    let limit = |independent: f64| RMS_LIMIT.max(1.0 + RMS_SCATTER / independent.max(1.0).sqrt());
    let rms_used = match expected.rule {
        // Allowing for errors that are alike takes two passes, so it is done only when it matters.
        Rule::Budget { independent, .. } if rms > RMS_LIMIT => {
            let unlucky = unlucky_rounding(expected, output.dtype) / tally.terms as f64;
            (rms * rms - unlucky.max(0.0)).max(0.0).sqrt()
                / limit(independent.min(distinct(expected)))
        }
        Rule::Budget { independent, .. } => rms / limit(independent),
        _ => 0.0,
    };
    Measure {
        op: op.to_owned(),
        name: output.name.to_owned(),
        elements: expected.elements.len(),
        outside: tally.outside,
        widened: expected.widened,
        bound_used: tally.ratio,
        rms_used,
        worst: tally.worst.map(|(at, value, element)| Worst {
            index: got.view.index_of(at),
            got: value,
            expected: element.value,
            bound: element.bound,
        }),
        not_finite: tally.not_finite,
        rms_limit: rms / rms_used,
        budgeted: matches!(expected.rule, Rule::Budget { .. }),
        broken: None,
    }
}

pub fn is_outside(rule: Rule, dtype: DType, got: f64, expected: &Element) -> bool {
    rule.error(dtype, got, expected) > f64::from(expected.bound)
}

/// The error as a share of the bound.
pub fn bound_used(rule: Rule, dtype: DType, got: f64, expected: &Element) -> f64 {
    share(rule.error(dtype, got, expected), expected)
}

#[inline]
fn share(error: f64, expected: &Element) -> f64 {
    if error == 0.0 { 0.0 } else { error / f64::from(expected.bound) }
}

fn or_infinite<'de, D: Deserializer<'de>, T: Deserialize<'de> + From<f32>>(
    source: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(source)?.unwrap_or(f32::INFINITY.into()))
}

/// How many different values the output effectively holds: equal values have equal errors.
fn distinct(expected: &Expected) -> f64 {
    let mut counts = vec![0_u32; 1 << 16];
    for element in expected.elements.iter().filter(|element| element.sigma > 0.0) {
        counts[((element.value as f32).to_bits().wrapping_mul(0x9E37_79B1) >> 16) as usize] += 1;
    }
    let sum = |power: i32| counts.iter().map(|count| f64::from(*count).powi(power)).sum::<f64>();
    sum(1).powi(2) / sum(2)
}

/// How far Σ (error / sigma)² of the correctly rounded result exceeds its share of sigma. Values
/// that crowd near one midpoint all round by nearly half an ulp, instead of by a uniform amount.
fn unlucky_rounding(expected: &Expected, dtype: DType) -> f64 {
    let excess = |&Element { value, sigma, .. }: &Element| {
        let (error, half_ulp) = ((dtype.round(value) - value).abs(), dtype.half_ulp(value));
        (error.min(half_ulp).powi(2) - half_ulp.powi(2) / 3.0) / f64::from(sigma).powi(2)
    };
    expected.elements.iter().filter(|element| element.sigma > 0.0).map(excess).sum()
}

/// The tokens that the reference did not compute must at least have been written, without NaN.
pub fn nan_outside_scope(output: &Output, expected: &Expected, got: Tensor) -> Option<String> {
    if output.in_place || output.partly_free || expected.elements.len() == got.view.count() {
        return None;
    }
    let width = got.view.width();
    let rows = (0..got.view.rows()).into_par_iter().map_init(
        || vec![0.0; width],
        |values, row| {
            got.read(row * width, values);
            values.iter().position(|x| x.is_nan()).map(|at| row * width + at)
        },
    );
    let first = rows.flatten().min()?;
    Some(format!("`{}`{:?} is NaN or was never written", output.name, got.view.index_of(first)))
}

impl Tally {
    #[inline]
    fn add(&mut self, at: usize, got: f64, element: &Element, error: f64) {
        if element.sigma > 0.0 {
            self.squares += (error / f64::from(element.sigma)).powi(2);
            self.terms += 1;
        }
        let ratio = share(error, element);
        self.outside += usize::from(ratio > 1.0);
        self.not_finite += usize::from(ratio > 1.0 && !got.is_finite());
        if ratio > self.ratio {
            (self.ratio, self.worst) = (ratio, Some((at, got, *element)));
        }
    }

    /// Of two equally bad elements the earlier is kept, whatever the order of the work.
    fn merge(self, other: Self) -> Self {
        let place = |tally: &Self| tally.worst.map(|worst| worst.0);
        let first =
            self.ratio > other.ratio || (self.ratio == other.ratio && place(&self) < place(&other));
        Self {
            outside: self.outside + other.outside,
            not_finite: self.not_finite + other.not_finite,
            squares: self.squares + other.squares,
            terms: self.terms + other.terms,
            ..if first { self } else { other }
        }
    }
}

impl Measure {
    pub fn used(&self) -> f64 {
        self.bound_used.max(self.rms_used)
    }

    pub fn fails(&self) -> bool {
        self.used() > 1.0
    }

    /// It fails, but in a way that coarser arithmetic might explain.
    pub fn is_imprecise(&self) -> bool {
        self.budgeted && self.bound_used.is_finite() && self.fails()
    }

    pub fn finding(&self) -> Option<String> {
        if let Some(broken) = &self.broken {
            return Some(broken.finding.clone());
        }
        let Self { ref name, elements, outside, not_finite, rms_used, .. } = *self;
        let Worst { index, got, expected, bound } = self.worst.as_ref()?;
        let what = match outside {
            0 if rms_used <= 1.0 => return None,
            0 => format!(
                "every element is within its bound, but the RMS error is {rms_used:.2} times its limit"
            ),
            _ if !self.budgeted => format!("{outside} of {elements} elements differ"),
            _ if not_finite > 0 => format!(
                "{outside} of {elements} elements are outside their budget, \
                 {not_finite} of them NaN, infinite or never written"
            ),
            _ => format!("{outside} of {elements} elements are outside their budget"),
        };
        let worst = match (self.budgeted, self.bound_used) {
            (false, _) => format!("is {got:?}, expected exactly {expected:?}"),
            (true, f64::INFINITY) => format!("is {got:.6e}, expected {expected:.6e} ± {bound:.2e}"),
            (true, used) => format!(
                "is {got:.6e}, expected {expected:.6e} ± {bound:.2e} ({used:.1} times the budget)"
            ),
        };
        Some(format!("`{name}`: {what}\nworst: {name}{index:?} {worst}"))
    }
}
