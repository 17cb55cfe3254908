//! Applies the pass rule to one output, and says how much of its budget it used.

use kernproof_reference::{Element, Expected, Output, Returned, Rule, Tensor};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::padding::{Padding, token_size};
use crate::{invariant, rule, sensitivity};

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
    /// The smallest e for which the exact output times 1 + e would fail. It is absent if the output
    /// has no budget, or holds only zeros.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detectable_error: Option<f64>,
    /// It is the main output, and the declared precision has left it with next to nothing to catch.
    #[serde(skip)]
    pub is_loose_by_declaration: bool,
    #[serde(skip)]
    pub not_finite: usize,
    #[serde(skip)]
    pub(crate) budgeted: bool,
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
    /// What the first row lacks, if every such row is a selection that only lacks better candidates.
    pub omission: Option<String>,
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
    let spans = expected.starts.par_iter().enumerate().with_min_len(64);
    let tallies = spans.map_init(
        || vec![0.0; width],
        |values, (span, &start)| {
            got.read(start, values);
            let mut tally = Tally::default();
            for (at, (&got, element)) in
                (start..).zip(values.iter().zip(expected.elements.row(span)))
            {
                tally.add(at, got, element, expected.rule.error(output.dtype, got, element));
            }
            tally
        },
    );
    let tally = tallies.reduce(Tally::default, Tally::merge);

    let rms = (tally.squares / tally.terms.max(1) as f64).sqrt();
    Measure {
        op: op.to_owned(),
        name: output.name.to_owned(),
        elements: expected.elements.len(),
        outside: tally.outside,
        widened: expected.widened,
        bound_used: tally.ratio,
        rms_used: rule::rms_used(expected, output.dtype, rms),
        worst: tally.worst.map(|(at, value, element)| Worst {
            index: got.view.index_of(at),
            got: value,
            expected: element.value,
            bound: element.bound,
        }),
        detectable_error: sensitivity::detectable_error(expected, output.dtype),
        is_loose_by_declaration: false,
        not_finite: tally.not_finite,
        budgeted: matches!(expected.rule, Rule::Budget { .. }),
        broken: None,
    }
}

fn or_infinite<'de, D: Deserializer<'de>, T: Deserialize<'de> + From<f32>>(
    source: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(source)?.unwrap_or(f32::INFINITY.into()))
}

/// The first NaN in an output that the reference computed only in part.
pub fn nan_outside_scope(
    output: &Output,
    expected: &Expected,
    got: Tensor,
    padding: Option<&Padding>,
) -> Option<String> {
    if !rule::forbids_nan(output, expected) {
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
    let size = token_size(&output.shape);
    let is_padding = |at: &usize| padding.is_some_and(|tokens| tokens.contains(&(at / size)));
    let first = rows.flatten().filter(|at| !is_padding(at)).min()?;
    Some(format!("`{}`{:?} is NaN or was never written", output.name, got.view.index_of(first)))
}

impl Tally {
    #[inline]
    fn add(&mut self, at: usize, got: f64, element: &Element, error: f64) {
        if element.sigma > 0.0 {
            self.squares += (error / f64::from(element.sigma)).powi(2);
            self.terms += 1;
        }
        let ratio = rule::share_of_bound(error, element);
        self.outside += usize::from(ratio > 1.0);
        self.not_finite += usize::from(ratio > 1.0 && !got.is_finite());
        if ratio > self.ratio {
            self.ratio = ratio;
            self.worst = Some((at, got, *element));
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
            (true, used) => {
                let [got, expected] = [got, expected].map(|value| digits(*value, 7));
                let text =
                    format!("is {got}, expected {expected} ± {}", digits(f64::from(*bound), 3));
                match used {
                    f64::INFINITY => text,
                    _ => format!("{text} ({} times the budget)", digits(used, 3)),
                }
            }
        };
        Some(format!("`{name}`: {what}\nworst: {name}{index:?} {worst}"))
    }
}

/// Rounds to `count` significant digits. Only a very large or very small number gets an exponent.
fn digits(value: f64, count: usize) -> String {
    let with_exponent = format!("{value:.*e}", count - 1);
    match with_exponent.parse::<f64>() {
        Ok(rounded) if rounded == 0.0 || (1e-4..1e6).contains(&rounded.abs()) => {
            rounded.to_string()
        }
        _ => with_exponent,
    }
}
