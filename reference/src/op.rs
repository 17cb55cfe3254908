//! The trait that describes an operation on tensors.

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bind::Binder;
use crate::params::parse_params;
use crate::probe::Probe;
use crate::{Confusion, Expected, Inputs, Output, Params, Result, Scope};

/// Everything that the reference knows of one operation on tensors.
///
/// An implementation is a unit struct in the operation's own module, and one line of
/// `ops/mod.rs` registers it. What every operation needs has no default, so it cannot be forgotten.
pub trait Op {
    /// The name in case ids, files and adapters.
    const NAME: &'static str;
    /// The names of all input tensors, optional ones included.
    const INPUTS: &'static [&'static str];
    /// The names of all output tensors, optional ones included.
    const OUTPUTS: &'static [&'static str];
    /// Common ways to misread the operation. A wrong result is compared with each, to name its cause.
    const CONFUSIONS: &'static [Confusion];
    /// The optional features that give up accuracy.
    const APPROXIMATIONS: &'static [Approximation];
    /// What measures a kernel's arithmetic. Without probes, only rounding toward zero is measured.
    const PROBE: Option<Probe>;
    /// The features that came after the operation's first release.
    const ADDITIONS: &'static [Addition] = &[];
    /// Whether a tight case needs no rounding at all. It is false if a step always rounds, as a norm does.
    const IS_EXACT_WHEN_TIGHT: bool = true;
    /// Whether the probes always note `intermediates`. A measured precision then starts from f32.
    const MEASURES_INTERMEDIATES: bool = false;

    /// The parameters. The comments on its fields become `docs/reference.md`.
    type Params: Default + Serialize + DeserializeOwned + JsonSchema;
    /// A validated call. Back ends share it with the reference.
    type Problem<'a>;

    /// Computes every output with its budget, in the order of [`Self::outputs`].
    fn expect(problem: &Self::Problem<'_>, scope: &Scope) -> Result<Vec<Expected>>;

    /// The shape and the type of each output.
    fn outputs(problem: &Self::Problem<'_>) -> Vec<Output>;

    /// The least that any kernel has to do for this call.
    fn work(problem: &Self::Problem<'_>) -> Work;

    /// Validates the parameters, and takes the input tensors from `binder`.
    fn bind<'a>(params: Self::Params, binder: &mut Binder<'a, '_>) -> Result<Self::Problem<'a>>;

    /// The parameters as a kernel gets them, with the defaults that depend on tensors filled in.
    fn params(problem: &Self::Problem<'_>) -> Self::Params;

    /// Parses and validates a call. Operations do not override this.
    fn problem<'a>(params: &Params, inputs: &Inputs<'a>) -> Result<Self::Problem<'a>> {
        Self::bind(parse_params(params)?, &mut Binder::new(inputs, Self::INPUTS)?)
    }
}

/// The least arithmetic and memory traffic that a call needs, whichever kernel serves it.
#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    /// Two for each term of a matrix product. Masked terms do not count.
    pub flop: f64,
    /// Whether both operands of the products are FP8.
    pub is_fp8: bool,
    /// The tensors of which the call uses only a part, each with the share of its bytes.
    pub partly_used: Vec<(&'static str, f64)>,
}

impl Work {
    /// The work of an operation without a matrix product: it only moves its tensors.
    pub(crate) const MEMORY_ONLY: Self = Self { flop: 0.0, is_fp8: false, partly_used: Vec::new() };

    /// The work of matrix products that have this number of terms in all.
    pub(crate) fn products(multiply_adds: f64, is_fp8: bool) -> Self {
        Self { flop: 2.0 * multiply_adds, is_fp8, ..Self::MEMORY_ONLY }
    }

    /// Notes that the call uses only `used` of the `total` equal parts of each named tensor.
    pub(crate) fn using(mut self, names: &[&'static str], used: usize, total: usize) -> Self {
        let share = used as f64 / total.max(1) as f64;
        self.partly_used.extend(names.iter().map(|name| (*name, share)));
        self
    }
}

/// An optional feature that gives up accuracy.
#[derive(Debug)]
pub struct Approximation {
    /// What reports call it.
    pub name: &'static str,
    /// The parameters that turn it off, as JSON.
    pub(crate) off: &'static str,
}

impl Approximation {
    /// The parameters that turn it off.
    pub fn off(&self) -> Params {
        serde_json::from_str(self.off).expect("a literal JSON object")
    }
}

/// A feature that an operation gained after its first release. An older kernel knows nothing of it,
/// and must not be called wrong for that.
#[derive(Debug)]
pub struct Addition {
    /// The key by which a kernel's `supports` names it.
    pub name: &'static str,
    /// The inputs that turn it on.
    pub inputs: &'static [&'static str],
    /// The parameters that turn it on when they leave their defaults.
    pub params: &'static [&'static str],
    /// If the parameter `name` is older than the addition, and gained values: those that it had before.
    pub older_values: &'static [&'static str],
}

impl Addition {
    /// A feature that a call uses if it has one of these inputs.
    pub(crate) const fn of_inputs(name: &'static str, inputs: &'static [&'static str]) -> Self {
        Self { name, inputs, params: &[], older_values: &[] }
    }

    /// A feature that a call uses if it sets one of these parameters. It is named after the first.
    pub(crate) const fn of_params(params: &'static [&'static str]) -> Self {
        Self { name: params[0], inputs: &[], params, older_values: &[] }
    }

    /// A feature that a call uses if the parameter has any value other than these.
    pub(crate) const fn of_values(
        name: &'static str,
        older_values: &'static [&'static str],
    ) -> Self {
        Self { name, inputs: &[], params: &[], older_values }
    }
}
