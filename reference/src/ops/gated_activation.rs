//! `gated_activation`: the activation of a gated MLP.
//!
//! ```text
//! y = act(min(gate, limit)) · (clamp(up, -limit, limit) + up_offset)
//! ```
//!
//! A kernel may round each step to the type of `intermediates`, as eager PyTorch does.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::activation::Activations;
use super::fp8::fused::Ending;
use super::fp8::quantize;
use crate::approx::Approx;
use crate::bind::{Binder, FLOAT, MAX_WIDTH, finite_row};
use crate::confusion::Misread;
use crate::error::require;
use crate::params::{require_finite, require_positive};
use crate::probe::Probe;
use crate::{Approximation, Confusion, DType, Expected, Op, Output, Result, Scope, Tensor, Work};

pub struct GatedActivation;

impl Op for GatedActivation {
    const NAME: &str = "gated_activation";
    const INPUTS: &[&str] = &["x", "scale"];
    const OUTPUTS: &[&str] = &["y", "q", "scale"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;
    const IS_EXACT_WHEN_TIGHT: bool = false;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        problem.expect(scope, |functions, gate, up| {
            problem.settings.activate(functions, gate.min(problem.settings.ceiling()), up)
        })
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        problem.ending.outputs()
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        settings.validate()?;
        let x = binder.required("x", FLOAT, &["T", "2N"])?;
        let columns = binder.size("2N");
        require!(columns.is_multiple_of(2), "`x` has {columns} columns; their number must be even");
        let width = columns / 2;
        require!(
            (1..=MAX_WIDTH).contains(&width),
            "N is {width} in `x`; the limits are 1 and {MAX_WIDTH}"
        );
        let y =
            Output::float("y", x.dtype(), &[binder.size("T"), width]).along(&["token", "channel"]);
        let ending = Ending::bind(y, settings.quantize, binder)?;
        Ok(Problem { settings, x, width, ending })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// The function of the gate. `gelu` is the exact one, with erf.
    pub activation: Activation,
    /// The columns of `x`: N gates and then N ups, or gates in the even columns.
    pub layout: Layout,
    /// Clamps the gate from above, and `up` on both sides.
    pub limit: Option<f64>,
    /// `silu` is g · sigmoid(alpha · g).
    pub alpha: f64,
    /// Is added to `up`, after the clamp.
    pub up_offset: f64,
    /// The parameters of an `fp8_quantize` that takes `y`. The outputs are then `q` and `scale`.
    pub quantize: Option<quantize::Params>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    Halves,
    Interleaved,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            activation: Activation::Silu,
            layout: Layout::Halves,
            limit: None,
            alpha: 1.0,
            up_offset: 0.0,
            quantize: None,
        }
    }
}

impl Params {
    pub(super) fn validate(&self) -> Result<()> {
        self.limit.map(|limit| require_positive("limit", limit)).transpose()?;
        require_finite("alpha", self.alpha)?;
        require_finite("up_offset", self.up_offset)?;
        require!(
            self.alpha == 1.0 || self.activation == Activation::Silu,
            "`alpha` is {}; it applies only to the `activation` silu",
            self.alpha
        );
        Ok(())
    }

    /// `limit`, or infinity if there is none.
    pub fn ceiling(&self) -> f64 {
        self.limit.unwrap_or(f64::INFINITY)
    }

    /// One element of `y`, from a gate that has been clamped.
    fn activate(&self, functions: Activations, gate: f64, up: f64) -> Approx {
        self.function_of(functions, gate) * self.factor_of(functions.kept, up)
    }

    fn function_of(&self, functions: Activations, gate: f64) -> Approx {
        let gate = Approx::exact(gate).converted_to(functions.kept);
        match self.activation {
            Activation::Silu => functions.silu(gate, self.alpha),
            Activation::Gelu => functions.gelu(gate),
            Activation::GeluTanh => functions.gelu_tanh(gate),
        }
    }

    fn factor_of(&self, kept: DType, up: f64) -> Approx {
        let up = Approx::exact(up.clamp(-self.ceiling(), self.ceiling())).converted_to(kept);
        (up + Approx::exact(self.up_offset).converted_to(DType::F32)).converted_to(kept)
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub x: Tensor<'a>,
    /// N, the number of gates of a token.
    pub width: usize,
    pub ending: Ending<'a>,
}

impl Problem<'_> {
    /// `element` gets a gate and its up.
    fn expect(
        &self,
        scope: &Scope,
        element: impl Fn(Activations, f64, f64) -> Approx + Sync,
    ) -> Result<Vec<Expected>> {
        let functions = Activations::new(self.x.dtype(), &scope.precision);
        self.ending.expect(&self.ending.tokens(scope), functions.kept, |token| {
            let x = finite_row("x", self.x, token)?;
            let of_column = |at: usize| match self.settings.layout {
                Layout::Halves => element(functions, x[at], x[self.width + at]),
                Layout::Interleaved => element(functions, x[2 * at], x[2 * at + 1]),
            };
            Ok((0..self.width).map(|at| of_column(at).kept_in(DType::F32)).collect())
        })
    }
}

const CONFUSIONS: &[Confusion] = &[
    Confusion::computed("gate-and-up-swapped", "takes each up for the gate", |call, scope| {
        with_element(call, scope, |settings, functions, gate, up| {
            settings.activate(functions, up.min(settings.ceiling()), gate)
        })
    }),
    Confusion::new("layout-halves", "takes the first half of a row for the gates", |call| {
        call.set("layout", "halves")
    }),
    Confusion::new("layout-interleaved", "takes the even columns for the gates", |call| {
        call.set("layout", "interleaved")
    }),
    Confusion::new("activation-silu", "applies SiLU", |call| call.set("activation", "silu")),
    Confusion::new("activation-gelu", "applies the exact GELU", |call| {
        call.set("activation", "gelu")
    }),
    Confusion::new(
        "activation-gelu-tanh",
        "applies the GELU that is approximated with tanh",
        |call| call.set("activation", "gelu_tanh"),
    ),
    Confusion::new("limit-ignored", "ignores `limit`", |call| call.set("limit", ())),
    Confusion::new("alpha-ignored", "ignores `alpha`", |call| call.ignore_scales(&["alpha"])),
    Confusion::new("up-offset-ignored", "ignores `up_offset`", |call| call.set("up_offset", 0.0)),
    Confusion::computed("gate-clamped-below", "clamps the gate from below too", |call, scope| {
        call.params["limit"].as_f64()?;
        with_element(call, scope, |settings, functions, gate, up| {
            settings.activate(functions, gate.clamp(-settings.ceiling(), settings.ceiling()), up)
        })
    }),
    Confusion::computed(
        "gate-clamped-late",
        "clamps the gate after its activation, not before",
        |call, scope| {
            call.params["limit"].as_f64()?;
            with_element(call, scope, |settings, functions, gate, up| {
                let free = settings.function_of(functions, gate);
                let limit = Approx::exact(settings.ceiling()).converted_to(functions.kept);
                let clamped = if free.value > limit.value { limit } else { free };
                clamped * settings.factor_of(functions.kept, up)
            })
        },
    ),
];

fn with_element(
    call: &Misread,
    scope: &Scope,
    element: fn(&Params, Activations, f64, f64) -> Approx,
) -> Option<Vec<Expected>> {
    let problem = call.problem::<GatedActivation>()?;
    problem
        .expect(scope, |functions, gate, up| element(&problem.settings, functions, gate, up))
        .ok()
}
