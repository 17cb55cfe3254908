//! One row of attention in which a few keys are live. All others score far below them and hold zeros.
//!
//! Where each live key has a channel of V to itself, the output shows the weights. Their ratios do not
//! depend on the denominator, so a sink or a key too many cannot pass for a rounding.

use std::collections::BTreeSet;

use crate::DType;
use crate::probe::sums::{Column, Sum};
use crate::probe::{LARGE, Rig, binade, shortened};

/// The channels of Q and K that the probes use. The last one sets the other keys apart.
pub(crate) const SCORE_CHANNELS: usize = 8;
/// The most live keys in one call.
const MOST_KEYS: usize = 16;
/// The keys that are not live score at least this far below zero.
const DEPTH: f64 = 96.0;

/// The start of a query or a key, in stored values. The other channels are zero.
pub(crate) type Vector = Vec<f64>;

/// Where an operation keeps the query and the keys of one row.
pub(crate) trait Storage {
    fn write_query(&self, rig: &mut Rig, q: &[f64; SCORE_CHANNELS]) -> Option<()>;

    /// `key` counts the keys that the row sees.
    fn write_key(
        &self,
        rig: &mut Rig,
        key: usize,
        k: &[f64; SCORE_CHANNELS],
        v: &[f64],
    ) -> Option<()>;

    /// The channels of a row of the output that show the values which were written.
    fn read_values(&self, out: Vec<f64>) -> Vec<f64> {
        out
    }
}

pub(crate) struct Row<'a> {
    pub storage: &'a dyn Storage,
    /// Its number among the rows of `out`.
    pub number: usize,
    /// The number of keys that it sees, and that can be live.
    pub keys: usize,
    /// The number of further keys that it sees.
    pub unusable_keys: usize,
    /// This key and the next lie in one tile, whatever the tile's size.
    pub first: usize,
    /// The number of channels of V that can be set freely.
    pub channels: usize,
    pub types: Types,
    /// What the other keys hold in the last channel, once they have been written.
    pub buried: Option<f64>,
}

#[derive(Clone, Copy)]
pub(crate) struct Types {
    pub q: DType,
    pub k: DType,
    pub v: DType,
    pub out: DType,
}

/// A live key.
pub(super) struct Key {
    pub at: usize,
    pub k: Vector,
    pub v: Vec<f64>,
}

/// A parameter, or 1 if the operation has none of that name.
pub(super) fn factor(rig: &Rig, name: &str) -> f64 {
    rig.param(name).and_then(serde_json::Value::as_f64).unwrap_or(1.0)
}

/// The factor between a product of stored values and a score.
pub(super) fn product_scale(rig: &Rig) -> f64 {
    ["scale", "q_scale", "k_scale"].iter().map(|name| factor(rig, name)).product()
}

/// Two powers of two whose product is within a factor of 2 below `product`. The second has its sign,
/// and is small enough for FP8.
pub(super) fn factors(product: f64) -> (f64, f64) {
    let k = binade(product.abs().sqrt()).min(LARGE / 2.0);
    (binade(product) / k, k.copysign(product))
}

/// A query, keys that score nearly as wanted, and their true scores. Every type holds the values.
pub(super) fn with_scores(rig: &Rig, wanted: &[f64]) -> (Vector, Vec<Vector>, Vec<f64>) {
    let scale = product_scale(rig);
    let (q, _) = factors(wanted.iter().fold(0.0, |most, x| x.abs().max(most)) / scale);
    let key = |score: &f64| {
        let k = score / scale / q;
        let rest = shortened(8.0 * (k - shortened(k)));
        vec![shortened(k), if rest.abs() < 1.0 / 64.0 { 0.0 } else { rest }]
    };
    let keys = Vec::from_iter(wanted.iter().map(key));
    let scores = keys.iter().map(|k| scale * q * (k[0] + k[1] / 8.0)).collect();
    (vec![q, q / 8.0], keys, scores)
}

fn padded(start: &[f64], last: f64) -> [f64; SCORE_CHANNELS] {
    let mut vector = [0.0; SCORE_CHANNELS];
    vector[..start.len()].copy_from_slice(start);
    vector[SCORE_CHANNELS - 1] = last;
    vector
}

impl Row<'_> {
    /// Runs the kernel with these live keys, and reads one row of the output of this name.
    fn run(&mut self, rig: &mut Rig, q: &[f64], live: &[Key], output: &str) -> Option<Vec<f64>> {
        let (deep_q, deep_k) = factors(-2.0 * DEPTH / product_scale(rig));
        let buried = padded(&[], deep_k);
        if self.buried != Some(deep_k) {
            let mut all = 0..self.keys + self.unusable_keys;
            all.try_for_each(|key| self.storage.write_key(rig, key, &buried, &[]))?;
            self.buried = Some(deep_k);
        }
        let mut write =
            |key: &Key| self.storage.write_key(rig, key.at, &padded(&key.k, 0.0), &key.v);
        let result = live
            .iter()
            .try_for_each(&mut write)
            .and_then(|()| self.storage.write_query(rig, &padded(q, deep_q)))
            .and_then(|()| match output {
                "lse" => rig.run_element(output, self.number).map(|lse| vec![lse]),
                _ => rig.run(output, self.number),
            });
        live.iter().try_for_each(|key| self.storage.write_key(rig, key.at, &buried, &[]))?;
        result
    }

    /// The output with these live keys, in the stored values of V.
    pub(super) fn attend(&mut self, rig: &mut Rig, q: &[f64], live: &[Key]) -> Option<Vec<f64>> {
        let out = self.storage.read_values(self.run(rig, q, live, "out")?);
        Some(out.iter().map(|x| x / factor(rig, "v_scale")).collect())
    }

    /// The weight of each of `others`, relative to that of `base`. Each has a guess, which the kernel
    /// itself takes off, so that only the difference is rounded to the output's type.
    pub(super) fn weights(
        &mut self,
        rig: &mut Rig,
        q: &[f64],
        base: &[f64],
        others: &[(Vector, f64)],
    ) -> Option<Vec<f64>> {
        let room = (self.keys - self.first).min(self.channels).min(MOST_KEYS) - 1;
        let mut weights = Vec::new();
        for some in others.chunks(Some(room).filter(|room| *room > 0)?) {
            let guesses = some.iter().map(|(_, guess)| -guess * LARGE);
            let v = std::iter::once(LARGE).chain(guesses).collect();
            let mut live = vec![Key { at: self.first, k: base.to_vec(), v }];
            for (number, (k, _)) in (1..).zip(some) {
                let v = [vec![0.0; number], vec![LARGE]].concat();
                live.push(Key { at: self.first + number, k: k.clone(), v });
            }
            let out = self.attend(rig, q, &live)?;
            weights.extend(some.iter().zip(&out[1..]).map(|((_, guess), x)| guess + x / out[0]));
        }
        Some(weights)
    }

    /// How far each of `others` scores above `base`. A row with one key shows it only in its LSE.
    pub(super) fn gaps(
        &mut self,
        rig: &mut Rig,
        q: &[f64],
        base: &[f64],
        others: &[Vector],
    ) -> Option<Vec<f64>> {
        if self.keys > 1 {
            let others = Vec::from_iter(others.iter().map(|k| (k.clone(), 0.0)));
            return Some(self.weights(rig, q, base, &others)?.iter().map(|w| w.ln()).collect());
        }
        let is_base_2 = rig.param("lse_base").is_some_and(|base| base == "2");
        let unit = if is_base_2 { std::f64::consts::LN_2 } else { 1.0 };
        let mut score = |k: &[f64]| {
            let key = Key { at: 0, k: k.to_vec(), v: Vec::new() };
            Some(self.run(rig, q, &[key], "lse")?[0] * unit)
        };
        let base = score(base)?;
        others.iter().map(|k| Some(score(k)? - base)).collect()
    }
}

/// Keys that all score the same weigh their values alike, so the output is a plain sum.
impl Sum for Row<'_> {
    fn length(&self) -> usize {
        self.keys
    }

    fn totals(&mut self, rig: &mut Rig, columns: &[Column]) -> Option<Vec<f64>> {
        let mut totals = Vec::new();
        for some in columns.chunks(self.channels) {
            let places = BTreeSet::from_iter(some.iter().flatten().map(|(at, _)| *at));
            let key = |&at: &usize| {
                let value = |column: &Column| {
                    column.iter().find(|term| term.0 == at).map_or(0.0, |term| term.1)
                };
                Key { at, k: Vec::new(), v: some.iter().map(value).collect() }
            };
            let means = self.attend(rig, &[], &Vec::from_iter(places.iter().map(key)))?;
            totals.extend(means[..some.len()].iter().map(|mean| mean * places.len() as f64));
        }
        Some(totals)
    }
}
