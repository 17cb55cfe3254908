//! The cheaper forms of the budget's sums, held against the full ones.

use ndarray::{Array2, s};
use rstest::rstest;

use super::budget::{Arithmetic, Operand, ProductSizes, Roundings};
use super::chunks::{KEY_CHUNK, Source};
use super::score::Row;
use super::sizes::Queries;
use super::sums::Sums;
use super::weights::{Errors, Softmax};
use crate::ops::LseBase;
use crate::{DType, Element, Precision};

const WIDTH: usize = 32;
const KEYS: usize = 4 * KEY_CHUNK + 5;

fn roundings(dtype: DType) -> Roundings {
    let operand = Operand::scaled(dtype, 1.0);
    let call = Arithmetic {
        q: operand,
        k: operand,
        v: operand,
        out: dtype,
        head_size: WIDTH,
        q_factor: 1.0,
        bases: 1.0,
        softcap: false,
        lse_base: LseBase::E,
    };
    Roundings::new(call, &Precision::default())
}

/// Values between -1 and 1.
fn noise(stream: usize, size: (usize, usize)) -> Array2<f64> {
    Array2::from_shape_fn(size, |(i, j)| (((i * size.1 + j).pow(2) + 977 * stream) as f64).sin())
}

/// The largest Σ |q k| of each query. Query `at` sees all keys but the last `3 · at`.
fn sizes(q: &Array2<f64>, k: &Array2<f64>, slack: Option<f64>) -> Vec<f64> {
    let rows = (0..q.nrows()).map(|at| Row::unbiased(KEYS - 3 * at, f64::NEG_INFINITY));
    let rows = Vec::from_iter(rows);
    let queries = Queries::new(&roundings(DType::BF16), q, &rows, slack);
    let source = Source { origin: None, read: &|chunk| Ok(k.slice(s![chunk, ..]).into()) };
    let mut products = Array2::zeros((q.nrows(), KEYS));
    let sizes = Sums::default().products(&queries, 0..KEYS, products.view_mut(), &source).unwrap();
    sizes.iter().map(|sizes| sizes.lin).collect()
}

#[rstest]
fn a_size_falls_short_by_at_most_the_slack(
    #[values(None, Some(0.5), Some(2.0), Some(1e3))] slack: Option<f64>,
) {
    let q = noise(0, (70, WIDTH));
    let k = noise(1, (KEYS, WIDTH));
    let all = q.abs().dot(&k.abs().t());
    for (at, size) in sizes(&q, &k, slack).into_iter().enumerate() {
        let exact = all.slice(s![at, ..KEYS - 3 * at]).fold(0.0, |top, x| x.max(top));
        let allowed = exact - slack.unwrap_or(0.0) - 1e-4..exact + 1e-4;
        assert!(allowed.contains(&size), "row {at}: {size} for {exact}");
    }
}

#[test]
fn a_short_key_is_passed_over_only_where_it_cannot_matter() {
    // The other keys are twice as long as this one, but only it lies along the query.
    let mut q = Array2::zeros((1, WIDTH));
    let mut k = Array2::zeros((KEYS, WIDTH));
    k.column_mut(1).fill(2.0);
    k.row_mut(KEY_CHUNK + 9).swap(0, 1);
    k[[KEY_CHUNK + 9, 0]] = 1.0;
    let slack = roundings(DType::BF16).negligible_product();
    assert_eq!(slack, Some(8.0));
    for (length, size) in [(3.0, 0.0), (9.0, 9.0)] {
        q[[0, 0]] = length;
        assert_eq!(sizes(&q, &k, slack), [size]);
    }
}

/// Whether each row is even, and the elements. With `in_full`, the one row's errors are all used.
fn attend(dtype: DType, mut scores: Array2<f64>, in_full: bool) -> (Vec<bool>, Vec<Element>) {
    let roundings = &roundings(dtype);
    let height = scores.nrows();
    let rows = Vec::from_iter((0..height).map(|_| Row::unbiased(KEYS, f64::NEG_INFINITY)));
    let sizes = vec![ProductSizes { lin: 9.0, quad: 0.0 }; height];
    let mut errors = Array2::zeros(scores.dim());
    let softmax = Softmax { call: None, roundings };
    let mut weights = softmax.weights(&rows, 0..KEYS, scores.view_mut(), errors.view_mut(), &sizes);
    let are_even = weights.rows.iter().map(|row| row.is_even()).collect();
    if in_full {
        weights.rows[0].errors = Errors::Uneven(0);
    }
    let v = noise(2, (KEYS, WIDTH));
    let source = Source { origin: None, read: &|chunk| Ok(v.slice(s![chunk, ..]).into()) };
    let mut out = vec![Element::default(); height * WIDTH];
    Sums::default().weigh_values(roundings, &weights, &mut out, &source).unwrap();
    (are_even, out)
}

/// Wide scores have uneven errors, and in f16 even moderate ones give subnormal weights.
#[rstest]
#[case(DType::BF16, [true, false, true, false, true])]
#[case(DType::F16, [true, false, false, false, true])]
fn even_rows_keep_their_budgets_beside_uneven_ones(#[case] dtype: DType, #[case] even: [bool; 5]) {
    let spreads = ndarray::arr2(&[[0.1], [30.0], [3.0], [20.0], [0.01]]);
    let scores = noise(3, (5, KEYS)) * spreads;
    let (are_even, together) = attend(dtype, scores.clone(), false);
    assert_eq!(are_even, even);
    for (at, together) in together.chunks(WIDTH).enumerate() {
        let (_, full) = attend(dtype, scores.slice(s![at..=at, ..]).to_owned(), true);
        for (cheap, full) in together.iter().zip(full) {
            assert_eq!(cheap.value, full.value);
            for ratio in [cheap.bound / full.bound, cheap.sigma / full.sigma] {
                assert!((ratio - 1.0).abs() < 1e-3, "row {at}: {cheap:?} for {full:?}");
            }
        }
    }
}
