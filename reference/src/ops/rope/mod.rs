//! `rope`: rotates pairs of channels of Q and K by an angle that grows with the position.
//!
//! ```text
//! θ        = position · inv_freq[i]                 for pair i, unless a table gives cos and sin
//! cos, sin = attention_factor · (cos θ, sin θ)
//! (x1, x2) -> (x1 · cos - x2 · sin,  x2 · cos + x1 · sin)
//! ```
//!
//! The other channels are copied. `maths` has these lines as code, with their budget.

mod confusions;
mod maths;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::{Binder, FLOAT, INT};
use crate::error::{refuse, require};
use crate::params::require_finite;
use crate::probe::Probe;
use crate::{Approximation, Confusion, DType, Expected, Op, Output, Result, Scope, Tensor, Work};

/// Up to here, every position is exact in f32.
const MAX_POSITION: usize = 1 << 24;

pub struct Rope;

impl Op for Rope {
    const NAME: &str = "rope";
    const INPUTS: &[&str] = &["q", "k", "positions", "cos_sin", "inv_freq"];
    const OUTPUTS: &[&str] = &["q", "k"];
    const CONFUSIONS: &[Confusion] = confusions::ALL;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        problem.operands().map(|(name, x)| maths::expect(problem, name, x, scope)).collect()
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        problem.operands().map(|(name, x)| Output::float(name, x.dtype(), x.shape())).collect()
    }

    fn work(problem: &Problem) -> Work {
        let Angles::Table(table) = problem.angles else { return Work::MEMORY_ONLY };
        let positions = problem.positions.to_vec().into_iter().map(|position| position as usize);
        let rows_read = positions.collect::<HashSet<_>>().len();
        Work::MEMORY_ONLY.using(&["cos_sin"], rows_read, table.shape()[0])
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        require_finite("attention_factor", settings.attention_factor)?;
        let q = binder.required("q", FLOAT, &["T", "Hq", "D"])?;
        let k = binder.optional("k", FLOAT, &["T", "Hkv", "D"])?;
        binder.width("Hq")?;
        if k.is_some() {
            binder.width("Hkv")?;
        }

        let (angles, pairs) = Angles::bind(binder)?;
        let offset = settings.rotary_offset;
        let head_size = binder.width("D")?;
        require!(
            offset.saturating_add(2 * pairs) <= head_size,
            "{} rotated channels from `rotary_offset` {offset} do not fit a head of {head_size}",
            2 * pairs
        );

        let positions = match settings.mrope_section {
            None => binder.required("positions", INT, &["T"])?,
            Some(sections) => {
                require!(
                    sections.into_iter().fold(0, usize::saturating_add) == pairs,
                    "`mrope_section` is {sections:?}; it must sum to the {pairs} rotated pairs"
                );
                binder.define("sections", 3, "`mrope_section`");
                binder.required("positions", INT, &["sections", "T"])?
            }
        };
        angles.validate(positions)?;
        Ok(Problem {
            written_style: settings.style,
            tokens: binder.size("T"),
            settings,
            q,
            k,
            positions,
            angles,
            pairs,
        })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Which of the R rotated channels form pair i: (i, i + R/2) for `neox`, or (2i, 2i + 1).
    pub style: Style,
    /// The first rotated channel. The channels outside the rotated ones are copied.
    pub rotary_offset: usize,
    /// Multiplies cos and sin.
    pub attention_factor: f64,
    /// Rotates backwards, by negating sin.
    pub inverse: bool,
    /// Whether the product of a position and `inv_freq` is rounded to f32, as most kernels have it.
    pub angle: Angle,
    /// M-RoPE: the number of pairs that follow each of the three rows of `positions`.
    pub mrope_section: Option<[usize; 3]>,
    /// With `mrope_section`, the pairs take the three rows in turn, not in three blocks.
    pub mrope_interleaved: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Style {
    Neox,
    Interleaved,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Angle {
    F32,
    Exact,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            style: Style::Neox,
            rotary_offset: 0,
            attention_factor: 1.0,
            inverse: false,
            angle: Angle::F32,
            mrope_section: None,
            mrope_interleaved: false,
        }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub q: Tensor<'a>,
    pub k: Option<Tensor<'a>>,
    /// One row of positions, or three with `mrope_section`.
    pub positions: Tensor<'a>,
    pub angles: Angles<'a>,
    pub tokens: usize,
    /// The number of rotated pairs, R/2.
    pub pairs: usize,
    /// Where the rotated pairs are written.
    written_style: Style,
}

impl<'a> Problem<'a> {
    /// The tensors to rotate, each with the name of its output.
    pub fn operands(&self) -> impl Iterator<Item = (&'static str, Tensor<'a>)> {
        [("q", self.q)].into_iter().chain(self.k.map(|k| ("k", k)))
    }
}

/// Where cos and sin come from.
#[derive(Clone, Copy)]
pub enum Angles<'a> {
    /// `cos_sin`: for each position, R/2 cosines and then R/2 sines.
    Table(Tensor<'a>),
    /// `inv_freq`: the angle by which each pair turns from one position to the next.
    Frequencies(Tensor<'a>),
}

impl<'a> Angles<'a> {
    /// Also returns the number of pairs.
    fn bind(binder: &mut Binder<'a, '_>) -> Result<(Self, usize)> {
        let table = binder.optional("cos_sin", FLOAT, &["N", "R"])?;
        let frequencies = binder.optional("inv_freq", &[DType::F32], &["R/2"])?;
        match (table, frequencies) {
            (Some(table), None) => {
                let width = binder.width("R")?;
                require!(width.is_multiple_of(2), "`cos_sin` has {width} columns; R must be even");
                Ok((Self::Table(table), width / 2))
            }
            (None, Some(frequencies)) => Ok((Self::Frequencies(frequencies), binder.width("R/2")?)),
            (Some(_), Some(_)) => refuse!("both `cos_sin` and `inv_freq` are given; give one"),
            (None, None) => refuse!("input `cos_sin` or `inv_freq` is missing"),
        }
    }

    fn validate(&self, positions: Tensor) -> Result<()> {
        for (at, position) in positions.to_vec().into_iter().enumerate() {
            let place = || positions.view.index_of(at);
            require!(
                (0.0..=MAX_POSITION as f64).contains(&position),
                "`positions`{:?} is {position}; the limits are 0 and 2^24",
                place()
            );
            if let Self::Table(table) = self {
                let rows = table.shape()[0];
                require!(
                    position < rows as f64,
                    "`positions`{:?} is {position}, but `cos_sin` has {rows} rows",
                    place()
                );
            }
        }
        Ok(())
    }
}
