//! The values and budgets of `rope`.
//!
//! A kernel may round cos, sin and both products to the type of `intermediates`, which is the
//! input's type unless it declares another. The sum may cancel, so no bound is relative to the output.

use rayon::prelude::*;

use super::{Angle, Angles, Problem, Style};
use crate::approx::Approx;
use crate::bind::finite_row;
use crate::error::require;
use crate::expected::first_error;
use crate::format::power_of_two;
use crate::{DType, Element, Expected, Result, Rule, Scope, Tensor};

/// The absolute error of a sine or a cosine. It covers a hardware approximation, once the angle has
/// been reduced to one turn.
const SIN_COS_ERROR: f64 = power_of_two(-21);

/// The cos and sin of one pair.
#[derive(Clone, Copy)]
struct Turn {
    cos: Approx,
    sin: Approx,
}

/// Rotates one of `q` and `k`.
pub(super) fn expect(
    problem: &Problem,
    name: &'static str,
    x: Tensor,
    scope: &Scope,
) -> Result<Expected> {
    let tokens = scope.tokens(problem.tokens);
    let (heads, width) = (x.shape()[1], x.shape()[2]);
    let kept = scope.precision.intermediates.unwrap_or(x.dtype());
    let mut expected = Expected::per_head(name, &tokens, heads, width)?;
    // All heads of a token share the errors of its cos and sin.
    expected.rule = Rule::independent(tokens.len() * 2 * problem.pairs);

    let per_token = expected.flat_mut().par_chunks_mut(heads * width).zip(&tokens);
    first_error(per_token.map(|(elements, &token)| {
        let turns = (0..problem.pairs).map(|pair| problem.turn(token, pair, kept));
        let turns = turns.collect::<Result<Vec<_>>>()?;
        for (head, y) in elements.chunks_mut(width).enumerate() {
            let values = finite_row(name, x, token * heads + head)?;
            y.iter_mut().zip(&values).for_each(|(y, x)| *y = Element::exact(*x));
            for (pair, turn) in turns.iter().enumerate() {
                let read = problem.channels(problem.settings.style, pair);
                let written = problem.channels(problem.written_style, pair);
                let rotated = rotate(read.map(|channel| values[channel]), *turn, kept);
                for (channel, rotated) in written.into_iter().zip(rotated) {
                    y[channel] = rotated.finish(x.dtype());
                }
            }
        }
        Ok(())
    }))?;
    Ok(expected)
}

fn rotate([x1, x2]: [f64; 2], Turn { cos, sin }: Turn, kept: DType) -> [Approx; 2] {
    [
        (cos * x1).kept_in(kept) - (sin * x2).kept_in(kept),
        (cos * x2).kept_in(kept) + (sin * x1).kept_in(kept),
    ]
    .map(|sum| sum.kept_in(DType::F32))
}

impl Problem<'_> {
    fn turn(&self, token: usize, pair: usize, kept: DType) -> Result<Turn> {
        let position = self.positions.get(self.position_row(pair) * self.tokens + token);
        let (source, (sin, cos)) = match self.angles {
            Angles::Table(table) => {
                let cos_at = position as usize * 2 * self.pairs + pair;
                let entry = |at: usize| Approx::exact(table.get(at));
                ("cos_sin", (entry(cos_at + self.pairs), entry(cos_at)))
            }
            Angles::Frequencies(frequencies) => {
                let angle = Approx::exact(position * frequencies.get(pair));
                let angle = match self.settings.angle {
                    Angle::F32 => angle.rounded_to(DType::F32),
                    Angle::Exact => angle,
                };
                ("inv_freq", angle.sin_cos(SIN_COS_ERROR))
            }
        };
        require!(
            cos.value.is_finite() && sin.value.is_finite(),
            "`{source}` gives pair {pair} no finite cos and sin at position {position}"
        );
        let sin = if self.settings.inverse { sin * -1.0 } else { sin };
        // Slow pairs all have a cos near `attention_factor`.
        let [cos, sin] = [cos, sin].map(|x| self.times_factor(x).kept_alike(kept));
        Ok(Turn { cos, sin })
    }

    fn times_factor(&self, x: Approx) -> Approx {
        let factor = self.settings.attention_factor;
        if factor == 1.0 {
            return x;
        }
        // A kernel gets the factor as an f32, and multiplies in f32.
        (x * Approx::exact(factor).kept_in(DType::F32)).kept_in(DType::F32)
    }

    /// The row of `positions` that a pair follows.
    fn position_row(&self, pair: usize) -> usize {
        let Some([time, height, width]) = self.settings.mrope_section else { return 0 };
        if self.settings.mrope_interleaved {
            match pair % 3 {
                1 if pair < 3 * height => 1,
                2 if pair < 3 * width => 2,
                _ => 0,
            }
        } else {
            usize::from(pair >= time) + usize::from(pair >= time + height)
        }
    }

    /// The two channels of a pair.
    fn channels(&self, style: Style, pair: usize) -> [usize; 2] {
        let among_rotated = match style {
            Style::Neox => [pair, pair + self.pairs],
            Style::Interleaved => [2 * pair, 2 * pair + 1],
        };
        among_rotated.map(|channel| self.settings.rotary_offset + channel)
    }
}
