//! Where `sparse_attention` keeps the inputs of one row. The probes are those of `attention`.

use std::collections::HashMap;

use crate::mla::{CacheFormat, Page, ScaleRule};
use crate::ops::attention::probes::{NO_SINK, Row, SCORE_CHANNELS, Storage, Types, measure};
use crate::ops::sparse::attention::{List, Problem, SparseAttention};
use crate::probe::{Rig, binade};
use crate::{DType, Params, Result};

/// The values stay within this number of channels, so that they share no scale with the scores.
const VALUE_WIDTH: usize = 128;

struct SparseRow<'a> {
    /// Its row of `q`.
    number: usize,
    width: usize,
    /// The distance between two channels in use. In 4 bits, each needs a scale of its own.
    spacing: usize,
    /// The cache rows that the row attends to, each once.
    keys: Vec<(&'a List<'a>, usize)>,
}

pub(in crate::ops::sparse) fn probe(rig: &mut Rig) -> Result<()> {
    let problem = &rig.problem::<SparseAttention>()?;
    let own = Some(rig.focus(0)).filter(|row| *row < problem.rows);
    let keys = |row: &usize| entries(problem, *row).len();
    let own = own.filter(|row| keys(row) > 2).or_else(|| (0..problem.rows).max_by_key(keys));
    let Some(token) = own else { return Ok(()) };

    let is_fp4 = |list: &List| list.page.is_some_and(|page| page.format == CacheFormat::V41Fp4);
    let spacing =
        if problem.lists.iter().any(is_fp4) { CacheFormat::V41Fp4.layout().group } else { 1 };
    let free = problem.width.saturating_sub(SCORE_CHANNELS * spacing);
    let channels = free.min(problem.settings.v_dim).min(VALUE_WIDTH * spacing) / spacing;

    // A row that is listed twice would weigh double, so it is never live.
    let all = entries(problem, token);
    let mut counts = HashMap::new();
    all.iter().for_each(|(list, slot)| *counts.entry((list.prefix, *slot)).or_insert(0) += 1);
    let (mut keys, repeated): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|(list, slot)| counts[&(list.prefix, *slot)] == 1);
    let single = keys.len();
    if single == 0 || channels == 0 {
        return Ok(());
    }
    keys.extend(repeated);

    rig.fill("sink", NO_SINK);
    let number = token * problem.heads + rig.focus(1);
    let kv = problem.lists.iter().map(stored_type);
    let kv = kv.max_by(|a, b| a.roundoff().total_cmp(&b.roundoff())).unwrap_or(DType::E5M2);
    let row = Row {
        number,
        keys: single,
        unusable_keys: keys.len() - single,
        storage: &SparseRow { number, width: problem.width, spacing, keys },
        first: 0,
        channels,
        types: Types { q: problem.q.dtype(), k: kv, v: kv, out: problem.out_type() },
        buried: None,
    };
    measure(row, rig, Params::new(), Params::new());
    Ok(())
}

fn entries<'a>(problem: &'a Problem, row: usize) -> Vec<(&'a List<'a>, usize)> {
    let of_list = |list| problem.live_slots(list, row).map(move |slot| (list, slot));
    problem.lists.iter().flat_map(of_list).collect()
}

/// A type with the significant bits that the cache can hold.
fn stored_type(list: &List) -> DType {
    list.page.map_or(list.cache.dtype(), |_| DType::E4M3)
}

impl SparseRow<'_> {
    /// A whole row, with the values at its start and the scores' channels at its end.
    fn spread(&self, v: &[f64], k: &[f64; SCORE_CHANNELS]) -> Vec<f64> {
        let mut row = vec![0.0; self.width];
        let first_score = self.width - SCORE_CHANNELS * self.spacing;
        for (start, values) in [(0, v), (first_score, k)] {
            row[start..].iter_mut().step_by(self.spacing).zip(values).for_each(|(at, x)| *at = *x);
        }
        row
    }
}

impl Storage for SparseRow<'_> {
    fn write_query(&self, rig: &mut Rig, q: &[f64; SCORE_CHANNELS]) -> Option<()> {
        rig.write("q", self.number, &self.spread(&[], q))
    }

    fn write_key(
        &self,
        rig: &mut Rig,
        key: usize,
        k: &[f64; SCORE_CHANNELS],
        v: &[f64],
    ) -> Option<()> {
        let (list, slot) = self.keys[key];
        let name = format!("{}kv", list.prefix);
        match list.page {
            None => rig.write(&name, slot, &self.spread(v, k)),
            Some(page) => pack(page, self.spread(v, k), rig.bytes(&name, slot / page.size)?, slot),
        }
    }

    fn read_values(&self, out: Vec<f64>) -> Vec<f64> {
        out.into_iter().step_by(self.spacing).collect()
    }
}

/// Packs a row. `None` if the format does not hold it exactly.
fn pack(page: Page, mut row: Vec<f64>, bytes: &mut [u8], slot: usize) -> Option<()> {
    let is_fp4 = page.format == CacheFormat::V41Fp4;
    // This format takes its scale from the largest magnitude, so a second channel sets that. The value
    // then has the code 1, and its own digits are in the scale. The query is zero in that channel.
    for group in row.chunks_mut(page.format.layout().group).filter(|_| is_fp4) {
        let size = group[0].abs();
        group[1] = 6.0 * if size < DType::E4M3.least_normal() { binade(size) } else { size };
    }
    let rule = (!is_fp4).then_some(ScaleRule::Pow2);
    page.encode(rule, &row, (bytes, slot % page.size));
    let mut stored = vec![0.0; row.len()];
    page.decode((bytes, slot % page.size), &mut stored);
    (stored == row).then_some(())
}
