//! Probes of a product with weights. The activations are all 1, so each row of the weights is a sum.

use super::gemm::{Fp8BlockGemm, Mode};
use crate::Result;
use crate::probe::Rig;
use crate::probe::sums::{Column, Sum, measure_product, measure_rounding};

/// A matrix of weights whose rows a kernel sums, and where their results show.
pub(crate) struct RowSums {
    /// The input that holds the matrix, and the rows of it that can be used.
    pub weights: &'static str,
    pub rows: Vec<usize>,
    pub length: usize,
    /// The row of `y` that starts with the sums.
    pub token: usize,
}

impl Sum for RowSums {
    fn length(&self) -> usize {
        self.length
    }

    fn totals(&mut self, rig: &mut Rig, columns: &[Column]) -> Option<Vec<f64>> {
        let mut totals = Vec::new();
        for some in columns.chunks(self.rows.len()) {
            for (row, column) in self.rows.iter().copied().zip(some) {
                let mut terms = vec![0.0; self.length];
                column.iter().for_each(|(at, term)| terms[*at] = *term);
                rig.write(self.weights, row, &terms)?;
            }
            totals.extend(&rig.run("y", self.token)?[..some.len()]);
        }
        Some(totals)
    }
}

pub(super) fn probe(rig: &mut Rig) -> Result<()> {
    let problem = rig.problem::<Fp8BlockGemm>()?;
    if problem.tokens == 0 {
        return Ok(());
    }
    let token = rig.focus(0);
    let length = problem.weights.depth();
    rig.write("a", token, &vec![1.0; length]);
    rig.fill("a_scale", 1.0);
    rig.fill("w_scale", 1.0);
    rig.fill("bias", 0.0);
    let mut sum =
        RowSums { weights: "w", rows: Vec::from_iter(0..problem.weights.rows()), length, token };
    measure_product(&mut sum, rig, problem.settings.mode == Mode::W8a8);
    measure_rounding(&mut sum, rig, problem.settings.out_dtype);
    Ok(())
}
