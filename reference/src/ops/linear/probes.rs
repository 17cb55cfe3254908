//! Probes of `linear`. Float weights can hold the terms of a sum. Quantized ones cannot, so they are all 1,
//! and the terms go into the activations.

use super::{Linear, Problem};
use crate::Result;
use crate::ops::fp8::probes::RowSums;
use crate::probe::Rig;
use crate::probe::sums::{Column, Sum, measure_product, measure_rounding};
use crate::probe::weights::{Layer, measure_int8_activations, reset_scales, write_weights};
use crate::weights::{ActivationFormat, WeightFormat};

/// A scale that is not a multiple of 1/4096 of the largest one, 1. The nearest multiple is 0.
const SMALL_SCALE: f64 = 1.0 / 16_384.0;

/// The first output of one token.
struct FirstOutput<'a> {
    problem: &'a Problem<'a>,
    token: usize,
}

pub(super) fn probe(rig: &mut Rig) -> Result<()> {
    let problem = &rig.problem::<Linear>()?;
    if problem.a.rows == 0 {
        return Ok(());
    }
    let (token, length) = (rig.focus(0), problem.w.depth);
    rig.fill("bias", 0.0);
    reset_scales(rig, &problem.a);
    reset_scales(rig, &problem.w);
    let mut first = FirstOutput { problem, token };
    if problem.w.format == WeightFormat::Float {
        rig.write("a", token, &vec![1.0; length]);
        let mut sum =
            RowSums { weights: "w", rows: Vec::from_iter(0..problem.w.rows), length, token };
        measure_product(&mut sum, rig, false);
        measure_rounding(&mut sum, rig, problem.out_dtype);
    } else if problem.settings.a_format != ActivationFormat::Float {
        first.measure_scales(rig);
    } else if !problem.w.format.is_float()
        && measure_int8_activations(&mut first, rig, &problem.w) == Some(false)
    {
        measure_product(&mut first, rig, false);
        measure_rounding(&mut first, rig, problem.out_dtype);
    }
    Ok(())
}

impl FirstOutput<'_> {
    /// The second row of the weights has the small scale, and the first the largest.
    fn measure_scales(&self, rig: &mut Rig) -> Option<()> {
        let Problem { a, w, settings, .. } = self.problem;
        (settings.a_format == ActivationFormat::Int8 && w.rows > 1).then_some(())?;
        write_weights(rig, a, self.token, &[1.0])?;
        write_weights(rig, w, 0, &[1.0])?;
        write_weights(rig, w, 1, &[SMALL_SCALE])?;
        let y = rig.run("y", self.token)?;
        rig.control(y[0], 1.0);
        rig.measured.note("integer_scales", y[1] == 0.0, false);
        Some(())
    }
}

impl Layer for FirstOutput<'_> {
    fn dot(&mut self, rig: &mut Rig, activations: &[f64], weights: &[f64]) -> Option<f64> {
        rig.write("a", self.token, activations)?;
        write_weights(rig, &self.problem.w, 0, weights)?;
        Some(rig.run("y", self.token)?[0])
    }
}

impl Sum for FirstOutput<'_> {
    fn length(&self) -> usize {
        self.problem.w.depth
    }

    fn totals(&mut self, rig: &mut Rig, columns: &[Column]) -> Option<Vec<f64>> {
        let ones = vec![1.0; self.length()];
        let total = |column: &Column| {
            let mut terms = vec![0.0; ones.len()];
            column.iter().for_each(|(at, term)| terms[*at] = *term);
            self.dot(rig, &terms, &ones)
        };
        columns.iter().map(total).collect()
    }
}
