//! Expected values and their budgets.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytemuck::Zeroable;
use ndarray::Array2;
use rayon::prelude::*;

use crate::error::require;
use crate::{DType, Format, Output, Result, Tensor};

/// The most elements of one output that the reference computes in one call.
pub const MAX_EXPECTED: usize = 1 << 28;

/// What the reference expects of one output.
///
/// ```
/// use kernproof_reference::{DType, Inputs, Memory, Operation, Params, Scope};
///
/// let mut memory = Memory::default();
/// let outs = memory.add_values(DType::BF16, &[2, 1, 1, 2], &[1.0, 0.0, 3.0, 1.0])?;
/// let lses = memory.add_values(DType::F32, &[2, 1, 1], &[0.0, 0.0])?;
/// let inputs = Inputs::new(&memory, [("outs", &outs), ("lses", &lses)])?;
/// let merge = Operation::named("merge_attention_states")?;
/// let out = merge.expect(&Params::new(), &inputs, &Scope::default())?.remove(0);
///
/// // Find the elements of a kernel's flat output that lie outside their bounds.
/// let got = [2.0, 0.52];
/// let mut wrong = Vec::new();
/// for (start, elements) in out.starts.iter().zip(out.elements.rows()) {
///     for (at, element) in (*start..).zip(elements) {
///         if (got[at] - element.value).abs() > element.bound.into() {
///             wrong.push(at);
///         }
///     }
/// }
/// assert_eq!(wrong, [1]);
/// # Ok::<(), kernproof_reference::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Expected {
    /// The name of the output.
    pub name: &'static str,
    /// How a kernel's output is compared with `elements`.
    pub rule: Rule,
    /// Where each row of `elements` starts in the output, counting in row-major order. What is not
    /// listed keeps its value if the output is written in place, and was out of scope otherwise.
    pub starts: Vec<usize>,
    /// The expected elements, as spans of equal length. `starts` says where each row of this matrix
    /// lies.
    pub elements: Array2<Element>,
    /// How many budgets were widened because a rounding or a selection could go either way.
    pub widened: usize,
    /// Whether an exact output lists only the tokens that the scope chose, as one with a budget does.
    #[doc(hidden)]
    pub follows_scope: bool,
    /// Under [`Rule::Invariant`].
    invariant: Option<Invariant>,
}

/// The outputs that a kernel returned in the right shape, by name.
pub type Returned<'a> = BTreeMap<&'a str, Tensor<'a>>;

/// What is wrong with one span of an output.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    /// Where in the span the fault shows.
    pub column: usize,
    /// Completes "the row ...".
    pub what: String,
}

/// Takes the number of a span, what the kernel left in it, and all that the kernel returned.
type Check = dyn Fn(usize, &[f64], &Returned) -> Option<Fault> + Send + Sync;

#[derive(Clone)]
struct Invariant(Arc<Check>);

impl fmt::Debug for Invariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Invariant")
    }
}

/// How an output is compared.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Rule {
    /// Equal values with equal signs. Any NaN equals any other.
    Exact,
    /// Equal values. The sign of a zero is free.
    Values,
    /// Equal codes of a format. Any NaN code equals any other.
    Codes(Format),
    /// There are several right answers, and the elements are one of them.
    Invariant,
    /// Each element within its bound, and the RMS of error / sigma under its limit.
    #[non_exhaustive]
    Budget {
        /// At most this many of the errors are independent; fewer widen the RMS limit.
        independent: f64,
    },
}

/// One output element.
#[derive(Clone, Copy, Debug, Default, PartialEq, Zeroable)]
#[non_exhaustive]
pub struct Element {
    /// Under a budget, NaN means that any value is right.
    pub value: f64,
    /// How far an honest kernel may be from `value`.
    pub bound: f32,
    /// The RMS of an honest kernel's error.
    pub sigma: f32,
}

impl Expected {
    /// Zeroed elements for `rows` spans of `width` elements, where `start` gives each span's place.
    pub(crate) fn new(
        name: &'static str,
        rule: Rule,
        (rows, width): (usize, usize),
        start: impl FnMut(usize) -> usize,
    ) -> Result<Self> {
        require_room(name, rows, width)?;
        let rows = if width == 0 { 0 } else { rows };
        let starts = (0..rows).map(start).collect();
        // Zeroed pages are not mapped until the threads that fill them touch them.
        let elements = Array2::from_shape_vec((rows, width), bytemuck::zeroed_vec(rows * width));
        Ok(Self {
            name,
            rule,
            starts,
            elements: elements.expect("one element for each place"),
            widened: 0,
            follows_scope: false,
            invariant: None,
        })
    }

    /// Every element of an exact output, in row-major order.
    pub(crate) fn whole(
        output: &Output,
        rule: Rule,
        values: impl IntoIterator<Item = f64>,
    ) -> Result<Self> {
        let (width, rows) =
            output.shape.split_last().map_or((1, 1), |(last, rest)| (*last, rest.iter().product()));
        let mut expected = Self::new(output.name, rule, (rows, width), |row| row * width)?;
        expected
            .flat_mut()
            .iter_mut()
            .zip(values)
            .for_each(|(element, value)| *element = Element::exact(value));
        Ok(expected)
    }

    /// Every head of the listed tokens of a [tokens, heads, width] output, each error independent.
    pub(crate) fn per_head(
        name: &'static str,
        tokens: &[usize],
        heads: usize,
        width: usize,
    ) -> Result<Self> {
        let rows = tokens.len() * heads;
        let rule = Rule::Budget { independent: rows as f64 * width as f64 };
        Self::new(name, rule, (rows, width), |row| {
            (tokens[row / heads] * heads + row % heads) * width
        })
    }

    /// The listed rows of a matrix, filled in parallel.
    pub(crate) fn by_rows(
        output: &Output,
        rule: Rule,
        rows: &[usize],
        fill: impl Fn(usize, &mut [Element]) -> Result<()> + Sync,
    ) -> Result<Self> {
        let width = output.shape.last().copied().unwrap_or(1);
        let mut expected =
            Self::new(output.name, rule, (rows.len(), width), |at| rows[at] * width)?;
        expected.fill_spans(&fill)?;
        Ok(expected)
    }

    fn fill_spans(
        &mut self,
        fill: &(dyn Fn(usize, &mut [Element]) -> Result<()> + Sync),
    ) -> Result<()> {
        let width = self.elements.ncols().max(1);
        let spans = self.flat_mut().par_chunks_mut(width).enumerate();
        first_error(spans.map(|(span, elements)| fill(span, elements))).map(drop)
    }

    /// Every row of a tensor, filled in parallel.
    pub(crate) fn all_rows(
        output: &Output,
        rule: Rule,
        fill: impl Fn(usize, &mut [Element]) -> Result<()> + Sync,
    ) -> Result<Self> {
        let (width, rows) =
            output.shape.split_last().map_or((1, 1), |(last, rest)| (*last, rest.iter().product()));
        require_room(output.name, rows, width)?;
        Self::by_rows(output, rule, &Vec::from_iter(0..rows), fill)
    }

    /// Judges each span by `check`, not by its elements.
    pub(crate) fn judged_by(
        self,
        check: impl Fn(usize, &[f64], &Returned) -> Option<Fault> + Send + Sync + 'static,
    ) -> Self {
        Self { rule: Rule::Invariant, invariant: Some(Invariant(Arc::new(check))), ..self }
    }

    /// What breaks the invariant in one span, if the rule is one.
    #[doc(hidden)]
    pub fn fault(&self, span: usize, got: &[f64], returned: &Returned) -> Option<Fault> {
        self.invariant.as_ref()?.0(span, got, returned)
    }

    pub(crate) fn flat_mut(&mut self) -> &mut [Element] {
        self.elements.as_slice_mut().expect("allocated in row-major order")
    }
}

impl Rule {
    /// How far `got` is from the expected element of an output of type `dtype`. It is never NaN.
    /// Under a rule without a budget it is 0 or infinite.
    #[doc(hidden)]
    #[inline]
    pub fn error(self, dtype: DType, got: f64, expected: &Element) -> f64 {
        let value = expected.value;
        let both_nan = got.is_nan() && value.is_nan();
        let agrees = match self {
            Self::Budget { .. } if (got - value).is_finite() => return (got - value).abs(),
            Self::Budget { .. } if value.is_nan() => true,
            // An infinity is right where the value, or a legal neighbour, overflows the type.
            Self::Budget { .. } => {
                got == dtype.round(value + f64::from(expected.bound).copysign(value))
            }
            Self::Codes(format) => {
                let is_nan =
                    |code: f64| code < format.codes() as f64 && format.decode(code as u16).is_nan();
                got == value || (is_nan(got) && is_nan(value))
            }
            Self::Values => got == value || both_nan,
            // An invariant judges whole rows. One element can only be compared with our own answer.
            Self::Exact | Self::Invariant => got.to_bits() == value.to_bits() || both_nan,
        };
        if agrees { 0.0 } else { f64::INFINITY }
    }

    /// A budget whose `count` errors are independent of one another.
    pub(crate) fn independent(count: usize) -> Self {
        Self::Budget { independent: count as f64 }
    }
}

pub(crate) fn require_room(name: &str, rows: usize, width: usize) -> Result<()> {
    require!(
        rows.saturating_mul(width.max(1)) <= MAX_EXPECTED,
        "output `{name}` has {rows} x {width} elements, past the limit of 2^{}",
        MAX_EXPECTED.ilog2()
    );
    Ok(())
}

/// Runs all the work, and reports the same error whatever its order was.
pub(crate) fn first_error<T: Send>(
    results: impl IndexedParallelIterator<Item = Result<T>>,
) -> Result<Vec<T>> {
    results.collect::<Vec<_>>().into_iter().collect()
}

impl Element {
    #[inline(always)]
    pub(crate) fn exact(value: f64) -> Self {
        Self { value, bound: 0.0, sigma: 0.0 }
    }
}
