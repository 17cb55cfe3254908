//! Probes of `fused_moe`: its two products, its sum over the experts, and its SiLU.

use serde_json::json;

use super::fused::{ExpertActivation, ExpertWeights, FusedMoe, Problem, Quant};
use crate::ops::fp8::probes::RowSums;
use crate::params::to_params;
use crate::probe::sums::{Column, Sum, measure_product, measure_rounding};
use crate::probe::weights::{Layer, measure_int8_activations, reset_scales, write_weights};
use crate::probe::{LARGE, NARROW_TYPES, Rig, declarable, is_near};
use crate::{DType, Precision, Result};

/// SiLU leaves a gate of this size as it is, in any arithmetic.
const OPEN_GATE: f64 = 32.0;
/// The gates at which SiLU is sampled. Every type holds them.
const GATES: [f64; 12] = [-7.0, -6.0, -5.0, -3.5, -3.0, -2.5, -1.75, -1.25, -0.75, 0.75, 1.5, 2.5];
/// The most rows of a product that are read in one call.
const MOST_ROWS: usize = 32;

/// One token, and the different experts that it is sent to, each with its place in `topk_ids`.
struct Token<'a> {
    problem: &'a Problem<'a>,
    number: usize,
    experts: Vec<(usize, usize)>,
}

/// The first product, read through a second one that only passes its input on.
struct UpProjection(RowSums);

/// The sum over two of a token's experts. Each term is one weight of a second product.
struct ExpertSum<'a>(&'a Token<'a>);

/// The first up projection of a token's first expert, read in the same way.
struct FirstChannel<'a>(&'a Token<'a>);

pub(super) fn probe(rig: &mut Rig) -> Result<()> {
    let problem = &rig.problem::<FusedMoe>()?;
    let tokens = std::iter::once(rig.focus(0)).chain(0..problem.tokens);
    let tokens = tokens.take_while(|token| *token < problem.tokens);
    if let Some(token) = tokens.map(|at| Token::new(problem, at)).find(|t| !t.experts.is_empty()) {
        ["w1_bias", "w2_bias"].iter().for_each(|name| rig.fill(name, 0.0));
        // A limit would close the open gates. The parameters keep their types, and so their path.
        let wide_open = problem.settings.limit.map(|_| 4.0 * LARGE * LARGE);
        rig.change_params(&to_params(&json!({"limit": wide_open, "alpha": 1.0, "up_offset": 0.0})));
        if let ExpertWeights::Formatted(_) = problem.w1 {
            token.measure_formats(rig);
            return Ok(());
        }
        ["w1_scale", "w2_scale"].iter().for_each(|name| rig.fill(name, 1.0));
        token.measure_second_product(rig);
        if token.open_experts(rig, 2).is_some() {
            measure_rounding(&mut ExpertSum(&token), rig, problem.x.dtype());
        }
        token.measure_sum_of_experts(rig);
        token.measure_first_product(rig);
        token.measure_silu(rig);
    }
    Ok(())
}

impl<'a> Token<'a> {
    fn new(problem: &'a Problem<'a>, number: usize) -> Self {
        let choices = problem.choices(&[number]).into_iter().enumerate();
        let slot = |choices: Vec<(usize, usize)>| Some(choices.first()?.1 % problem.top_k);
        let experts = choices.filter_map(|(expert, own)| Some((expert, slot(own)?))).collect();
        Self { problem, number, experts }
    }

    fn hidden(&self) -> usize {
        self.problem.w2.rows()
    }

    fn width(&self) -> usize {
        self.problem.w2.depth()
    }

    fn is_gated(&self) -> bool {
        self.problem.settings.activation != ExpertActivation::Relu2
    }

    fn is_fp8(&self) -> bool {
        self.problem.settings.quant == Quant::Fp8W8a8
    }

    /// Gives this number of the token's experts a weight of 1 and the others none. The token is all
    /// ones, and so is the input of the second product of those experts.
    fn open_experts(&self, rig: &mut Rig, count: usize) -> Option<()> {
        rig.write("x", self.number, &vec![1.0; self.hidden()])?;
        let mut weights = vec![0.0; self.problem.top_k];
        for &(expert, slot) in self.experts.get(..count)? {
            weights[slot] = 1.0;
            for row in 0..self.width() {
                self.write_unit(rig, expert, row, OPEN_GATE, 1.0 / OPEN_GATE)?;
            }
        }
        // The others could overflow, and a weight of 0 would turn that into NaN.
        for &(expert, _) in &self.experts[count..] {
            (0..self.width()).try_for_each(|row| self.write_unit(rig, expert, row, 0.0, 0.0))?;
        }
        rig.write("topk_weights", self.number, &weights)
    }

    /// Sets the gate and the up projection of one of an expert's channels.
    fn write_unit(
        &self,
        rig: &mut Rig,
        expert: usize,
        row: usize,
        gate: f64,
        up: f64,
    ) -> Option<()> {
        let [gate_row, up_row] =
            self.problem.rows_of_channel(row).map(|own| self.w1_row(expert, own));
        if !self.is_gated() {
            return self.write_row(rig, 0, gate_row, &[(gate * up).sqrt()]);
        }
        self.write_row(rig, 0, gate_row, &[gate])?;
        self.write_row(rig, 0, up_row, &[up])
    }

    fn w1_row(&self, expert: usize, row: usize) -> usize {
        expert * self.problem.w1.rows() + row
    }

    /// Writes the start of a row of the first or the second matrix.
    fn write_row(&self, rig: &mut Rig, step: usize, row: usize, values: &[f64]) -> Option<()> {
        match &[self.problem.w1, self.problem.w2][step] {
            ExpertWeights::Floats(_) => rig.write(["w1", "w2"][step], row, values),
            ExpertWeights::Formatted(matrix) => write_weights(rig, matrix, row, values),
        }
    }

    /// Quantized weights cannot hold the terms of a long sum, so only the other steps are measured.
    fn measure_formats(&self, rig: &mut Rig) -> Option<()> {
        let [ExpertWeights::Formatted(w1), ExpertWeights::Formatted(w2)] =
            [self.problem.w1, self.problem.w2]
        else {
            return None;
        };
        [w1, w2].iter().for_each(|matrix| reset_scales(rig, matrix));
        (!self.problem.settings.quantizes_activations() && self.is_gated()).then_some(())?;
        let is_quantized = measure_int8_activations(&mut FirstChannel(self), rig, &w1)?;
        (!is_quantized).then(|| self.measure_sum_of_experts(rig))?
    }

    /// Makes the first rows of the second product pass on their own channel, times `factor`. Returns
    /// the number of those rows.
    fn pass_on(&self, rig: &mut Rig, factor: f64) -> Option<usize> {
        let count = self.hidden().min(self.width()).min(MOST_ROWS);
        for row in 0..count {
            let weights = [vec![0.0; row], vec![factor]].concat();
            self.write_row(rig, 1, self.experts[0].0 * self.hidden() + row, &weights)?;
        }
        Some(count)
    }

    fn measure_second_product(&self, rig: &mut Rig) -> Option<()> {
        self.open_experts(rig, 1)?;
        let first = self.experts[0].0 * self.hidden();
        let rows = Vec::from_iter(first..first + self.hidden());
        let mut sum = RowSums { weights: "w2", rows, length: self.width(), token: self.number };
        measure_rounding(&mut sum, rig, self.problem.x.dtype());
        measure_product(&mut sum, rig, self.is_fp8())
    }

    fn measure_first_product(&self, rig: &mut Rig) -> Option<()> {
        self.is_gated().then(|| self.open_experts(rig, 1))??;
        let count = self.pass_on(rig, 1.0 / OPEN_GATE)?;
        // The other channels would set the scale of the requantized results.
        let ups = self.clear_ups(rig)?;
        let rows = ups[..count].to_vec();
        let sum = RowSums { weights: "w1", rows, length: self.hidden(), token: self.number };
        measure_product(&mut UpProjection(sum), rig, self.is_fp8())
    }

    /// Sets the up projections of the token's first expert to zero, and returns their rows.
    fn clear_ups(&self, rig: &mut Rig) -> Option<Vec<usize>> {
        let up_row =
            |channel| self.w1_row(self.experts[0].0, self.problem.rows_of_channel(channel)[1]);
        let rows = Vec::from_iter((0..self.width()).map(up_row));
        rows.iter().try_for_each(|row| self.write_row(rig, 0, *row, &[])).map(|()| rows)
    }

    /// Three experts give a large term, a small one and the negative of the large one, in each order.
    fn measure_sum_of_experts(&self, rig: &mut Rig) -> Option<()> {
        (self.hidden() >= 3).then(|| self.open_experts(rig, 3))??;
        let mut is_lost = |bits: i32| {
            let small = LARGE / 2_f64.powi(bits);
            for (turn, row) in (0..3).flat_map(|turn| (0..3).map(move |row| (turn, row))) {
                let term = [LARGE, small, -LARGE][(turn + row) % 3];
                self.write_row(rig, 1, self.experts[turn].0 * self.hidden() + row, &[term])?;
            }
            Some(rig.run("y", self.number)?[..3].iter().any(|y| !is_near(*y, small, 0.5)))
        };
        (!is_lost(2)?).then_some(())?;
        let mut found = DType::F32;
        for &(dtype, bits) in &NARROW_TYPES[..2] {
            found = if is_lost(bits)? { dtype } else { found };
        }
        rig.measured.note("accumulator", found, DType::F32);
        Some(())
    }

    /// A sigmoid is made from exp or from tanh. The error of exp shows as a share of SiLU, and that of
    /// tanh as a share of the gate.
    fn measure_silu(&self, rig: &mut Rig) -> Option<()> {
        // Requantized activations and narrow sums are further off than any sigmoid.
        let found = rig.measured.undeclared(&Precision::default());
        let is_narrow = found.iter().any(|one| ["accumulator", "partials"].contains(&one.key));
        let is_silu = self.problem.settings.activation == ExpertActivation::Silu;
        (is_silu && !self.is_fp8() && !is_narrow).then(|| self.open_experts(rig, 1))??;
        let count = self.pass_on(rig, 1.0)?;
        let (mut of_exp, mut of_tanh) = (0.0_f64, 0.0_f64);
        for gates in GATES.chunks(count) {
            for (row, gate) in gates.iter().enumerate() {
                self.write_unit(rig, self.experts[0].0, row, *gate, 1.0)?;
            }
            for (gate, got) in gates.iter().zip(rig.run("y", self.number)?) {
                let sigmoid = 1.0 / (1.0 + (-gate).exp());
                let exact = gate * sigmoid;
                // The sigmoid and its product with the gate may each be rounded, also toward zero.
                let error =
                    (got - exact).abs() - 4.0 * self.problem.x.dtype().roundoff() * exact.abs();
                error.is_finite().then_some(())?;
                of_exp = of_exp.max(error / (exact * (1.0 - sigmoid)).abs());
                of_tanh = of_tanh.max(error / (gate * (sigmoid - 0.5)).abs());
            }
        }
        let default = Precision::default();
        let (mut exp_error, mut tanh_error) = (default.exp_error(), default.tanh_error());
        if of_exp > exp_error && of_tanh > tanh_error {
            match declarable(of_exp) {
                Some(error) => exp_error = error,
                None => tanh_error = declarable(of_tanh)?,
            }
        }
        rig.measured.note("exp_error", exp_error, default.exp_error());
        rig.measured.note("tanh_error", tanh_error, default.tanh_error());
        Some(())
    }
}

impl Sum for UpProjection {
    fn length(&self) -> usize {
        self.0.length
    }

    /// Rows that an earlier call used are cleared, since they would set the scale too.
    fn totals(&mut self, rig: &mut Rig, columns: &[Column]) -> Option<Vec<f64>> {
        self.0.rows.iter().try_for_each(|row| rig.write(self.0.weights, *row, &[]))?;
        self.0.totals(rig, columns)
    }
}

impl Sum for ExpertSum<'_> {
    fn length(&self) -> usize {
        2
    }

    fn totals(&mut self, rig: &mut Rig, columns: &[Column]) -> Option<Vec<f64>> {
        let (token, hidden) = (self.0, self.0.hidden());
        let mut totals = Vec::new();
        for some in columns.chunks(hidden) {
            for (row, column) in some.iter().enumerate() {
                for (at, &(expert, _)) in token.experts[..2].iter().enumerate() {
                    let term = column.iter().find(|term| term.0 == at).map_or(0.0, |term| term.1);
                    rig.write("w2", expert * hidden + row, &[term])?;
                }
            }
            totals.extend(&rig.run("y", token.number)?[..some.len()]);
        }
        Some(totals)
    }
}

impl Layer for FirstChannel<'_> {
    /// The first activation is large, so a weight of 1 opens the gate.
    fn dot(&mut self, rig: &mut Rig, activations: &[f64], weights: &[f64]) -> Option<f64> {
        let token = self.0;
        token.open_experts(rig, 1)?;
        token.pass_on(rig, 1.0)?;
        let first_up = token.clear_ups(rig)?[0];
        token.write_row(rig, 0, token.w1_row(token.experts[0].0, 0), &[1.0])?;
        token.write_row(rig, 0, first_up, weights)?;
        rig.write("x", token.number, activations)?;
        Some(rig.run("y", token.number)?[0] / activations[0])
    }
}
