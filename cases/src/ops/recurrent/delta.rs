//! The cases of `gated_delta_rule`. A case draws γ and β, and works out the inputs that give them.

use std::f64::consts::LN_2;

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::call::Call;
use kernproof_reference::ops::recurrent::delta::{Gate, GatedDeltaRule, Params, StateLayout};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::heads::{Draws, Heads, RESET, exponential, inverse_softplus, is_reset, one_hot};
use crate::Tag;
use crate::batch::Place;
use crate::builder::{InputBuilder, Name};
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::Footprint;
use crate::ops::page_pool::HUGE_OFFSETS;
use crate::random::Random;
use crate::recipe::{Link, Recipe};
use crate::shrink::Change;
use crate::step::Step;
use crate::values::fill_with;

/// A tight case halves its state once in this number of tokens.
const TIGHT_PERIOD: usize = 16;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Delta {
    #[serde(flatten)]
    heads: Heads,
    /// `g` has an entry for each key channel, as in KDA.
    channel_gates: bool,
    /// With `channel_gates`, the rates rise from `decay` in the first channel to 5 in the last.
    rising_rates: bool,
    /// The largest β, before `beta_scale`.
    largest_beta: f64,
    /// The type of `g` and `beta`. By default it is `dtype`, but f32 for a `g` that is γ itself.
    side_dtype: Option<DType>,
}

impl Default for Delta {
    fn default() -> Self {
        Self {
            heads: Heads::default(),
            channel_gates: false,
            rising_rates: false,
            largest_beta: 1.0,
            side_dtype: None,
        }
    }
}

impl Recipe for Delta {
    type Op = GatedDeltaRule;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Tight];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[HUGE_OFFSETS];

    fn check(&self, common: &Common) -> Result<()> {
        self.heads.check(common)
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let settings: Params = builder.step.params()?;
        let kept = self.heads.kept(builder.common, settings.state_layout == StateLayout::Vk);
        self.heads.states.calls(builder, &kept, |builder| {
            let draws = &self.heads.draws(builder)?;
            let mut inputs = vec![
                self.add_keys(builder, "q", draws, &settings)?,
                self.add_keys(builder, "k", draws, &settings)?,
                self.heads.add_values(builder, "v", draws)?,
                self.add_beta(builder, draws, &settings)?,
            ];
            inputs.extend(self.add_gate(builder, draws, &settings)?);
            Ok(inputs)
        })
    }

    fn cost(&self, step: &Step) -> Cost {
        self.heads.cost(step.common())
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let (common, heads) = (step.common(), &self.heads);
        let width = if self.channel_gates { heads.key_size } else { 1 };
        let shape = [common.queries(), heads.value_heads * width];
        let dtype = self.gate_dtype(common, &step.params()?);
        Ok(heads.footprint(step, ["q", "k", "v"]).input("g", dtype, &shape))
    }

    fn smaller(&self) -> Vec<Change> {
        self.heads.smaller()
    }

    fn can_be_tight(&self, step: &Step) -> Result<bool> {
        let settings: Params = step.params()?;
        let is_exact =
            settings.beta_scale == 1.0 && self.gate_dtype(step.common(), &settings) == DType::F32;
        Ok(is_exact && self.heads.can_be_tight(step.common()))
    }
}

impl Delta {
    fn gate_dtype(&self, common: &Common, settings: &Params) -> DType {
        self.side_dtype.unwrap_or(if settings.gate == Gate::Log {
            DType::F32
        } else {
            common.dtype
        })
    }

    /// In a tight case the keys take the channels in turn, and each query looks one up.
    fn add_keys(
        &self,
        builder: &mut InputBuilder,
        name: Name,
        draws: &Draws,
        settings: &Params,
    ) -> Result<Name> {
        let Common { design, spread, .. } = *builder.common;
        self.heads.add_keys(builder, name, draws, |place, random, row| {
            let norm = row.iter().map(|x| x * x).sum::<f64>().sqrt();
            match design {
                Design::Tight if name == "k" => one_hot(row, place.token + place.head),
                Design::Tight => {
                    let age = random.below(0, row.len());
                    one_hot(row, place.token + place.head + row.len() - age);
                }
                // Only some tokens have the norm `spread`, so that the others give them something to read.
                _ if settings.qk_l2norm
                    && spread != 1.0
                    && random.named("odd").below(0, 4) == 0 =>
                {
                    row.iter_mut().for_each(|x| *x *= spread / norm);
                }
                _ if settings.qk_l2norm => {}
                _ => row.iter_mut().for_each(|x| *x /= norm),
            }
        })
    }

    fn add_beta(
        &self,
        builder: &mut InputBuilder,
        draws: &Draws,
        settings: &Params,
    ) -> Result<Name> {
        let Common { design, dtype, .. } = *builder.common;
        self.heads.add_scalars(
            builder,
            ("beta", self.side_dtype.unwrap_or(dtype)),
            draws,
            |_, random| {
                let drawn = self.largest_beta * (0.05 + 0.95 * random.uniform(0));
                let beta = if design == Design::Tight { 1.0 } else { drawn };
                if settings.beta_sigmoid { logit(beta) } else { beta }
            },
        )
    }

    fn gamma(
        &self,
        draws: &Draws,
        design: Design,
        place: Place,
        random: Random,
        channel: usize,
    ) -> f64 {
        let Heads { decay, resets, key_size, .. } = self.heads;
        if design == Design::Tight {
            return if (place.token + channel + place.head).is_multiple_of(TIGHT_PERIOD) {
                -LN_2
            } else {
                0.0
            };
        }
        let share = if self.rising_rates { channel as f64 / key_size as f64 } else { 0.0 };
        let rate =
            libm::pow(decay, 1.0 - share) * libm::pow(5.0, share) * draws.rate_of(place.head);
        if resets && is_reset(random) { RESET } else { -rate * exponential(random, channel) }
    }

    fn add_gate(
        &self,
        builder: &mut InputBuilder,
        draws: &Draws,
        settings: &Params,
    ) -> Result<Vec<Name>> {
        let (common, heads) = (builder.common, self.heads.value_heads);
        let width = if self.channel_gates { self.heads.key_size } else { 1 };
        let random = builder.random.named("gate");
        // Whole numbers of 64ths are the same in every type.
        let a_log = |head: usize| (64.0 * random.named("a_log").normal(head)).round() / 64.0;
        let dt_bias = |at: usize| (64.0 * random.named("dt_bias").normal(at)).round() / 64.0;
        let input = |place: Place, random: Random, channel: usize| {
            let gamma = self.gamma(draws, common.design, place, random, channel);
            let (rate, bias) =
                (libm::exp(a_log(place.head)), dt_bias(place.head * width + channel));
            match settings.gate {
                Gate::Log => gamma,
                Gate::Softplus => inverse_softplus(-gamma / rate) - bias,
                Gate::Bounded => {
                    logit((gamma / settings.gate_lower_bound).min(0.999)) / rate - bias
                }
            }
        };

        let dtype = self.gate_dtype(common, settings);
        let shape = [draws.tokens(), heads, width];
        let mut inputs = vec![match self.channel_gates {
            false => self.heads.add_scalars(builder, ("g", dtype), draws, |place, random| {
                input(place, random, 0)
            })?,
            true => builder.generate("g", dtype, &shape, |_, row, values| {
                let (place, random) = draws.of_row("g", row, heads);
                fill_with(values, |channel| input(place, random, channel));
            })?,
        }];
        if settings.gate != Gate::Log {
            let one_token = &shape[1..if self.channel_gates { 3 } else { 2 }];
            inputs.push(
                builder
                    .generate("a_log", DType::F32, &[heads], |_, _, row| fill_with(row, a_log))?,
            );
            inputs.push(builder.generate("dt_bias", DType::F32, one_token, |_, number, row| {
                fill_with(row, |at| dt_bias(number * width + at));
            })?);
        }
        Ok(inputs)
    }
}

/// At 0 and 1, a number whose sigmoid is less than 1e-17 from them.
fn logit(share: f64) -> f64 {
    libm::log(share / (1.0 - share)).clamp(-40.0, 40.0)
}
