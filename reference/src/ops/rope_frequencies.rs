//! `rope_frequencies`: the frequencies of RoPE, from the `rope_parameters` of a Hugging Face config.
//!
//! ```text
//! b           = rope_theta^(-2i / R)
//! inv_freq[i] = b · (1 - w + w / factor)        where w, from 0 to 1, depends on `rope_type`
//! ```

use std::f64::consts::TAU;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::approx::{Approx, Budget};
use crate::bind::{Binder, MAX_WIDTH};
use crate::error::require;
use crate::params::{require_finite, require_positive, required, within};
use crate::probe::Probe;
use crate::{Approximation, Confusion, DType, Expected, Op, Output, Result, Rule, Scope, Work};

/// Libraries compute these in f32, where the power and the blend each lose a few bits.
const RELATIVE_ERROR: f64 = 4e-6;

pub struct RopeFrequencies;

impl Op for RopeFrequencies {
    const NAME: &str = "rope_frequencies";
    const INPUTS: &[&str] = &[];
    const OUTPUTS: &[&str] = &["inv_freq", "attention_factor"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;
    const IS_EXACT_WHEN_TIGHT: bool = false;

    type Params = Params;
    type Problem<'a> = Problem;

    fn expect(problem: &Problem, _: &Scope) -> Result<Vec<Expected>> {
        let frequencies = (0..problem.pairs).map(|pair| problem.frequency(pair)).collect();
        let values: [Vec<f64>; 2] = [frequencies, vec![problem.attention_factor()]];
        let expect = |(output, values): (Output, Vec<f64>)| {
            Expected::all_rows(&output, Rule::independent(values.len()), |_, elements| {
                for (element, value) in elements.iter_mut().zip(&values) {
                    let error = Budget::systematic(RELATIVE_ERROR * value.abs());
                    *element = Approx::new(*value, error).finish(DType::F32);
                }
                Ok(())
            })
        };
        Self::outputs(problem).into_iter().zip(values).map(expect).collect()
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        vec![
            Output::float("inv_freq", DType::F32, &[problem.pairs]).along(&["pair"]),
            Output::float("attention_factor", DType::F32, &[1]).along(&[]),
        ]
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind(settings: Params, _: &mut Binder) -> Result<Problem> {
        settings.validate()?;
        let head_dim = within("head_dim", required("head_dim", settings.head_dim)?, 1..=MAX_WIDTH)?;
        let share = settings.partial_rotary_factor;
        let rotated = (head_dim as f64 * share) as usize;
        let is_proportional = settings.rope_type == RopeType::Proportional;
        let size = if is_proportional { head_dim } else { rotated };
        require!(
            size.is_multiple_of(2) && (1..=head_dim).contains(&rotated),
            "`head_dim` {head_dim} and `partial_rotary_factor` {share} give {size} channels; \
             that must be even, and between 2 and `head_dim` channels must rotate"
        );
        let context = match settings.rope_type {
            RopeType::Llama3 | RopeType::Yarn => {
                let name = "original_max_position_embeddings";
                within(
                    name,
                    required(name, settings.original_max_position_embeddings)?,
                    1..=1 << 40,
                )?
            }
            _ => 0,
        };
        Ok(Problem {
            settings,
            pairs: size / 2,
            turning_pairs: rotated / 2,
            context: context as f64,
        })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// The channels of a head. Required.
    pub head_dim: Option<usize>,
    /// How the frequencies are scaled for a longer context.
    pub rope_type: RopeType,
    /// The base of the frequencies.
    pub rope_theta: f64,
    /// The share of a head that turns. With `proportional`, the other pairs get the frequency 0.
    pub partial_rotary_factor: f64,
    /// What the slow frequencies are divided by.
    pub factor: f64,
    /// The context that the model was first trained on. Required by `llama3` and `yarn`.
    pub original_max_position_embeddings: Option<u64>,
    /// `llama3`: a pair that makes fewer turns than this in the original context is fully scaled.
    pub low_freq_factor: f64,
    /// `llama3`: a pair that makes more turns than this in the original context is not scaled.
    pub high_freq_factor: f64,
    /// `yarn`: a pair that makes more turns than this in the original context is not scaled.
    pub beta_fast: f64,
    /// `yarn`: a pair that makes fewer turns than this in the original context is fully scaled.
    pub beta_slow: f64,
    /// `yarn`: the blend starts and ends at whole pairs.
    pub truncate: bool,
    /// `yarn`: sets the output `attention_factor`, which otherwise follows from `factor`.
    pub attention_factor: Option<f64>,
    /// `yarn`: with `mscale_all_dim`, sets the numerator of the attention factor.
    pub mscale: Option<f64>,
    /// `yarn`: with `mscale`, sets the denominator of the attention factor.
    pub mscale_all_dim: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RopeType {
    Default,
    Linear,
    Llama3,
    Yarn,
    Proportional,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            head_dim: None,
            rope_type: RopeType::Default,
            rope_theta: 10000.0,
            partial_rotary_factor: 1.0,
            factor: 1.0,
            original_max_position_embeddings: None,
            low_freq_factor: 1.0,
            high_freq_factor: 4.0,
            beta_fast: 32.0,
            beta_slow: 1.0,
            truncate: true,
            attention_factor: None,
            mscale: None,
            mscale_all_dim: None,
        }
    }
}

impl Params {
    fn validate(&self) -> Result<()> {
        let Self { rope_theta, low_freq_factor: low, high_freq_factor: high, .. } = *self;
        require!(rope_theta > 1.0, "`rope_theta` is {rope_theta}; it must be above 1");
        for (name, value) in [
            ("rope_theta", rope_theta),
            ("partial_rotary_factor", self.partial_rotary_factor),
            ("factor", self.factor),
            ("beta_fast", self.beta_fast),
            ("beta_slow", self.beta_slow),
        ] {
            require_positive(name, value)?;
        }
        for (name, value) in [
            ("low_freq_factor", Some(low)),
            ("high_freq_factor", Some(high)),
            ("attention_factor", self.attention_factor),
            ("mscale", self.mscale),
            ("mscale_all_dim", self.mscale_all_dim),
        ] {
            require_finite(name, value.unwrap_or_default())?;
        }
        require!(high >= low, "`high_freq_factor` is {high}, below `low_freq_factor` {low}");
        Ok(())
    }
}

pub struct Problem {
    pub settings: Params,
    /// R/2
    pub pairs: usize,
    /// The later pairs have the frequency 0.
    pub turning_pairs: usize,
    /// `original_max_position_embeddings`, where the type uses it.
    pub context: f64,
}

impl Problem {
    fn frequency(&self, pair: usize) -> f64 {
        let Params { rope_theta, factor, low_freq_factor: low, high_freq_factor: high, .. } =
            self.settings;
        let base = libm::pow(rope_theta, -(pair as f64) / self.pairs as f64);
        let turns = self.context * base / TAU;
        let scaled = match self.settings.rope_type {
            RopeType::Default => 0.0,
            RopeType::Linear | RopeType::Proportional => 1.0,
            RopeType::Llama3 if high == low => f64::from(turns <= low),
            RopeType::Llama3 => 1.0 - ((turns - low) / (high - low)).clamp(0.0, 1.0),
            RopeType::Yarn => {
                let [start, end] = self.blended_pairs();
                ((pair as f64 - start) / (end - start)).clamp(0.0, 1.0)
            }
        };
        if pair < self.turning_pairs { base * (1.0 - scaled + scaled / factor) } else { 0.0 }
    }

    /// YaRN blends from the pair that makes `beta_fast` turns to the one that makes `beta_slow`.
    fn blended_pairs(&self) -> [f64; 2] {
        let Params { rope_theta, beta_fast, beta_slow, truncate, .. } = self.settings;
        let pairs = self.pairs as f64;
        let [start, end] = [beta_fast, beta_slow]
            .map(|turns| pairs * libm::log(self.context / (TAU * turns)) / libm::log(rope_theta));
        let [start, end] = if truncate { [start.floor(), end.ceil()] } else { [start, end] };
        let [start, end] = [start.max(0.0), end.min(2.0 * pairs - 1.0)];
        [start, if end == start { end + 0.001 } else { end }]
    }

    fn attention_factor(&self) -> f64 {
        let settings = &self.settings;
        let m = |a: f64| 1.0 + 0.1 * a * libm::log(settings.factor.max(1.0));
        match (settings.attention_factor, settings.mscale, settings.mscale_all_dim) {
            _ if settings.rope_type != RopeType::Yarn => 1.0,
            (Some(given), ..) => given,
            (None, Some(a), Some(b)) if a != 0.0 && b != 0.0 => m(a) / m(b),
            _ => m(1.0),
        }
    }
}

const CONFUSIONS: &[Confusion] = &[
    Confusion::new("scaling-ignored", "does not scale the frequencies by `factor`", |call| {
        call.ignore_scales(&["factor"])
    }),
    Confusion::new("scaled-linearly", "divides every frequency by `factor`", |call| {
        call.set("rope_type", "linear")
    }),
    Confusion::new("theta-ignored", "takes 10,000 for `rope_theta`", |call| {
        call.set("rope_theta", 10000.0)
    }),
    Confusion::new("truncate-flipped", "does the opposite of what `truncate` says", |call| {
        call.set("truncate", !call.params["truncate"].as_bool()?)
    }),
    Confusion::computed(
        "proportional-as-partial",
        "spreads the frequencies over the turning pairs alone, as `partial_rotary_factor` does for other types",
        |call, scope| {
            let whole =
                call.problem::<RopeFrequencies>().filter(|it| it.turning_pairs < it.pairs)?;
            let mut outputs = RopeFrequencies::expect(&whole, scope).ok()?;
            let partial = Problem { pairs: whole.turning_pairs, ..whole };
            let partial = RopeFrequencies::expect(&partial, scope).ok()?.remove(0).elements;
            outputs[0].flat_mut().iter_mut().zip(partial).for_each(|(own, other)| *own = other);
            Some(outputs)
        },
    ),
];
