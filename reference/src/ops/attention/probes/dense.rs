//! Where `attention` keeps the inputs of one row.

use super::{NO_SINK, Row, SCORE_CHANNELS, Storage, Types, measure};
use crate::ops::attention::{Attention, Problem, Sequence};
use crate::ops::descales::KvFormat;
use crate::probe::Rig;
use crate::{Op, Params, Result};

/// The number of keys that are added to a window of one.
const WIDER_WINDOW: usize = 7;

struct DenseRow<'a> {
    problem: &'a Problem<'a>,
    sequence: &'a Sequence,
    /// Its row of `q`.
    number: usize,
    kv_head: usize,
    first_visible: usize,
    /// The inputs that hold K and V.
    names: [&'static str; 2],
}

pub(crate) fn probe(rig: &mut Rig) -> Result<()> {
    let problem = &rig.problem::<Attention>()?;
    // NVFP4 cannot hold the probes' values.
    if problem.settings.kv_format == KvFormat::Nvfp4 {
        return Ok(());
    }
    let Some((sequence, token)) = longest_row(problem, rig.focus(0)) else { return Ok(()) };
    let head = rig.focus(1);
    let mut visible = problem.visible(sequence, token);
    // With one key, a rounded score and a rounded LSE look alike, so a window of one key is widened.
    let mut needed = Params::new();
    if visible.len() == 1 && problem.settings.window_left == 0 {
        let more = visible.start.min(WIDER_WINDOW);
        needed.insert("window_left".into(), more.into());
        visible.start -= more;
    }
    // If V is the start of K, the last channels of K are not free.
    let [k, v] = [problem.k, problem.v].map(|tensor| (tensor.view.buffer, tensor.view.offset));
    let Some(free) = problem.head_size.checked_sub(SCORE_CHANNELS) else { return Ok(()) };
    let channels = if k == v { problem.v_head_size.min(free) } else { problem.v_head_size };
    if visible.is_empty() || channels == 0 {
        return Ok(());
    }
    let storage = DenseRow {
        problem,
        sequence,
        number: token * problem.q_heads + head,
        kv_head: head / problem.group(),
        first_visible: visible.start,
        names: if problem.pages.is_some() { ["k_cache", "v_cache"] } else { ["k", "v"] },
    };

    rig.fill("sinks", NO_SINK);
    rig.fill("alibi_slopes", 0.0);
    if let Some(mask) = problem.mask {
        rig.fill("mask", if mask.tensor.dtype().is_float() { 0.0 } else { 1.0 });
    }
    problem.descales.iter().flatten().for_each(|descale| rig.fill(descale.name, 1.0));
    rig.write("rel_logits", storage.number, &[]);
    // The probes' queries are large, and the scores of hidden keys must not overflow.
    for key in (0..sequence.keys).filter(|key| !visible.contains(key)) {
        rig.write(storage.names[0], problem.kv_row(sequence, key, storage.kv_head), &[]);
    }
    let [q, k, v] = [problem.q, problem.k, problem.v].map(|tensor| tensor.dtype());
    let row = Row {
        storage: &storage,
        number: storage.number,
        keys: visible.len(),
        unusable_keys: 0,
        first: if visible.len() > 2 { visible.start % 2 } else { 0 },
        channels,
        types: Types { q, k, v, out: problem.out_type() },
        buried: None,
    };
    let lossless = Attention::APPROXIMATIONS.iter().flat_map(|one| one.off()).collect();
    measure(row, rig, lossless, needed);
    Ok(())
}

/// The row that sees most keys in the sequence of `token`. If that sequence has too few keys for the
/// probes, it is the row that sees most in the call.
fn longest_row<'a>(problem: &'a Problem, token: usize) -> Option<(&'a Sequence, usize)> {
    let rows =
        || problem.sequences.iter().flat_map(|of| of.queries.clone().map(move |at| (of, at)));
    let keys = |&(sequence, token): &(&Sequence, usize)| problem.visible(sequence, token).len();
    let own = rows().filter(|(sequence, _)| sequence.queries.contains(&token)).max_by_key(keys);
    own.filter(|row| keys(row) > 1).or_else(|| rows().max_by_key(keys))
}

impl DenseRow<'_> {
    fn first_score_channel(&self) -> usize {
        self.problem.head_size - SCORE_CHANNELS
    }
}

impl Storage for DenseRow<'_> {
    fn write_query(&self, rig: &mut Rig, q: &[f64; SCORE_CHANNELS]) -> Option<()> {
        rig.write("q", self.number, &[&vec![0.0; self.first_score_channel()], &q[..]].concat())
    }

    fn write_key(
        &self,
        rig: &mut Rig,
        key: usize,
        k: &[f64; SCORE_CHANNELS],
        v: &[f64],
    ) -> Option<()> {
        let row = self.problem.kv_row(self.sequence, self.first_visible + key, self.kv_head);
        rig.write(self.names[0], row, &[])?;
        rig.write(self.names[1], row, v)?;
        rig.write_at(self.names[0], row * self.problem.head_size + self.first_score_channel(), k)
    }
}
