//! What `gated_delta_rule` and `selective_scan` share: a state of [keys, values] for each head, which
//! each token decays, writes to with its key, and reads with its query.

use ndarray::{Array2, ArrayView1};
use rayon::prelude::*;

use super::budget::{Arithmetic, Readings};
use super::head::Head;
use super::states::{Sequence, States};
use super::{delta, scan};
use crate::approx::Approx;
use crate::expected::{first_error, require_room};
use crate::scope::require_affordable;
use crate::{Element, Expected, Output, Result, Rule, Scope, Tensor, Work};

/// Kernels end their chunks at multiples of this, or of a part of it.
const CHUNK_EDGE: usize = 64;

/// A call of either operation. For the scan, `q`, `k` and `v` are `c`, `b` and `x`.
#[derive(Clone)]
pub struct Problem<'a> {
    pub q: Tensor<'a>,
    pub k: Tensor<'a>,
    pub v: Tensor<'a>,
    pub dt_bias: Option<Tensor<'a>>,
    pub kind: Kind<'a>,
    pub states: States<'a>,
    pub tokens: usize,
    pub key_heads: usize,
    pub heads: usize,
    pub key_size: usize,
    pub value_size: usize,
}

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Delta(delta::Gates<'a>),
    Scan(scan::Gates<'a>),
}

/// Runs a head token by token, in the way of a confused kernel. It has the values of the readings.
pub(super) type Rerun<'a> = &'a (dyn Fn(&Head, &Wanted) -> Readings<f64> + Sync);

/// The results that are wanted of one sequence.
pub(super) struct Wanted {
    /// The judged tokens, counted from its first, in rising order.
    pub tokens: Vec<usize>,
    /// For each state that is stored, the number of tokens before it, in rising order.
    pub states: Vec<usize>,
}

impl Problem<'_> {
    /// Whether a stored state is [values, keys].
    pub fn is_transposed(&self) -> bool {
        match self.kind {
            Kind::Delta(gates) => gates.settings.state_layout == delta::StateLayout::Vk,
            Kind::Scan(_) => true,
        }
    }

    pub fn key_head(&self, head: usize) -> usize {
        head / (self.heads / self.key_heads)
    }

    /// The terms of the prediction, the update and the reading, token by token.
    pub fn multiply_adds(&self) -> f64 {
        let products = if matches!(self.kind, Kind::Delta(_)) { 3.0 } else { 2.0 };
        products * self.tokens as f64 * (self.heads * self.key_size * self.value_size) as f64
    }

    pub(super) fn outputs(&self) -> Vec<Output> {
        let axes: &[&str] = match self.is_transposed() {
            true => &["slot", "head", "channel", "key channel"],
            false => &["slot", "head", "key channel", "channel"],
        };
        self.states.outputs(self.v, axes)
    }

    pub(super) fn work(&self) -> Work {
        let (written, all) = self.states.share_written();
        Work::products(self.multiply_adds(), false).using(&["state"], written, all)
    }

    /// A fault at the edge of a chunk fades, so every other sampled token moves to the edge before it.
    fn judged_tokens(&self, scope: &Scope) -> Vec<usize> {
        let sample = scope.tokens(self.tokens);
        let are_all = sample.len() == self.tokens;
        let place = |(number, &token): (usize, &usize)| {
            let sequence = self.states.owner(token).filter(|sequence| !sequence.is_padding)?;
            let stays = are_all || number % 2 == 0 || number + 1 == sample.len();
            let past_edge = (token - sequence.tokens.start) % CHUNK_EDGE;
            // In a dense sample, only the first token after an edge moves.
            let follows_edge = number < 2 || sample[number - 2] + past_edge < token;
            let moves = !stays && follows_edge && scope.focus != Some(token);
            Some(if moves { token - past_edge } else { token })
        };
        let mut tokens = Vec::from_iter(sample.iter().enumerate().filter_map(place));
        tokens.sort_unstable();
        tokens.dedup();
        tokens
    }

    pub(super) fn expect(&self, scope: &Scope) -> Result<Vec<Expected>> {
        self.expect_with(scope, &|sequence, head| Head::read(self, sequence, head), None)
    }

    /// A confusion may read a head in another way, or replace the values and keep their budgets.
    pub(super) fn expect_with(
        &self,
        scope: &Scope,
        read: &(dyn Fn(&Sequence, usize) -> Result<Head> + Sync),
        rerun: Option<Rerun>,
    ) -> Result<Vec<Expected>> {
        let Self { heads, key_size, value_size, .. } = *self;
        let tokens = self.judged_tokens(scope);
        let stored = self.states.share_written().0;
        require_room("out", tokens.len() * heads, value_size)?;
        require_room(self.states.output_name(), stored * heads * key_size, value_size)?;
        let looks_back =
            |token: &usize| self.states.owner(*token).map(|one| token - one.tokens.start);
        let looks_back = tokens.iter().filter_map(looks_back).sum::<usize>() as f64;
        let backward = 4.0 * looks_back * (heads * (key_size + value_size)) as f64;
        require_affordable(8.0 * self.multiply_adds() + backward)?;

        let arithmetic = Arithmetic::new(self, &scope.precision);
        let tasks = self.states.live().flat_map(|one| (0..heads).map(move |head| (one, head)));
        let compute = |(sequence, number): (&Sequence, usize)| {
            let [first, end] = [sequence.tokens.start, sequence.tokens.end]
                .map(|edge| tokens.partition_point(|token| *token < edge));
            let own = &tokens[first..end];
            let wanted = Wanted {
                tokens: own.iter().map(|token| token - sequence.tokens.start).collect(),
                states: sequence.stores.iter().map(|store| store.after).collect(),
            };
            let head = read(sequence, number)?;
            let mut readings = arithmetic.readings(&head, &wanted);
            if let Some(rerun) = rerun {
                readings.take_values(&rerun(&head, &wanted));
            }
            let mut out = Vec::new();
            for (token, row) in own.iter().zip(readings.out.rows()) {
                let start = (token * heads + number) * value_size;
                out.push((start, self.finish_row(scope, [*token, number], row)?));
            }
            let states = sequence.stores.iter().zip(&readings.states);
            let states =
                states.flat_map(|(store, state)| self.rows_of(store.entry * heads + number, state));
            Ok([out, states.collect()])
        };
        let mut spans = first_error(Vec::from_iter(tasks).into_par_iter().map(compute))?;

        let gather = |(at, output): (usize, &Output)| {
            let mut rows = Vec::from_iter(spans.iter_mut().flat_map(|own| own[at].drain(..)));
            rows.sort_unstable_by_key(|(start, _)| *start);
            let width = output.shape[output.shape.len() - 1];
            // The channels of a row share the roundings of its query and of its keys.
            let independent = if at == 0 { rows.len() } else { stored * heads };
            let rule = Rule::independent(independent * width.isqrt());
            let mut expected =
                Expected::new(output.name, rule, (rows.len(), width), |row| rows[row].0)?;
            let into = expected.flat_mut().chunks_mut(width);
            into.zip(rows).for_each(|(into, (_, row))| into.copy_from_slice(&row));
            Ok(expected)
        };
        self.outputs().iter().enumerate().map(gather).collect()
    }

    fn finish_row(
        &self,
        scope: &Scope,
        [token, head]: [usize; 2],
        row: ArrayView1<Approx>,
    ) -> Result<Vec<Element>> {
        let mut row = row.to_vec();
        if let Kind::Scan(gates) = &self.kind {
            gates.skip_and_gate(self, &scope.precision, [token, head], &mut row)?;
        }
        Ok(row.into_iter().map(|y| y.finish(self.v.dtype())).collect())
    }

    /// The stored rows of the matrix with this number, each with the element that it starts at.
    fn rows_of(&self, matrix: usize, state: &Array2<Approx>) -> Vec<(usize, Vec<Element>)> {
        let stored = if self.is_transposed() { state.t() } else { state.view() };
        let row = |(number, row): (usize, ArrayView1<Approx>)| {
            let elements = row.iter().map(|x| x.finish(self.states.dtype())).collect();
            (matrix * state.len() + number * row.len(), elements)
        };
        stored.rows().into_iter().enumerate().map(row).collect()
    }
}
