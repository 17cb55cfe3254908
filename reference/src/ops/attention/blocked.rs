//! Attention through matrix products, on blocks of rows that share a KV head.
//!
//! Values are f64. The sums behind the budgets need few digits and are f32. A block holds its
//! scores against all of its keys, so memory grows linearly with the context.

use std::ops::Range;

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayViewMut1, Zip, s};
use rayon::prelude::*;

use super::budget::{ElementSums, ProductSizes, Roundings, RowSums};
use super::confusions::{EMPTY_LSE_POSITIVE, HEAD_MODULO, SINK_TWICE};
use super::score::Row;
use super::{Problem, Sequence};
use crate::bind::read_finite;
use crate::format::power_of_two;
use crate::operation::require_affordable;
use crate::precision::U32;
use crate::{Element, Expected, Result, Rule, Scope, Tensor};

const MAX_BLOCK_ROWS: usize = 192;
const MAX_BLOCK_SCORES: usize = 1 << 23;
const KEY_CHUNK: usize = 128;
/// Budget sums raise smaller weights and relative values to this, so that no square underflows f32.
const LEAST_FACTOR: f32 = power_of_two(-31) as f32;

struct Block<'a> {
    problem: &'a Problem<'a>,
    roundings: &'a Roundings,
    sequence: &'a Sequence,
    kv_head: usize,
    confusion: Option<&'static str>,
    /// Token and query head.
    rows: Vec<(usize, usize)>,
}

/// The softmax of a block: a matrix row for each of its rows, a column for each of its `keys`.
struct Weights {
    keys: Range<usize>,
    p: Array2<f64>,
    /// The relative error of each weight.
    errors: Array2<f32>,
    sums: Vec<RowSums>,
    /// See [`Roundings::underflow`].
    underflow: Vec<(f64, f64)>,
}

pub(super) fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
    let (heads, width) = (problem.q_heads, problem.v_head_size);
    let tokens = scope.tokens(problem.tokens);
    let mut out = Expected::per_head("out", &tokens, heads, width)?;
    let mut lse = Expected::per_head("lse", &tokens, heads, 1)?;
    let roundings = Roundings::new(problem, &scope.precision);
    let blocks = plan(problem, &roundings, &tokens, scope.confusion)?;

    // Results are listed block after block, so that each block fills its own stretch.
    lse.starts = blocks.iter().flat_map(|block| &block.rows).map(|(t, h)| t * heads + h).collect();
    out.starts = lse.starts.iter().map(|row| row * width).collect();
    let (mut out_rest, mut lse_rest) = (out.flat_mut(), lse.flat_mut());
    let mut work = Vec::new();
    for block in &blocks {
        let out = out_rest.split_off_mut(..block.rows.len() * width);
        work.push((block, out.zip(lse_rest.split_off_mut(..block.rows.len()))));
    }
    let work = work.into_par_iter().with_max_len(1);
    let independent = work.map(|(block, results)| {
        let (out, lse) = results.expect("the blocks cover the rows exactly");
        block.attend(out, lse)
    });
    let independent = independent.collect::<Result<Vec<f64>>>()?.into_iter().sum();
    out.rule = Rule::Budget { independent };
    if scope.confusion == Some(EMPTY_LSE_POSITIVE) {
        lse.flat_mut()
            .iter_mut()
            .filter(|lse| lse.value.is_infinite())
            .for_each(|lse| lse.value = f64::INFINITY);
    }
    Ok(vec![out, lse])
}

fn plan<'a>(
    problem: &'a Problem<'a>,
    roundings: &'a Roundings,
    tokens: &[usize],
    confusion: Option<&'static str>,
) -> Result<Vec<Block<'a>>> {
    let (group, mut blocks, mut pairs) = (problem.group(), Vec::new(), 0.0);
    for sequence in &problem.sequences {
        let first_at = |token: usize| tokens.partition_point(|chosen| *chosen < token);
        let tokens = &tokens[first_at(sequence.queries.start)..first_at(sequence.queries.end)];
        pairs += tokens.iter().map(|t| problem.visible(sequence, *t).len() as f64).sum::<f64>();
        let block_rows = (MAX_BLOCK_SCORES / sequence.keys.max(1)).clamp(1, MAX_BLOCK_ROWS);
        for kv_head in 0..problem.kv_heads {
            let heads = match confusion {
                Some(HEAD_MODULO) => (kv_head..problem.q_heads).step_by(problem.kv_heads),
                _ => (kv_head * group..(kv_head + 1) * group).step_by(1),
            };
            let rows: Vec<_> = tokens.iter().flat_map(|t| heads.clone().map(|h| (*t, h))).collect();
            let block = |rows: &[_]| Block {
                problem,
                roundings,
                sequence,
                kv_head,
                confusion,
                rows: rows.to_vec(),
            };
            blocks.extend(rows.chunks(block_rows).map(block));
        }
    }
    require_affordable(
        pairs * (problem.q_heads * (problem.head_size + problem.v_head_size)) as f64,
    )?;
    Ok(blocks)
}

impl Block<'_> {
    /// Fills `out` and `lse`. Returns how many of the errors in `out` are independent.
    fn attend(&self, out: &mut [Element], lse: &mut [Element]) -> Result<f64> {
        let rows = self.rows.iter().map(|&(t, h)| Row::new(self.problem, self.sequence, t, h));
        let mut rows = rows.collect::<Result<Vec<_>>>()?;
        if self.confusion == Some(SINK_TWICE) {
            rows.iter_mut().for_each(|row| row.sink += std::f64::consts::LN_2);
        }
        let seen = rows.iter().map(|row| row.visible.clone()).filter(|keys| !keys.is_empty());
        let keys = seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0);

        let (mut p, sizes) = self.products(&rows, keys.clone())?;
        let mut errors = Array2::zeros(p.raw_dim());
        let softmax = rows.iter().zip(sizes).zip(p.rows_mut().into_iter().zip(errors.rows_mut()));
        let (sums, underflow) = softmax
            .map(|((row, sizes), (p, errors))| self.softmax(row, sizes, keys.start, p, errors))
            .unzip();
        let weights = Weights { keys, p, errors, sums, underflow };

        self.weigh_values(&weights, out)?;
        lse.iter_mut().zip(&weights.sums).for_each(|(lse, sums)| *lse = self.roundings.lse(sums));
        // A row's errors come from its weights, so no more are independent than keys matter.
        let width = self.problem.v_head_size as f64;
        let rows_with_keys = weights.sums.iter().filter(|sums| sums.squares > 0.0);
        Ok(rows_with_keys.map(|sums| sums.squares.recip().min(width).min(sums.keys)).sum())
    }

    fn gather(&self, name: &str, tensor: Tensor, keys: Range<usize>) -> Result<Array2<f64>> {
        let name = if self.problem.pages.is_some() { &format!("{name}_cache") } else { name };
        gather(name, tensor, keys.map(|key| self.problem.kv_row(self.sequence, key, self.kv_head)))
    }

    /// The scaled products of every row with every key.
    fn products(
        &self,
        rows: &[Row],
        keys: Range<usize>,
    ) -> Result<(Array2<f64>, Vec<ProductSizes>)> {
        let problem = self.problem;
        let q = gather("q", problem.q, self.rows.iter().map(|(t, h)| t * problem.q_heads + h))?;
        let q = q * problem.product_scale();
        let q_abs = q.mapv(|x| x.abs() as f32);
        let q_squares = self.roundings.needs_product_quad().then(|| q_abs.mapv(|x| x * x));

        let mut products = Array2::zeros((rows.len(), keys.len()));
        let mut sizes = vec![ProductSizes::default(); rows.len()];
        for chunk in chunks(keys.clone()) {
            let k = self.gather("k", problem.k, chunk.clone())?;
            let columns = s![.., chunk.start - keys.start..chunk.end - keys.start];
            general_mat_mul(1.0, &q, &k.t(), 0.0, &mut products.slice_mut(columns));

            let k_abs = k.mapv(|x| x.abs() as f32);
            let lin = q_abs.dot(&k_abs.t());
            let quad = q_squares.as_ref().map(|q| q.dot(&k_abs.mapv(|x| x * x).t()));
            for (at, (row, sizes)) in rows.iter().zip(&mut sizes).enumerate() {
                let inside = |key: usize| key.clamp(chunk.start, chunk.end) - chunk.start;
                let visible = s![at, inside(row.visible.start)..inside(row.visible.end)];
                let largest =
                    |of: &Array2<f32>| f64::from(of.slice(visible).fold(0.0, |a, &b| b.max(a)));
                sizes.lin = sizes.lin.max(largest(&lin));
                sizes.quad = sizes.quad.max(quad.as_ref().map_or(0.0, largest).sqrt());
            }
        }
        Ok((products, sizes))
    }

    /// Turns one row of products into weights, and fills in their relative errors.
    fn softmax(
        &self,
        row: &Row,
        products: ProductSizes,
        first_key: usize,
        p: ArrayViewMut1<f64>,
        errors: ArrayViewMut1<f32>,
    ) -> (RowSums, (f64, f64)) {
        let (p, errors) = p.into_slice().zip(errors.into_slice()).expect("rows are contiguous");
        let inside = |key: usize| key.saturating_sub(first_key).min(p.len());
        let visible = inside(row.visible.start)..inside(row.visible.end);
        p[..visible.start].fill(0.0);
        p[visible.end..].fill(0.0);
        let (p, errors) = (&mut p[visible.clone()], &mut errors[visible]);

        let shared_error = self.roundings.row_weight_error(row, self.sequence.keys, products);
        let mut top = row.sink;
        for (key, (p, error)) in row.visible.clone().zip(p.iter_mut().zip(&mut *errors)) {
            let score = row.score(key, *p);
            (*p, *error) =
                (score.value, (shared_error + self.roundings.key_weight_error(&score)) as f32);
            top = top.max(score.value);
        }
        let mut sums =
            RowSums { keys: p.len() as f64, products, top, lse: top, ..RowSums::default() };
        if top == f64::NEG_INFINITY {
            p.fill(0.0);
            errors.fill(0.0);
            return (sums, (0.0, 0.0));
        }

        let mut total = (row.sink - top).exp();
        if total > 0.0 {
            sums.weight_error = total * self.roundings.sink_weight_error(row.sink);
        }
        let mut previous = f64::NAN;
        for (p, error) in p.iter_mut().zip(errors) {
            let below = top - *p;
            // Smaller weights are far below f32's range, and subnormal arithmetic is slow.
            (*p, *error) = match below < 300.0 {
                true => ((-below).exp(), *error + (2.0 * U32 * below) as f32),
                false => (0.0, 0.0),
            };
            total += *p;
            sums.squares += *p * *p;
            sums.weight_error += *p * f64::from(*error);
            sums.tied += if below == previous { *p } else { 0.0 };
            previous = below;
        }
        let largest = total.recip();
        p.iter_mut().for_each(|p| *p *= largest);
        sums.lse = top + total.ln();
        sums.squares *= largest * largest;
        sums.weight_error *= largest;
        sums.tied *= largest;
        (sums, self.roundings.underflow(largest))
    }

    fn weigh_values(&self, weights: &Weights, out: &mut [Element]) -> Result<()> {
        let size = (self.rows.len(), self.problem.v_head_size);
        let [mut value, mut low, mut high, mut lin, mut quad, mut error] =
            std::array::from_fn(|_| Array2::<f64>::zeros(size));
        for chunk in chunks(weights.keys.clone()) {
            let v =
                self.gather("v", self.problem.v, chunk.clone())? * self.problem.settings.v_scale;
            let columns = chunk.start - weights.keys.start..chunk.end - weights.keys.start;
            general_mat_mul(1.0, &weights.p.slice(s![.., columns.clone()]), &v, 1.0, &mut value);
            Zip::from(&mut low).and(&mut high).and(&value).for_each(|low, high, &value| {
                (*low, *high) = (value.min(*low), value.max(*high));
            });

            let unit = v.fold(f64::MIN_POSITIVE, |largest, x| x.abs().max(largest));
            let per_unit = unit.recip();
            let v = v.mapv(|x| budget_factor(x.abs() * per_unit));
            let (rounded, moved) = weights.budget_factors(columns);
            let add = |sum: &mut Array2<f64>, part: Array2<f32>, unit: f64| {
                sum.zip_mut_with(&part, |sum, part| *sum += f64::from(*part) * unit);
            };
            add(&mut error, moved.dot(&v), unit);
            add(&mut lin, rounded.dot(&v), unit);
            let square = |x: f32| x * x;
            add(&mut quad, rounded.mapv_into(square).dot(&v.mapv_into(square)), unit * unit);
        }
        for (row, (out, sums)) in out.chunks_mut(size.1).zip(&weights.sums).enumerate() {
            for (channel, out) in out.iter_mut().enumerate() {
                let at = (row, channel);
                let element = ElementSums {
                    value: value[at],
                    lin: lin[at],
                    quad: quad[at].sqrt(),
                    weight_error: error[at],
                    swing: high[at] - low[at],
                };
                *out = self.roundings.out(sums, &element);
            }
        }
        Ok(())
    }
}

impl Weights {
    /// For each weight: the size that its rounding error is relative to, and its other errors.
    fn budget_factors(&self, columns: Range<usize>) -> (Array2<f32>, Array2<f32>) {
        let size = (self.sums.len(), columns.len());
        let (mut rounded, mut moved) = (Array2::zeros(size), Array2::zeros(size));
        for (row, &(subnormal, flushed)) in self.underflow.iter().enumerate() {
            let at = s![row, columns.clone()];
            let results = Zip::from(rounded.row_mut(row)).and(moved.row_mut(row));
            results.and(self.p.slice(at)).and(self.errors.slice(at)).for_each(
                |rounded, moved, &p, &error| {
                    let lost = p < flushed;
                    *rounded = budget_factor(if lost || p > subnormal { p } else { subnormal });
                    *moved = budget_factor(p) * (error + if lost { 1.0 } else { 0.0 });
                },
            );
        }
        (rounded, moved)
    }
}

#[inline]
fn budget_factor(x: f64) -> f32 {
    if x > 0.0 { LEAST_FACTOR.max(x as f32) } else { 0.0 }
}

fn chunks(keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    keys.clone().step_by(KEY_CHUNK).map(move |start| start..keys.end.min(start + KEY_CHUNK))
}

fn gather(
    name: &str,
    tensor: Tensor,
    rows: impl ExactSizeIterator<Item = usize>,
) -> Result<Array2<f64>> {
    let width = tensor.view.width();
    let mut matrix = Array2::zeros((rows.len(), width));
    let into = matrix.as_slice_mut().expect("allocated in row-major order").chunks_mut(width);
    rows.zip(into).try_for_each(|(row, into)| read_finite(name, tensor, row * width, into))?;
    Ok(matrix)
}
