//! What an engine relies on when it cuts a sequence into calls.

use std::ops::Range;

use rstest::rstest;
use serde_json::json;

use crate::DType::{F32, I32};
use crate::call::{Call, Views};
use crate::{Memory, Scope};

const TOKENS: usize = 70;
const DRAFTS: usize = 4;
/// The values of each token of `out`.
const WIDTH: usize = 8;

/// A pool, on which one sequence is run piece by piece.
struct Layer {
    op: &'static str,
    pool: Vec<f64>,
}

impl Layer {
    fn new(op: &'static str) -> Self {
        Self { op, pool: vec![0.0; DRAFTS * 64] }
    }

    /// A token's inputs depend only on its number. Returns `out`, and updates the pool.
    fn run(
        &mut self,
        tokens: impl IntoIterator<Item = usize>,
        accepted: Option<usize>,
    ) -> Vec<f64> {
        let (tokens, mut memory, mut views) =
            (Vec::from_iter(tokens), Memory::default(), Views::new());
        let mut add = |name: &str, dtype, shape: &[usize], values: &[f64]| {
            views.insert(name.into(), memory.add_values(dtype, shape, values).unwrap());
        };
        let mut draw = |name: &str, shape: &[usize], range: Range<f64>| {
            let (width, seed) = (shape.iter().product::<usize>(), f64::from(name.as_bytes()[0]));
            let places = tokens.iter().flat_map(|token| token * width..(token + 1) * width);
            let share = |at: usize| ((at as f64 + seed).powi(2).sin() + 1.0) / 2.0;
            let values = places.map(|at| range.start + share(at) * (range.end - range.start));
            add(name, F32, &[&[tokens.len()], shape].concat(), &Vec::from_iter(values));
        };
        let (params, state): (_, &[usize]) = match self.op {
            "gated_delta_rule" => {
                ["q", "k"].into_iter().for_each(|name| draw(name, &[1, 8], -1.0..1.0));
                draw("v", &[2, 4], -1.0..1.0);
                draw("g", &[2, 8], -0.1..0.0);
                draw("beta", &[2], 0.0..1.0);
                (json!({"qk_l2norm": true}), &[DRAFTS, 2, 8, 4])
            }
            "selective_scan" => {
                ["b", "c"].into_iter().for_each(|name| draw(name, &[1, 8], -1.0..1.0));
                draw("x", &[2, 4], -1.0..1.0);
                draw("dt", &[2], 0.0..0.2);
                add("a", F32, &[2], &[-0.1, -1.0]);
                (json!({}), &[DRAFTS, 2, 4, 8])
            }
            _ => {
                draw("x", &[WIDTH], -1.0..1.0);
                add("weight", F32, &[WIDTH, 4], &[0.5, -1.0, 0.25, 2.0].repeat(WIDTH));
                (json!({"activation": "silu"}), &[DRAFTS, 8, WIDTH])
            }
        };
        add("state", F32, state, &self.pool);
        match accepted.filter(|_| self.op != "causal_conv1d") {
            Some(_) => add("state_indices", I32, &[1, DRAFTS], &[0.0, 1.0, 2.0, 3.0]),
            None => add("state_indices", I32, &[1], &[0.0]),
        }
        accepted.into_iter().for_each(|count| add("num_accepted", I32, &[1], &[count as f64]));

        let mut call = Call::new(self.op, params.as_object().unwrap(), views, &memory).unwrap();
        call.allocate_outputs(&mut memory).unwrap();
        call.store(&call.expect(&memory, &Scope::default()).unwrap(), &mut memory).unwrap();
        self.pool = memory.tensor(&call.outputs["state"]).unwrap().to_vec();
        memory.tensor(&call.outputs["out"]).unwrap().to_vec()
    }
}

/// A state is rounded to f32 between calls, and not within one.
fn assert_close(got: &[f64], whole: &[f64]) {
    assert_eq!(got.len(), whole.len());
    assert!(whole.iter().any(|x| x.abs() > 0.1));
    got.iter().zip(whole).for_each(|(got, whole)| assert!((got - whole).abs() < 1e-5));
}

#[rstest]
fn a_prefill_cut_anywhere_equals_the_whole(
    #[values("gated_delta_rule", "selective_scan", "causal_conv1d")] op: &'static str,
) {
    let mut whole = Layer::new(op);
    let out = whole.run(0..TOKENS, None);
    for cut in 0..=TOKENS {
        let mut layer = Layer::new(op);
        assert_close(&[layer.run(0..cut, None), layer.run(cut..TOKENS, None)].concat(), &out);
        assert_close(&layer.pool, &whole.pool);
    }
}

#[rstest]
fn decode_continues_a_prefill(
    #[values("gated_delta_rule", "selective_scan", "causal_conv1d")] op: &'static str,
) {
    let mut layer = Layer::new(op);
    let mut out = layer.run(0..50, None);
    (50..TOKENS).for_each(|token| out.extend(layer.run([token], None)));
    assert_close(&out, &Layer::new(op).run(0..TOKENS, None));
}

#[rstest]
fn rejected_drafts_leave_no_trace(
    #[values("gated_delta_rule", "selective_scan", "causal_conv1d")] op: &'static str,
) {
    let (mut layer, mut out, mut last) = (Layer::new(op), Vec::new(), 1);
    for accepted in [2, 4, 1, 1, 3, 4, 2] {
        let next = out.len() / WIDTH;
        let drafts = (0..DRAFTS).map(|at| next + at + if at < accepted { 0 } else { 1000 });
        out.extend(&layer.run(drafts, Some(last))[..accepted * WIDTH]);
        last = accepted;
    }
    assert_close(&out, &Layer::new(op).run(0..out.len() / WIDTH, None));
}
