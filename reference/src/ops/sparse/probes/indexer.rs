//! Probes of the indexer: what its operands and its logits are rounded to.

use crate::ops::sparse::indexer::{Indexer, IndexerLogits, IndexerLogitsPaged, KeySource};
use crate::ops::sparse::topk::IndexerTopk;
use crate::probe::{LARGE, NARROW_TYPES, Rig};
use crate::{DType, Result};

/// The channels of Q and K that the probes use.
const CHANNELS: usize = 7;
/// Numbers between 1 and 2 with no short form, whose roundings differ.
const AWKWARD: [f64; 3] = [1.3371, 1.7183, 1.1414];

/// One row of the indexer, in which at most two heads have a weight.
struct Row<'a> {
    indexer: &'a Indexer<'a>,
    number: usize,
    /// The columns that it sees, and where their keys lie.
    keys: Vec<(usize, usize)>,
}

pub(in crate::ops::sparse) fn probe_logits(rig: &mut Rig) -> Result<()> {
    measure_logits(&rig.problem::<IndexerLogits>()?.indexer, rig);
    Ok(())
}

pub(in crate::ops::sparse) fn probe_paged_logits(rig: &mut Rig) -> Result<()> {
    measure_logits(&rig.problem::<IndexerLogitsPaged>()?.indexer, rig);
    Ok(())
}

/// Only the selection shows, so only the type of the logits is measured.
pub(in crate::ops::sparse) fn probe_topk(rig: &mut Rig) -> Result<()> {
    let problem = rig.problem::<IndexerTopk>()?;
    let row = Row::new(&problem.indexer, rig).filter(|row| row.keys.len() > problem.choice.k);
    if let Some(dtype) = row.and_then(|row| row.ranking_type(rig, problem.choice.k)) {
        rig.measured.note("scores", dtype, DType::F32);
    }
    Ok(())
}

fn measure_logits(indexer: &Indexer, rig: &mut Rig) -> Option<()> {
    let row = Row::new(indexer, rig)?;
    row.write_heads(rig, &[1.0], &[])?;
    let logit = row.logits(rig, &[vec![1.0]], 1.0)?[0];
    rig.control(logit, indexer.queries.scale);
    if let Some(dtype) = row.logit_type(rig) {
        rig.measured.note("scores", dtype, DType::F32);
    }
    let dtype = row.operand_type(rig)?;
    rig.measured.note("dequantized", dtype, DType::F32);
    Some(())
}

impl<'a> Row<'a> {
    fn new(indexer: &'a Indexer<'a>, rig: &Rig) -> Option<Self> {
        let keys = |row: usize| {
            let columns = indexer.window.of(row);
            Vec::from_iter(columns.filter_map(|column| Some((column, indexer.slot(row, column)?))))
        };
        let rows = std::iter::once(rig.focus(0)).chain(0..indexer.queries.rows);
        let mut rows = rows.take_while(|row| *row < indexer.queries.rows);
        let number = rows.find(|row| !keys(*row).is_empty())?;
        (indexer.queries.width >= CHANNELS).then(|| Self { indexer, number, keys: keys(number) })
    }

    /// Gives the first two heads these queries and a weight of 1, and the others no weight.
    fn write_heads(&self, rig: &mut Rig, first: &[f64], second: &[f64]) -> Option<()> {
        let heads = self.indexer.queries.heads;
        for head in 0..heads {
            let q = [first, second].get(head).copied().unwrap_or_default();
            rig.write("q", self.number * heads + head, q)?;
        }
        rig.write("weights", self.number, &[1.0; 2][..heads.min(2)])
    }

    fn write_key(&self, rig: &mut Rig, slot: usize, k: &[f64], scale: f64) -> Option<()> {
        let KeySource::Paged { page, .. } = &self.indexer.keys else {
            rig.write_at("k_scale", slot, &[scale]);
            return rig.write("k", slot, k);
        };
        let bytes = rig.bytes("cache", slot / page.size)?;
        let [codes, scales, _] = page.planes().map(|at| at.start + slot % page.size * at.pitch);
        let mut padded = k.to_vec();
        padded.resize(self.indexer.queries.width, 0.0);
        DType::E4M3.encode(&padded, &mut bytes[codes..]);
        DType::F32.encode(&[scale], &mut bytes[scales..]);
        Some(())
    }

    /// The logit of each key, with this scale on all of them.
    fn logits(&self, rig: &mut Rig, keys: &[Vec<f64>], scale: f64) -> Option<Vec<f64>> {
        let mut logits = Vec::new();
        for some in keys.chunks(self.keys.len()) {
            let mut places = some.iter().zip(&self.keys);
            places.try_for_each(|(k, (_, slot))| self.write_key(rig, *slot, k, scale))?;
            let row = rig.run("logits", self.number)?;
            logits.extend(self.keys[..some.len()].iter().map(|(column, _)| row[*column]));
        }
        Some(logits)
    }

    /// Makes the logit of the key `[LARGE, x, y]` 1 + (x + y) / 2^bits times a constant. The term x is
    /// part of a dot product, and y of the sum over the heads.
    fn write_steps(&self, rig: &mut Rig, bits: i32) -> Option<()> {
        let step = LARGE / 2_f64.powi(bits);
        let has_two_heads = self.indexer.queries.heads > 1;
        let first = [1.0, step, if has_two_heads { 0.0 } else { step }];
        self.write_heads(rig, &first, &[0.0, 0.0, step])
    }

    /// Of four logits that are 2^-bits apart, two are equal once they are rounded.
    fn logit_type(&self, rig: &mut Rig) -> Option<DType> {
        let staircase = |channel: usize| {
            (0..4).map(move |steps| {
                let mut key = vec![LARGE, 0.0, 0.0];
                key[channel] = f64::from(steps);
                key
            })
        };
        let keys = Vec::from_iter(staircase(1).chain(staircase(2)));
        let mut has_flat_step = |bits: i32| {
            self.write_steps(rig, bits)?;
            let logits = self.logits(rig, &keys, 1.0)?;
            Some(logits.chunks(4).any(|steps| !steps.is_sorted_by(|low, high| low < high)))
        };
        coarsest_lost(&mut has_flat_step)
    }

    /// Keys that score 2^-bits above the others are no longer the ones chosen once that is rounded.
    fn ranking_type(&self, rig: &mut Rig, k: usize) -> Option<DType> {
        // The losers stand in the middle, where no order among ties would put them.
        let losers = k.div_ceil(2)..self.keys.len() - k / 2;
        let mut misses_a_winner = |bits: i32| {
            self.write_steps(rig, bits)?;
            // A step may cross a rounding boundary, but not two steps in a row.
            for (base, channel) in [(0.0, 1), (1.0, 1), (0.0, 2), (1.0, 2)] {
                for (at, (_, slot)) in self.keys.iter().enumerate() {
                    let mut key = [LARGE, 0.0, 0.0];
                    key[channel] = if losers.contains(&at) { base } else { base + 1.0 };
                    self.write_key(rig, *slot, &key, 1.0)?;
                }
                let chosen = rig.run("indices", self.number)?;
                let losers = &self.keys[losers.clone()];
                let is_loser = |index: &f64| {
                    losers.binary_search_by_key(&(*index as usize), |key| key.0).is_ok()
                };
                if chosen.iter().any(is_loser) {
                    return Some(true);
                }
            }
            Some(false)
        };
        coarsest_lost(&mut misses_a_winner)
    }

    /// The product 1 + (x - 1) - x is zero unless Q or the scaled K, which hold its terms, are rounded.
    fn operand_type(&self, rig: &mut Rig) -> Option<DType> {
        let scale = DType::F32.round(0.7371);
        // The ReLU lets only one sign through, so each key is also tried negated.
        let largest = |rig: &mut Rig, q: &[f64], keys: Vec<Vec<f64>>| {
            self.write_heads(rig, q, &[])?;
            let negated = keys.iter().map(|k| Vec::from_iter(k.iter().map(|x| -x)));
            let logits = self.logits(rig, &[keys.clone(), negated.collect()].concat(), scale)?;
            Some(logits.iter().fold(0.0, |most, x| x.abs().max(most)) / self.indexer.queries.scale)
        };
        // With x = 2 all three terms are rounded alike.
        (largest(rig, &[1.0; 3], vec![vec![1.0, 1.0, -2.0]])? == 0.0).then_some(())?;

        let xs = AWKWARD.map(|x| self.indexer.key_type().round(x));
        let of_k = largest(rig, &[1.0; 3], xs.map(|x| vec![1.0, x - 1.0, -x]).into())?;
        let xs = AWKWARD.map(|x| self.indexer.queries.q.dtype().round(x));
        let q = Vec::from_iter(std::iter::once(1.0).chain(xs.iter().flat_map(|x| [x - 1.0, -x])));
        let key = |at: usize| [vec![1.0], vec![0.0; 2 * at], vec![1.0; 2]].concat();
        let of_q = largest(rig, &q, (0..xs.len()).map(key).collect())?;
        let types = [DType::F32, DType::F16, DType::BF16, DType::E4M3];
        types.into_iter().find(|dtype| of_k.max(of_q) <= 2.0 * dtype.roundoff().max(1e-6))
    }
}

/// The 16-bit type that loses a step of 2^-bits, or f32. `None` if the control, a step that both types
/// hold, is lost too.
fn coarsest_lost(is_lost: &mut dyn FnMut(i32) -> Option<bool>) -> Option<DType> {
    let mut found = DType::F32;
    for &(dtype, bits) in &NARROW_TYPES[..2] {
        if !is_lost(bits)? {
            return Some(found);
        }
        found = dtype;
    }
    (!is_lost(5)?).then_some(found)
}
