//! Properties that follow from the definition of attention.

use approx::assert_abs_diff_eq;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::{Attention, definition};
use crate::call::{Call, Views};
use crate::{DType, Memory, Op, Params, Scope};

const KV_HEADS: usize = 2;
const DK: usize = 5;
const DV: usize = 3;
const EXTENT: usize = 7;

/// One sequence. Every value is a function of its logical index, whatever the storage.
#[derive(Clone, Debug)]
struct Sample {
    queries: usize,
    keys: usize,
    group: usize,
    params: Params,
    biases: bool,
    sinks: bool,
    salt: f64,
}

type Tensors = Vec<(&'static str, DType, Vec<usize>, Vec<f64>)>;

fn samples() -> impl Strategy<Value = Sample> {
    let window = || prop_oneof![Just(-1_i64), 0..150_i64];
    let masks = (any::<bool>(), any::<bool>(), window(), window(), any::<bool>());
    let sizes = (1..70_usize, 0..300_usize, 1..4_usize);
    (sizes, masks, any::<[bool; 3]>(), 0.0..1e3).prop_map(|(sizes, masks, flags, salt)| {
        let params = json!({
            "causal": masks.0,
            "causal_align": if masks.1 { "top_left" } else { "bottom_right" },
            "window_left": masks.2,
            "window_right": masks.3,
            "softcap": if masks.4 { 1.5 } else { 0.0 },
            "lse_base": if flags[2] { "2" } else { "e" },
            "k_scale": 0.7,
            "v_scale": 1.3,
        });
        let params = params.as_object().unwrap().clone();
        let (queries, keys, group) = sizes;
        Sample { queries, keys, group, params, biases: flags[0], sinks: flags[1], salt }
    })
}

impl Sample {
    fn values(&self, stream: usize, rows: std::ops::Range<usize>, width: usize) -> Vec<f64> {
        let noise = |at: usize| (self.salt + (at * at + 977 * stream) as f64).sin() * 2.0;
        (rows.start * width..rows.end * width).map(noise).collect()
    }

    fn query_side(&self, rows: std::ops::Range<usize>) -> Tensors {
        let heads = KV_HEADS * self.group;
        let mut tensors = Tensors::new();
        let mut per_token = |name, stream, rest: &[usize]| {
            let values = self.values(stream, rows.clone(), rest.iter().product());
            tensors.push((name, DType::F32, [&[rows.len()], rest].concat(), values));
        };
        per_token("q", 0, &[heads, DK]);
        if self.sinks {
            per_token("sinks", 1, &[heads]);
        }
        if self.biases {
            per_token("rel_logits", 2, &[heads, EXTENT]);
            let slopes = (0..heads).map(|head| 0.1 / (head + 1) as f64).collect();
            tensors.push(("alibi_slopes", DType::F32, vec![heads], slopes));
        }
        tensors
    }

    fn packed(&self, keys: std::ops::Range<usize>) -> Tensors {
        let side = |name, stream, width| {
            let values = self.values(stream, keys.clone(), KV_HEADS * width);
            (name, DType::F32, vec![keys.len(), KV_HEADS, width], values)
        };
        vec![side("k", 3, DK), side("v", 4, DV)]
    }

    fn paged(&self, size: usize, table: &[usize], head_major: bool) -> Tensors {
        let side = |name, stream, width: usize| {
            let mut cache = vec![f64::NAN; table.len() * size * KV_HEADS * width];
            let values = self.values(stream, 0..self.keys, KV_HEADS * width);
            for (row, values) in values.chunks(width).enumerate() {
                let key = row / KV_HEADS;
                let head = row % KV_HEADS;
                let inner = if head_major {
                    head * size + key % size
                } else {
                    key % size * KV_HEADS + head
                };
                let row = table[key / size] * size * KV_HEADS + inner;
                cache[row * width..][..width].copy_from_slice(values);
            }
            let inner = if head_major { [KV_HEADS, size] } else { [size, KV_HEADS] };
            (name, DType::F32, vec![table.len(), inner[0], inner[1], width], cache)
        };
        let pages = table.iter().map(|page| *page as f64).collect();
        vec![
            side("k_cache", 3, DK),
            side("v_cache", 4, DV),
            ("block_table", DType::I32, vec![1, table.len()], pages),
            ("seq_lens_k", DType::I64, vec![1], vec![self.keys as f64]),
        ]
    }

    fn attend(&self, queries: std::ops::Range<usize>, keys: Tensors) -> [Vec<f64>; 2] {
        evaluate("attention", &self.params, [self.query_side(queries), keys].concat())
    }

    fn whole(&self) -> [Vec<f64>; 2] {
        self.attend(0..self.queries, self.packed(0..self.keys))
    }
}

fn call(op: &str, params: &Params, tensors: Tensors) -> (Call, Memory) {
    let mut memory = Memory::default();
    let mut views = Views::new();
    for (name, dtype, shape, values) in tensors {
        views.insert(name.into(), memory.add_values(dtype, &shape, &values).unwrap());
    }
    (Call::new(op, params, views, &memory).unwrap(), memory)
}

/// `out` and `lse`, in row-major order.
fn evaluate(op: &str, params: &Params, tensors: Tensors) -> [Vec<f64>; 2] {
    let (call, memory) = call(op, params, tensors);
    let expected = call.expect(&memory, &Scope::default()).unwrap();
    std::array::from_fn(|output| {
        let mut runs: Vec<_> =
            expected[output].starts.iter().zip(expected[output].elements.rows()).collect();
        runs.sort_by_key(|run| run.0);
        runs.into_iter().flat_map(|run| run.1).map(|element| element.value).collect()
    })
}

fn assert_close(a: &[f64], b: &[f64], epsilon: f64) {
    assert_eq!(a.len(), b.len());
    for (a, b) in a.iter().zip(b).filter(|(a, b)| a != b) {
        assert_abs_diff_eq!(a, b, epsilon = epsilon);
    }
}

fn shuffled_pages() -> impl Strategy<Value = Vec<usize>> {
    Just((0..101).collect::<Vec<usize>>()).prop_shuffle()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn blocked_equals_the_definition(sample in samples()) {
        let tensors = [sample.query_side(0..sample.queries), sample.packed(0..sample.keys)].concat();
        let (call, memory) = call("attention", &sample.params, tensors);
        let problem = Attention::problem(&call.params, &call.inputs(&memory).unwrap()).unwrap();
        let heads = problem.q_heads;
        let sequence = &problem.sequences[0];
        let rows = (0..sample.queries * heads).map(|row| definition::attend(&problem, sequence, row / heads, row % heads).unwrap());
        let (out, lse): (Vec<_>, Vec<_>) = rows.unzip();
        let blocked = sample.whole();
        assert_close(&blocked[0], &out.concat(), 1e-12);
        assert_close(&blocked[1], &lse, 1e-12);
    }

    /// On one thread, every block works in the memory that the block before it left.
    #[test]
    fn the_number_of_threads_changes_no_bit(sample in samples()) {
        let tensors = [sample.query_side(0..sample.queries), sample.packed(0..sample.keys)];
        let (call, memory) = call("attention", &sample.params, tensors.concat());
        let [one, three] = [1, 3].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            let outputs = pool.install(|| call.expect(&memory, &Scope::default())).unwrap();
            Vec::from_iter(outputs.into_iter().map(|output| (output.rule, output.elements)))
        });
        prop_assert!(one == three);
    }

    #[test]
    fn paged_equals_packed(mut sample in samples(), size in 3..20_usize, head_major: bool, table in shuffled_pages()) {
        let packed = sample.whole();
        sample.params.insert("kv_layout".into(), json!(if head_major { "HND" } else { "NHD" }));
        prop_assert_eq!(sample.attend(0..sample.queries, sample.paged(size, &table, head_major)), packed);
    }

    #[test]
    fn permuting_pages_changes_nothing(sample in samples(), a in shuffled_pages(), b in shuffled_pages()) {
        let attend = |table| sample.attend(0..sample.queries, sample.paged(4, table, false));
        prop_assert_eq!(attend(&a), attend(&b));
    }

    #[test]
    fn decode_equals_the_last_row_of_prefill(mut sample in samples()) {
        sample.params.insert("causal_align".into(), json!("bottom_right"));
        let decode = sample.attend(sample.queries - 1..sample.queries, sample.packed(0..sample.keys));
        for (decode, prefill) in decode.iter().zip(sample.whole()) {
            assert_close(decode, &prefill[prefill.len() - decode.len()..], 1e-12);
        }
    }

    #[test]
    fn a_split_and_merge_equals_the_whole(mut sample in samples(), cut in 0.0..=1.0_f64) {
        // A part cannot know its keys' positions, so nothing may depend on them.
        sample.params.retain(|key, _| !key.starts_with("causal") && !key.starts_with("window"));
        sample.biases = false;
        let cut = (cut * sample.keys as f64).round() as usize;
        let first = sample.attend(0..sample.queries, sample.packed(0..cut));
        let without_sink = Sample { sinks: false, ..sample.clone() };
        let second = without_sink.attend(0..sample.queries, sample.packed(cut..sample.keys));

        let shape = [2, sample.queries, KV_HEADS * sample.group, DV];
        let both = |output: usize| [&first[output][..], &second[output]].concat();
        let parts = vec![
            ("outs", DType::F32, shape.to_vec(), both(0)),
            ("lses", DType::F32, shape[..3].to_vec(), both(1)),
        ];
        let params = Params::from_iter([("lse_base".to_owned(), sample.params["lse_base"].clone())]);
        for (merged, whole) in evaluate("merge_attention_states", &params, parts).iter().zip(sample.whole()) {
            assert_close(merged, &whole, 1e-5);
        }
    }
}

/// Blocks hand their keys and values on only where there are many rows.
#[test]
fn shared_chunks_give_what_fresh_ones_do() {
    let params = json!({ "causal": true }).as_object().unwrap().clone();
    let sample = Sample {
        queries: 300,
        keys: 400,
        group: 3,
        params,
        biases: false,
        sinks: false,
        salt: 1.0,
    };
    let mut keys = sample.packed(0..400);
    // Values that grow from chunk to chunk change the unit of the budget sums.
    keys[1].3.iter_mut().enumerate().for_each(|(at, x)| *x *= 1.01_f64.powi(at as i32 / 2));
    let (call, memory) =
        call("attention", &sample.params, [sample.query_side(0..300), keys].concat());
    let [all, few] = [None, Some(40)].map(|max_tokens| {
        call.expect(&memory, &Scope { max_tokens, ..Scope::default() }).unwrap().remove(0)
    });
    assert!(few.starts.len() < all.starts.len() / 4);
    for (start, fresh) in few.starts.iter().zip(few.elements.rows()) {
        let shared = all.elements.row(all.starts.iter().position(|other| other == start).unwrap());
        for (fresh, shared) in fresh.iter().zip(shared) {
            assert_eq!(fresh.value, shared.value);
            assert_abs_diff_eq!(fresh.bound / shared.bound, 1.0, epsilon = 1e-4);
            assert_abs_diff_eq!(fresh.sigma / shared.sigma, 1.0, epsilon = 1e-4);
        }
    }
}
