//! The values and the budget of one head's recurrence.
//!
//! A bound on absolute values explodes within 64 tokens. So each rounding error is followed along its
//! true, signed path to a result, and the errors add up in squares. A forward pass finds the size of
//! what each token rounds, and a backward pass from each result how much of it arrives there.
//! `docs/linear-attention.md` has the formulas.

use ndarray::{Array1, Array2, ArrayView1, ArrayViewMut1, Axis, Zip};

use super::head::Head;
use super::recurrence::{Kind, Problem, Wanted};
use crate::approx::{Approx, Budget};
use crate::format::power_of_two;
use crate::precision::{ROUNDING_RMS, U32};
use crate::simd::{largest, sum, vectorized};
use crate::{DType, Precision};

const SIGMAS_IN_A_BOUND: f64 = 6.0;
/// The relative error of each decay. It has one sign for all tokens, so it adds up in line.
const DECAY_ERROR: f64 = power_of_two(-22);
/// ln(1 + exp(x)) is off by about this much, however small it is.
const SOFTPLUS_ERROR: f64 = power_of_two(-23);
/// Less of an error than this share is as good as none. Smaller numbers would become subnormal, and slow.
const NEGLIGIBLE: f64 = 1e-60;
/// This number of results go back through the tokens together, while those are in the cache.
const PATHS_AT_ONCE: usize = 16;

/// What a kernel declares, with the defaults filled in.
pub(super) struct Arithmetic {
    /// The unit roundoff of β and of the operands of a chunk's products.
    operands: f64,
    /// The error of an operand that underflows.
    underflow: f64,
    /// The unit roundoff of the state between tokens.
    state: f64,
    /// The unit roundoff of a scan's steps.
    step: f64,
    chunk: usize,
    decay_error: f64,
}

/// The results of one head.
pub(super) struct Readings<T> {
    /// A row for each wanted token.
    pub out: Array2<T>,
    /// Each is [keys, values].
    pub states: Vec<Array2<T>>,
}

impl Readings<Approx> {
    pub fn take_values(&mut self, other: &Readings<f64>) {
        let states = self.states.iter_mut().zip(&other.states);
        for (own, values) in states.chain([(&mut self.out, &other.out)]) {
            own.zip_mut_with(values, |own, value| own.value = *value);
        }
    }
}

/// What the forward pass leaves of each token.
struct Trace {
    alpha: Array2<f64>,
    /// The variance of w.
    noise: Array2<f64>,
    /// The variance that a rounding of k gives to each unit of what it writes.
    misplaced: Array2<f64>,
    /// The relative error of the token's decay.
    drift: Array1<f64>,
    /// The token rounds as the one before it did.
    repeats: Vec<bool>,
}

/// The state and its companions, as one row of each.
#[derive(Clone, Default)]
struct Rows {
    /// S.
    value: Vec<f64>,
    /// Z, what is left of the state that the chunk started with.
    carried: Vec<f64>,
    /// Q, the squares of the terms that the chunk sums.
    squares: Vec<f64>,
    /// R, the variance of the state's roundings.
    rounded: Vec<f64>,
    /// H, the steps that those roundings may have swallowed.
    swallowed: Vec<f64>,
}

/// Sums over the rows of the state, weighted by a query or a key, for each value channel.
#[derive(Clone)]
struct Sums {
    value: Vec<f64>,
    carried: Vec<f64>,
    /// The variance that the roundings of operands and of the state give.
    variance: Vec<f64>,
}

impl Arithmetic {
    pub fn new(problem: &Problem, declared: &Precision) -> Self {
        let operands = declared.intermediates.unwrap_or(problem.v.dtype());
        let usual_chunk = if matches!(problem.kind, Kind::Scan(_)) { 256 } else { 128 };
        Self {
            operands: operands.roundoff(),
            underflow: operands.half_ulp(0.0).max(DType::F32.least_normal()),
            state: declared.state.unwrap_or(problem.states.dtype()).roundoff(),
            step: declared.dt.unwrap_or(DType::F32).roundoff(),
            chunk: declared.chunk.unwrap_or(usual_chunk),
            decay_error: declared.exp_error.unwrap_or(0.0).max(DECAY_ERROR),
        }
    }

    pub fn readings(&self, head: &Head, wanted: &Wanted) -> Readings<Approx> {
        let (mut readings, trace) = vectorized!(self.forward(head, wanted));
        let paths = wanted.tokens.iter().map(|token| (*token, head.q.row(*token)));
        self.add_inherited(head, &trace, paths.collect(), &mut readings.out);
        // A row of a state is what a query of one channel reads.
        let unit_queries = Array2::eye(if wanted.states.is_empty() { 0 } else { head.k.ncols() });
        for (after, state) in wanted.states.iter().zip(&mut readings.states) {
            let Some(last) = after.checked_sub(1) else { continue };
            let paths = unit_queries.rows().into_iter().map(|query| (last, query));
            self.add_inherited(head, &trace, paths.collect(), state);
        }
        for x in readings.states.iter_mut().flatten().chain(&mut readings.out) {
            x.bound = SIGMAS_IN_A_BOUND * x.variance.sqrt();
        }
        readings
    }

    /// ρ², the relative variance of one operand, for each chunk. A chunk takes differences of sums of γ.
    fn relative_variances(&self, head: &Head) -> Vec<f64> {
        let of_chunk = |gamma: ndarray::ArrayView2<f64>| {
            let steepest =
                |row: ArrayView1<f64>| row.fold(0.0, |most, gamma| gamma.abs().max(most));
            let depth: f64 = gamma.rows().into_iter().map(steepest).sum();
            let in_f32 = U32 * ((head.k.ncols() as f64).sqrt() + 2.0 * depth);
            (ROUNDING_RMS * (self.operands + in_f32)).powi(2)
        };
        head.gamma.axis_chunks_iter(Axis(0), self.chunk).map(of_chunk).collect()
    }

    /// The values, each with the variance of its own reading.
    #[inline(always)]
    fn forward(&self, head: &Head, wanted: &Wanted) -> (Readings<Approx>, Trace) {
        let (tokens, width) = head.v.dim();
        let zeros = vec![0.0; width];
        let start = |row: ArrayView1<f64>| Rows {
            value: row.to_vec(),
            carried: zeros.clone(),
            squares: zeros.clone(),
            rounded: zeros.clone(),
            swallowed: zeros.clone(),
        };
        let mut state = Vec::from_iter(head.initial.rows().into_iter().map(start));
        let step_errors = &head.step_slack * (ROUNDING_RMS * self.step);
        let mut trace = Trace {
            alpha: head.alpha(),
            noise: Array2::zeros((tokens, width)),
            misplaced: Array2::zeros((tokens, width)),
            drift: &step_errors * head.rate + self.decay_error * (1.0 + head.softplus_factor),
            repeats: vec![false; tokens],
        };
        let mut out = Array2::default((wanted.tokens.len(), width));
        let untouched = wanted.states.iter().filter(|after| **after == 0);
        let mut states = Vec::from_iter(untouched.map(|_| head.initial.mapv(Approx::exact)));
        let variances = self.relative_variances(head);
        // The squares of all that meets an operand which may underflow.
        let mut mass = zeros.clone();
        let (mut w, mut last_link) = (zeros.clone(), 0.0);
        let predicts = f64::from(u8::from(head.predicts));
        let softplus_error =
            if head.predicts || head.softplus_factor == 0.0 { 0.0 } else { SOFTPLUS_ERROR };

        for t in 0..tokens {
            let (k, v, alpha) = (row(&head.k, t), row(&head.v, t), row(&trace.alpha, t));
            let (beta, rho2) = (head.beta[t], variances[t / self.chunk]);
            if t.is_multiple_of(self.chunk) {
                mass.fill(1.0);
                state.iter_mut().for_each(|rows| rows.start_chunk(&mut mass));
            }
            let mut predicted = zeros.clone();
            for (rows, (k, alpha)) in
                state.iter().zip(k.iter().zip(alpha)).filter(|_| head.predicts)
            {
                predicted.iter_mut().zip(&rows.value).for_each(|(m, s)| *m += k * alpha * s);
            }
            let key_squares = sum(k, k, |a, b| a * b);
            for j in 0..width {
                w[j] = beta * (v[j] - predicted[j]);
                mass[j] += w[j] * w[j] + key_squares;
            }

            let mut by_key = Sums::new(width);
            for (rows, (k, alpha)) in state.iter_mut().zip(k.iter().zip(alpha)) {
                rows.step(*alpha, *k, &w, self.state);
                if head.predicts {
                    by_key.add(rows, *k, 4.0 * rho2);
                }
            }
            for j in 0..width {
                let of_operands = v[j].powi(2) + predicted[j].powi(2) + by_key.carried[j].powi(2);
                let of_prediction = 2.0 * rho2 * of_operands + by_key.variance[j];
                trace.noise[[t, j]] = 3.0 * rho2 * w[j].powi(2)
                    + predicts * beta.powi(2) * of_prediction
                    + ((softplus_error + step_errors[t]) * v[j]).powi(2)
                    + self.underflow.powi(2) * mass[j];
                trace.misplaced[[t, j]] = 2.0 * rho2 * w[j].powi(2);
            }
            let earlier = if t == 0 { &[][..] } else { row(&head.k, t - 1) };
            let link =
                beta * k.iter().zip(alpha).zip(earlier).map(|((k, a), e)| k * a * e).sum::<f64>();
            trace.repeats[t] = (link - last_link).abs() < 2.0 * self.operands * link.abs();
            last_link = link;

            if let Ok(place) = wanted.tokens.binary_search(&t) {
                self.read(&state, row(&head.q, t), rho2, &mass, out.row_mut(place));
            }
            if wanted.states.binary_search(&(t + 1)).is_ok() {
                let mut whole = Array2::default((state.len(), width));
                for (rows, into) in state.chunks(1).zip(whole.rows_mut()) {
                    self.read(rows, &[1.0], rho2, &mass, into);
                }
                states.push(whole);
            }
        }
        (Readings { out, states }, trace)
    }

    #[inline(always)]
    fn read(
        &self,
        state: &[Rows],
        q: &[f64],
        rho2: f64,
        mass: &[f64],
        into: ArrayViewMut1<Approx>,
    ) {
        let mut sums = Sums::new(mass.len());
        state.iter().zip(q).for_each(|(rows, q)| sums.add(rows, *q, 3.0 * rho2));
        // Without a norm, a kernel may scale its result, and not its query.
        let underflow = self.underflow.powi(2) * sum(q, q, |a, b| a * b).max(1.0);
        for (j, into) in into.into_iter().enumerate() {
            let of_sums = rho2 * (sums.carried[j].powi(2) + sums.value[j].powi(2));
            let variance = sums.variance[j] + of_sums + underflow * mass[j];
            *into = Approx::new(sums.value[j], Budget { bound: 0.0, variance });
        }
    }

    /// Adds the errors of earlier tokens to each row, which is what a query reads after a token.
    fn add_inherited(
        &self,
        head: &Head,
        trace: &Trace,
        queries: Vec<(usize, ArrayView1<f64>)>,
        rows: &mut Array2<Approx>,
    ) {
        let blocks = rows.axis_chunks_iter_mut(Axis(0), PATHS_AT_ONCE);
        for (queries, mut rows) in queries.chunks(PATHS_AT_ONCE).zip(blocks) {
            let path = |(end, query): &(usize, ArrayView1<f64>)| {
                Path::new(*end, query.to_vec(), rows.ncols())
            };
            let mut paths = Vec::from_iter(queries.iter().map(path));
            vectorized!({
                for s in (0..=paths[paths.len() - 1].end).rev() {
                    let ends_chunk = (s + 1).is_multiple_of(self.chunk);
                    for path in paths.iter_mut().filter(|path| s <= path.end && !path.has_faded) {
                        path.step_back(head, trace, s, ends_chunk);
                    }
                }
            });
            for (path, row) in paths.into_iter().zip(rows.rows_mut()) {
                Zip::from(row).and(&path.variance(head)).for_each(|x, more| x.variance += more);
            }
        }
    }
}

#[inline(always)]
fn row(matrix: &Array2<f64>, number: usize) -> &[f64] {
    matrix.row(number).to_slice().expect("rows are contiguous")
}

impl Rows {
    #[inline(always)]
    fn start_chunk(&mut self, mass: &mut [f64]) {
        self.carried.copy_from_slice(&self.value);
        for ((square, mass), s) in self.squares.iter_mut().zip(mass).zip(&self.value) {
            *square = s * s;
            *mass += s * s;
        }
    }

    /// Decays the row, and adds `k w`. `roundoff` is that of the state.
    #[inline(always)]
    fn step(&mut self, alpha: f64, k: f64, w: &[f64], roundoff: f64) {
        let width = w.len();
        let (value, carried) = (&mut self.value[..width], &mut self.carried[..width]);
        let (squares, rounded) = (&mut self.squares[..width], &mut self.rounded[..width]);
        let swallowed = &mut self.swallowed[..width];
        let rounding = (ROUNDING_RMS * (roundoff + U32)).powi(2);
        let flushed = |x: f64| if x.abs() < NEGLIGIBLE { 0.0 } else { x };
        for j in 0..width {
            let written = k * w[j];
            let new = alpha * value[j] + written;
            let change = new - value[j];
            value[j] = new;
            carried[j] = flushed(alpha * carried[j]);
            squares[j] = alpha * alpha * squares[j] + written * written;
            rounded[j] = alpha * alpha * rounded[j] + rounding * new * new;
            let is_swallowed = change.abs() < roundoff * new.abs();
            swallowed[j] =
                if is_swallowed { swallowed[j] + change } else { flushed(alpha * swallowed[j]) };
        }
    }
}

impl Sums {
    #[inline(always)]
    fn new(width: usize) -> Self {
        Self { value: vec![0.0; width], carried: vec![0.0; width], variance: vec![0.0; width] }
    }

    /// `relative` is the variance of each term's roundings, as a share of its square.
    #[inline(always)]
    fn add(&mut self, rows: &Rows, weight: f64, relative: f64) {
        let width = self.value.len();
        let (sums, all_carried) = (&mut self.value[..width], &mut self.carried[..width]);
        let variance = &mut self.variance[..width];
        let (value, carried) = (&rows.value[..width], &rows.carried[..width]);
        let (squares, rounded) = (&rows.squares[..width], &rows.rounded[..width]);
        let swallowed = &rows.swallowed[..width];
        for j in 0..width {
            sums[j] += weight * value[j];
            all_carried[j] += weight * carried[j];
            let terms = crate::simd::higher(squares[j], value[j] * value[j]);
            variance[j] += weight * weight * (relative * terms + rounded[j] + swallowed[j].powi(2));
        }
    }
}

/// The way back from one result.
struct Path {
    /// The token after which the result is read.
    end: usize,
    /// p, how much of each row of the state reaches the result.
    reach: Vec<f64>,
    /// l, the same for an error that the rest of its chunk does not correct.
    uncorrected: Vec<f64>,
    has_faded: bool,
    variance: Vec<f64>,
    /// The deviations of the tokens that round alike, which add up in line.
    alike: Vec<f64>,
    /// The errors of the decays that the path has passed.
    drift: f64,
    /// The sum of the terms of the result, each times its drift, and the sum of their squares.
    aged: Vec<f64>,
    aged_squares: Vec<f64>,
}

impl Path {
    fn new(end: usize, query: Vec<f64>, width: usize) -> Self {
        let zeros = || vec![0.0; width];
        Self {
            end,
            uncorrected: query.clone(),
            reach: query,
            has_faded: false,
            variance: zeros(),
            alike: zeros(),
            drift: 0.0,
            aged: zeros(),
            aged_squares: zeros(),
        }
    }

    #[inline(always)]
    fn step_back(&mut self, head: &Head, trace: &Trace, s: usize, ends_chunk: bool) {
        let (k, alpha, beta) = (row(&head.k, s), row(&trace.alpha, s), head.beta[s]);
        if ends_chunk {
            self.uncorrected.copy_from_slice(&self.reach);
        }
        let along = |path: &[f64]| sum(path, k, |p, k| p * k);
        let weight = sum(&self.reach, k, |p, k| p * k);
        let reach = weight.powi(2).max(along(&self.uncorrected).powi(2));
        let spill =
            sum(&self.reach, k, |p, k| (p * k).powi(2))
                .max(sum(&self.uncorrected, k, |p, k| (p * k).powi(2)));
        let age = self.drift * weight * beta;
        self.drift += trace.drift[s];

        let width = self.variance.len();
        let (noise, misplaced) =
            (&row(&trace.noise, s)[..width], &row(&trace.misplaced, s)[..width]);
        let (aged, aged_squares) = (&mut self.aged[..width], &mut self.aged_squares[..width]);
        let (v, variance) = (&row(&head.v, s)[..width], &mut self.variance[..width]);
        for j in 0..width {
            variance[j] += reach * noise[j] + spill * misplaced[j];
            aged[j] += age * v[j];
            aged_squares[j] += (age * v[j]).powi(2);
        }
        if trace.repeats[s] {
            self.alike
                .iter_mut()
                .zip(noise)
                .for_each(|(sum, noise)| *sum += (reach * noise).sqrt());
        }

        let corrected = if head.predicts { beta * weight } else { 0.0 };
        let flushed = |x: f64| if x.abs() < NEGLIGIBLE { 0.0 } else { x };
        let both = self.reach.iter_mut().zip(&mut self.uncorrected);
        for ((p, l), (k, alpha)) in both.zip(k.iter().zip(alpha)) {
            *p = flushed(alpha * (*p - corrected * k));
            *l = flushed(alpha * *l);
        }
        self.has_faded = ends_chunk
            && largest(&self.reach, largest(&self.uncorrected, 0.0, f64::abs), f64::abs) == 0.0;
    }

    fn variance(mut self, head: &Head) -> Array1<f64> {
        for (p, row) in self.reach.iter().zip(head.initial.rows()).filter(|(p, _)| **p != 0.0) {
            let sums = self.aged.iter_mut().zip(&mut self.aged_squares);
            for ((aged, squares), s) in sums.zip(row) {
                let term = self.drift * p * s;
                *aged += term;
                *squares += term * term;
            }
        }
        Array1::from_shape_fn(self.variance.len(), |j| {
            let of_decays = self.aged[j].powi(2) + self.aged_squares[j];
            self.variance[j] + (self.alike[j] / 2.0).powi(2) + of_decays
        })
    }
}
