//! One head of one sequence, with its norms and gates applied.

use ndarray::{Array1, Array2};

use super::recurrence::{Kind, Problem};
use super::states::Sequence;
use crate::Result;
use crate::bind::gather;

/// Each array has a row for each token.
pub(super) struct Head {
    pub q: Array2<f64>,
    pub k: Array2<f64>,
    pub v: Array2<f64>,
    /// The logarithm of the decay: one column for the head, or one for each key channel.
    pub gamma: Array2<f64>,
    pub beta: Array1<f64>,
    /// [keys, values].
    pub initial: Array2<f64>,
    /// The delta rule takes what the state predicts off the value. The scan does not.
    pub predicts: bool,
    /// What the gate multiplies a softplus by, or 0. A plain softplus has an absolute error.
    pub softplus_factor: f64,
    /// The error of a scan's step, for each unit of roundoff in its computation.
    pub step_slack: Array1<f64>,
    /// What a scan multiplies its step by, to get -γ.
    pub rate: f64,
}

impl Head {
    pub fn read(problem: &Problem, sequence: &Sequence, head: usize) -> Result<Self> {
        Self::read_with_keys_of(problem, sequence, head, problem.key_head(head))
    }

    pub fn read_with_keys_of(
        problem: &Problem,
        sequence: &Sequence,
        head: usize,
        key_head: usize,
    ) -> Result<Self> {
        let rows = |heads: usize, own: usize| sequence.tokens.clone().map(move |t| t * heads + own);
        let [q, k, v] = match problem.kind {
            Kind::Delta(_) => ["q", "k", "v"],
            Kind::Scan(_) => ["c", "b", "x"],
        };
        let mut own = Self {
            q: gather(q, problem.q, rows(problem.key_heads, key_head))?,
            k: gather(k, problem.k, rows(problem.key_heads, key_head))?,
            v: gather(v, problem.v, rows(problem.heads, head))?,
            gamma: Array2::zeros((sequence.tokens.len(), 1)),
            beta: Array1::zeros(sequence.tokens.len()),
            initial: initial_state(problem, sequence, head)?,
            predicts: false,
            softplus_factor: 0.0,
            step_slack: Array1::zeros(sequence.tokens.len()),
            rate: 0.0,
        };
        match &problem.kind {
            Kind::Delta(gates) => gates.apply(problem, sequence, head, &mut own)?,
            Kind::Scan(gates) => gates.apply(problem, sequence, head, &mut own)?,
        }
        Ok(own)
    }

    pub fn tokens(&self) -> usize {
        self.v.nrows()
    }

    /// The decay of each token and key channel.
    pub fn alpha(&self) -> Array2<f64> {
        let alpha = self.gamma.mapv(libm::exp);
        let alpha = alpha.broadcast(self.k.dim()).expect("it has one column, or those of `k`");
        alpha.as_standard_layout().into_owned()
    }
}

fn initial_state(problem: &Problem, sequence: &Sequence, head: usize) -> Result<Array2<f64>> {
    let states = &problem.states;
    let Some((tensor, entry)) = states.tensor.zip(sequence.source) else {
        return Ok(Array2::zeros((problem.key_size, problem.value_size)));
    };
    let rows = states.shape[1];
    let first = (entry * problem.heads + head) * rows;
    let stored = gather(states.input_name(), tensor, first..first + rows)?;
    Ok(if problem.is_transposed() { stored.t().as_standard_layout().into_owned() } else { stored })
}
