//! The cases of `selective_scan`.

use std::f64::consts::LN_2;

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::call::Call;
use kernproof_reference::ops::recurrent::scan::{Params, SelectiveScan};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::heads::{Draws, Heads, RESET, exponential, inverse_softplus, is_reset, one_hot};
use crate::Tag;
use crate::builder::{InputBuilder, Name};
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::Footprint;
use crate::ops::page_pool::HUGE_OFFSETS;
use crate::recipe::{Link, Recipe};
use crate::shrink::Change;
use crate::step::Step;
use crate::values::fill_with;

/// The mean of Δ, about as in trained models.
const USUAL_STEP: f64 = 0.05;
/// In a tight case, one token in this number takes a step, which halves the state. Steps take this
/// number of rows in turn.
const TIGHT_PERIOD: usize = 8;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Scan {
    #[serde(flatten)]
    heads: Heads,
    /// Adds the input `dt_bias`.
    bias: bool,
    /// Adds the input `d`.
    skip: Skip,
    /// Adds the input `z`.
    gated: bool,
    /// Head 0 decays 1e10 times faster, so that its sums of γ have large rounding errors.
    steep_head: bool,
    /// The type of `dt`, if it is not `dtype`.
    side_dtype: Option<DType>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Skip {
    #[default]
    None,
    PerHead,
    PerChannel,
}

impl Recipe for Scan {
    type Op = SelectiveScan;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Tight];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[HUGE_OFFSETS];

    fn check(&self, common: &Common) -> Result<()> {
        self.heads.check(common)
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let heads = &self.heads;
        heads.states.calls(builder, &heads.kept(builder.common, true), |builder| {
            let draws = &heads.draws(builder)?;
            let mut inputs = vec![
                self.add_keys(builder, "c", draws)?,
                self.add_keys(builder, "b", draws)?,
                heads.add_values(builder, "x", draws)?,
            ];
            inputs.extend(self.add_steps(builder, draws)?);
            let shape = [draws.tokens(), heads.value_heads, heads.value_size];
            if self.skip != Skip::None {
                let shape = &shape[1..if self.skip == Skip::PerHead { 2 } else { 3 }];
                inputs
                    .push(builder.generate("d", DType::F32, shape, |random, _, row| {
                        random.fill(1.0, row)
                    })?);
            }
            if self.gated {
                inputs.push(builder.noise("z", &shape, 2.0)?);
            }
            Ok(inputs)
        })
    }

    fn cost(&self, step: &Step) -> Cost {
        self.heads.cost(step.common())
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let (common, heads) = (step.common(), &self.heads);
        let shape =
            [common.queries() * usize::from(self.gated), heads.value_heads, heads.value_size];
        Ok(heads.footprint(step, ["c", "b", "x"]).input("z", common.dtype, &shape))
    }

    fn smaller(&self) -> Vec<Change> {
        self.heads.smaller()
    }

    fn can_be_tight(&self, step: &Step) -> Result<bool> {
        let Params { dt_softplus, dt_min, dt_max, .. } = step.params()?;
        let is_bare = !(self.bias || self.gated || dt_softplus) && self.skip == Skip::None;
        Ok(is_bare && dt_min == 0.0 && dt_max.is_none() && self.heads.can_be_tight(step.common()))
    }
}

impl Scan {
    fn add_keys(&self, builder: &mut InputBuilder, name: Name, draws: &Draws) -> Result<Name> {
        let is_tight = builder.common.design == Design::Tight;
        self.heads.add_keys(builder, name, draws, |place, random, row| match name {
            "b" if is_tight => one_hot(row, place.token / TIGHT_PERIOD % TIGHT_PERIOD),
            _ if is_tight => one_hot(row, random.below(0, TIGHT_PERIOD)),
            _ => {}
        })
    }

    /// Adds `a`, `dt` and `dt_bias`. Their product is γ, so a reset is a long step at an ordinary rate.
    fn add_steps(&self, builder: &mut InputBuilder, draws: &Draws) -> Result<Vec<Name>> {
        let Params { dt_softplus, .. } = builder.step.params()?;
        let Common { design, dtype, .. } = *builder.common;
        let Heads { decay, resets, value_heads, .. } = self.heads;
        let [rate, step] = if resets { [1.0, decay] } else { [decay / USUAL_STEP, USUAL_STEP] };
        let a = |head: usize| match design {
            Design::Tight => -LN_2,
            _ if self.steep_head && head == 0 => -1e10 * rate,
            _ => -rate * draws.rate_of(head),
        };
        let random = builder.random.named("dt_bias");
        let size = if dt_softplus { 1.0 } else { step };
        let bias = |head: usize| if self.bias { size * random.normal(head) } else { 0.0 };

        let dt = ("dt", self.side_dtype.unwrap_or(dtype));
        let mut inputs = vec![
            builder.generate("a", DType::F32, &[value_heads], |_, _, row| fill_with(row, a))?,
            self.heads.add_scalars(builder, dt, draws, |place, random| {
                let step = match design {
                    Design::Tight => f64::from(u8::from(place.token.is_multiple_of(TIGHT_PERIOD))),
                    _ if resets && is_reset(random) => -RESET,
                    _ => step * exponential(random, 0),
                };
                // Without a softplus, some steps are negative, and are clamped to 0.
                let is_negative =
                    design == Design::Normal && random.named("sign").below(0, 16) == 0;
                let raw = if is_negative { -step } else { step };
                (if dt_softplus { inverse_softplus(step) } else { raw }) - bias(place.head)
            })?,
        ];
        if self.bias {
            inputs.push(builder.generate("dt_bias", DType::F32, &[value_heads], |_, _, row| {
                fill_with(row, bias)
            })?);
        }
        Ok(inputs)
    }
}
