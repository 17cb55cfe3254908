//! Attention through matrix products, on blocks of rows that share a KV head.
//!
//! A block holds its scores against all of its keys, so memory grows linearly with the context.

use std::ops::Range;

use rayon::prelude::*;

use super::budget::Roundings;
use super::chunks::{Origin, Source, Values};
use super::lossy::Operands;
use super::operands::{K, V};
use super::score::Row;
use super::scratch::{Scratch, ScratchPool};
use super::sizes::Queries;
use super::weights::{Softmax, independent_errors};
use super::{Problem, Sequence};
use crate::error::require;
use crate::nvfp4::{BLOCK, Qdq};
use crate::scope::require_affordable;
use crate::{DType, Element, Expected, Result, Rule, Scope};

const MAX_BLOCK_ROWS: usize = 192;
/// If a KV head has at least this many rows, its blocks share their keys and values.
const LEAST_SHARING_ROWS: usize = 4 * MAX_BLOCK_ROWS;
/// If it has fewer than this, finding its longest keys costs more than passing over the others saves.
const LEAST_RANKING_ROWS: usize = 64;
const MAX_BLOCK_SCORES: usize = 1 << 23;
/// The rows of a query group decide together, so they cannot be cut into smaller blocks.
const MAX_GROUP_SCORES: usize = 1 << 26;

/// What all blocks of a call share.
struct Context<'a> {
    problem: &'a Problem<'a>,
    roundings: Roundings,
    operands: Operands,
}

struct Block<'a> {
    context: &'a Context<'a>,
    sequence: &'a Sequence,
    kv_head: usize,
    origin: Option<Origin>,
    /// Token and query head.
    rows: Vec<(usize, usize)>,
}

/// What a block reports of the budgets in `out`.
#[derive(Default)]
struct Counts {
    independent: f64,
    widened: usize,
}

pub(super) fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
    let heads = problem.q_heads;
    let width = problem.v_head_size;
    let tokens = with_their_groups(problem, scope.tokens(problem.tokens));
    let mut out = Expected::per_head("out", &tokens, heads, width)?;
    let mut lse = Expected::per_head("lse", &tokens, heads, 1)?;
    let roundings = Roundings::new(problem.arithmetic(), &scope.precision);
    let operands = Operands::new(problem)?;
    let context = Context { problem, roundings, operands };
    let blocks = context.plan(&tokens)?;

    // Results are listed block after block, so that each block fills its own stretch.
    lse.starts = blocks.iter().flat_map(|block| &block.rows).map(|(t, h)| t * heads + h).collect();
    out.starts = lse.starts.iter().map(|row| row * width).collect();
    let mut out_rest = out.flat_mut();
    let mut lse_rest = lse.flat_mut();
    let mut work = Vec::new();
    for block in &blocks {
        let out = out_rest.split_off_mut(..block.rows.len() * width);
        work.push((block, out.zip(lse_rest.split_off_mut(..block.rows.len()))));
    }
    let scratch_pool = ScratchPool::default();
    let counts = work.into_par_iter().with_max_len(1).map(|(block, results)| {
        let (out, lse) = results.expect("the blocks cover the rows exactly");
        scratch_pool.with(|scratch| block.attend(scratch, out, lse))
    });
    let counts = counts.collect::<Result<Vec<Counts>>>()?;
    out.rule = Rule::Budget { independent: counts.iter().map(|counts| counts.independent).sum() };
    out.widened = counts.iter().map(|counts| counts.widened).sum();
    Ok(vec![out, lse])
}

/// With skip-softmax, a token depends on the others of its query group.
fn with_their_groups(problem: &Problem, tokens: Vec<usize>) -> Vec<usize> {
    if !problem.settings.skips() {
        return tokens;
    }
    let size = problem.settings.q_tile;
    let groups = problem.sequences.iter().flat_map(|Sequence { queries, .. }| {
        queries.clone().step_by(size).map(move |start| start..queries.end.min(start + size))
    });
    let first_at = |token: usize| tokens.partition_point(|chosen| *chosen < token);
    groups.filter(|group| first_at(group.start) < first_at(group.end)).flatten().collect()
}

impl Context<'_> {
    fn plan(&self, tokens: &[usize]) -> Result<Vec<Block<'_>>> {
        let problem = self.problem;
        let group = self.problem.group();
        // The query heads that read each KV head.
        let mut readers = vec![Vec::new(); problem.kv_heads];
        for (head, kv_head) in problem.kv_head_of.iter().enumerate() {
            readers[*kv_head].push(head);
        }
        let mut blocks = Vec::new();
        let mut pairs = 0.0;
        for sequence in &problem.sequences {
            let first_at = |token: usize| tokens.partition_point(|chosen| *chosen < token);
            let tokens = &tokens[first_at(sequence.queries.start)..first_at(sequence.queries.end)];
            pairs += tokens.iter().map(|t| problem.visible(sequence, *t).len() as f64).sum::<f64>();
            // With a window or `chunk_size`, each block starts its chunks at another key.
            let starts_at_zero =
                problem.settings.window_left < 0 && problem.settings.chunk_size == 0;
            let are_shared = starts_at_zero && tokens.len() * group >= LEAST_SHARING_ROWS;
            for (kv_head, heads) in readers.iter().enumerate() {
                let block = |rows: &[(usize, usize)]| Block {
                    context: self,
                    sequence,
                    kv_head,
                    origin: are_shared.then_some((sequence.queries.start, kv_head)),
                    rows: rows.to_vec(),
                };
                if problem.settings.skips() {
                    let size = problem.settings.q_tile;
                    let keys = sequence.keys;
                    let fits = size.min(tokens.len()) * keys <= MAX_GROUP_SCORES;
                    require!(
                        fits,
                        "`q_tile` {size} times {keys} keys is past the limit of 2^{}",
                        MAX_GROUP_SCORES.ilog2()
                    );
                    for &head in heads {
                        let rows: Vec<_> = tokens.iter().map(|token| (*token, head)).collect();
                        blocks.extend(rows.chunks(size).map(block));
                    }
                } else {
                    let rows: Vec<_> =
                        tokens.iter().flat_map(|t| heads.iter().map(|h| (*t, *h))).collect();
                    let size = (MAX_BLOCK_SCORES / sequence.keys.max(1)).clamp(1, MAX_BLOCK_ROWS);
                    blocks.extend(rows.chunks(size).map(block));
                }
            }
        }
        require_affordable(
            pairs * (problem.q_heads * (problem.head_size + problem.v_head_size)) as f64,
        )?;
        Ok(blocks)
    }
}

impl Block<'_> {
    fn attend(
        &self,
        scratch: &mut Scratch,
        out: &mut [Element],
        lse: &mut [Element],
    ) -> Result<Counts> {
        let Context { problem, roundings, operands } = self.context;
        let rows = self.rows.iter().map(|&(t, h)| Row::new(problem, self.sequence, t, h));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let seen = rows.iter().map(|row| row.visible.clone()).filter(|keys| !keys.is_empty());
        let mut keys = seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0);
        if problem.settings.v_qdq == Qdq::Nvfp4 {
            // A block of V shares its scale with keys that no row may see.
            keys = keys.start / BLOCK * BLOCK
                ..keys.end.next_multiple_of(BLOCK).min(self.sequence.keys);
        }

        let mut q = problem.queries(self.sequence, &self.rows)?;
        operands.queries(&mut q);
        let q = q * problem.product_scale();
        let read_keys = |chunk: Range<usize>| -> Values {
            let mut k = problem.keys_or_values(K, self.sequence, self.kv_head, chunk)?;
            operands.keys(&mut k, problem.k.dtype());
            Ok(k.into())
        };
        let read_values = |chunk: Range<usize>| -> Values {
            let first_raw = problem.first_raw_key(self.sequence).saturating_sub(chunk.start);
            let mut v = problem.keys_or_values(V, self.sequence, self.kv_head, chunk)?;
            operands.values(&mut v, first_raw, problem.v.dtype());
            let scale = problem.settings.v_scale;
            Ok(if scale == 1.0 { v } else { v * scale }.into())
        };
        let k = Source { origin: self.origin, read: &read_keys };
        let v = Source { origin: self.origin, read: &read_values };

        let Scratch { scores, errors, sums } = scratch;
        let size = (rows.len(), keys.len());
        let mut products = scores.matrix(size);
        let has_many_rows = self.sequence.queries.len() * problem.group() >= LEAST_RANKING_ROWS;
        // Decisions rest on the errors of the scores alone, where that of exp hides nothing.
        let slack = roundings
            .negligible_product()
            .filter(|_| has_many_rows && !problem.settings.is_lossy());
        let queries = Queries::new(roundings, &q, &rows, slack);
        let sizes = sums.products(&queries, keys.clone(), products.view_mut(), &k)?;
        let softmax = Softmax { call: Some((problem, self.sequence)), roundings };
        let mut weights = softmax.weights(&rows, keys, products, errors.matrix(size), &sizes);
        let by_token = problem.descales[V].filter(|descale| descale.groups == Some(1));
        if let Some(descale) = by_token.filter(|_| roundings.is_p_in_f16()) {
            let element = |key| problem.scale_of_key(&descale, self.sequence, self.kv_head, key, 0);
            let factors = weights.keys.clone().map(|key| descale.tensor.get(element(key)));
            weights.allow_scaled_underflow(roundings, &Vec::from_iter(factors));
        }
        let widened = sums.weigh_values(roundings, &weights, out, &v)?;
        lse.iter_mut().zip(&weights.rows).for_each(|(lse, row)| *lse = roundings.lse(&row.sums));

        let width = problem.v_head_size;
        for at in (0..rows.len()).filter(|at| rows[*at].is_padding) {
            accept_any_finite(&mut out[at * width..][..width], problem.out_type());
            lse[at] = Element::exact(f64::NAN);
            weights.rows[at].sums.squares = 0.0;
        }
        Ok(Counts { independent: independent_errors(&weights.rows, width), widened })
    }
}

/// Without a sigma, the elements stay out of the RMS.
fn accept_any_finite(elements: &mut [Element], dtype: DType) {
    // A declaration may still double the bound.
    let largest = dtype.largest().min(f64::from(f32::MAX) / 4.0);
    for element in elements {
        element.bound = (largest - element.value.abs()).max(element.value.abs()) as f32;
        element.sigma = 0.0;
    }
}
