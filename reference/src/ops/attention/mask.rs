//! The inputs of `attention` that say which keys a query sees: `mask` and `spans`.

use std::ops::Range;

use super::{MaskKeys, Params, Sequence};
use crate::bind::{Binder, INT};
use crate::error::{refuse, require};
use crate::{DType, Result, Tensor};

const TYPES: &[DType] = &[DType::U8, DType::F32, DType::F16, DType::BF16];

#[derive(Clone, Copy)]
pub struct Mask<'a> {
    pub tensor: Tensor<'a>,
    /// The number of query heads that read each of its heads.
    pub readers: usize,
    /// The number of sequences that read each entry of its first axis.
    pub sharers: usize,
    pub(super) block: [usize; 2],
    pub(super) keys: Columns,
    /// The lowest finite number of its type, which transformers writes over rows of padding.
    pub(super) lowest: f64,
    /// Only a confusion sets this.
    pub(super) is_capped: bool,
}

/// The keys that the columns of a mask stand for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Columns {
    All,
    Newest,
    /// Only a confusion has this.
    Oldest,
}

impl<'a> Mask<'a> {
    pub(super) fn bind(
        binder: &Binder<'a, '_>,
        settings: &Params,
        sequences: &[Sequence],
        [q_heads, kv_heads]: [usize; 2],
    ) -> Result<Option<Self>> {
        if binder.get("mask").is_none() {
            return Ok(None);
        }
        let tensor = binder.any_shape("mask", TYPES)?;
        let count = sequences.len();
        let (first, heads, size) = match *tensor.shape() {
            [first, heads, rows, columns]
                if [1, count].contains(&first) && [1, kv_heads, q_heads].contains(&heads) =>
            {
                (first, heads, [rows, columns])
            }
            _ => refuse!(
                "`mask` has shape {:?}; expected [1 or {count}, 1 or {kv_heads} or {q_heads}, rows, columns]",
                tensor.shape()
            ),
        };
        let mask = Self {
            tensor,
            readers: q_heads / heads,
            sharers: if first == 1 { count.max(1) } else { 1 },
            block: settings.mask_block,
            keys: if settings.mask_keys == MaskKeys::Newest {
                Columns::Newest
            } else {
                Columns::All
            },
            lowest: -tensor.dtype().largest(),
            is_capped: false,
        };
        for sequence @ Sequence { number, keys, .. } in sequences {
            let queries = sequence.queries.len();
            require!(
                mask.keys == Columns::All || queries <= *keys,
                "`mask_keys` is newest, but sequence {number} has {queries} queries and only {keys} keys"
            );
            let needed = [
                queries.div_ceil(mask.block[0]),
                mask.covered(sequence).len().div_ceil(mask.block[1]),
            ];
            // A single row serves every query.
            let fits = (size[0] == 1 || needed[0] <= size[0]) && needed[1] <= size[1];
            require!(
                fits || needed.contains(&0),
                "`mask` has {} x {} entries, but sequence {number} needs {} x {}",
                size[0],
                size[1],
                needed[0],
                needed[1]
            );
        }
        Ok(Some(mask))
    }

    /// The keys of a sequence that have entries.
    fn covered(&self, sequence: &Sequence) -> Range<usize> {
        match self.keys {
            Columns::All => 0..sequence.keys,
            Columns::Newest => sequence.keys - sequence.queries.len()..sequence.keys,
            Columns::Oldest => 0..sequence.queries.len(),
        }
    }

    /// What is added to the score of each of these keys, for one query and head.
    pub(super) fn biases(
        &self,
        sequence: &Sequence,
        (token, head): (usize, usize),
        keys: Range<usize>,
    ) -> Result<Vec<f64>> {
        let mut biases = vec![0.0; keys.len()];
        let covered = self.covered(sequence);
        let read = keys.start.max(covered.start)..keys.end.min(covered.end);
        if read.is_empty() {
            return Ok(biases);
        }
        let &[_, heads, rows, columns] = self.tensor.shape() else { unreachable!("it was bound") };
        let row = if rows == 1 { 0 } else { (token - sequence.queries.start) / self.block[0] };
        let row = (sequence.number / self.sharers * heads + head / self.readers) * rows + row;
        let column = |key: usize| (key - covered.start) / self.block[1];
        let start = row * columns + column(read.start);
        let mut entries = vec![0.0; column(read.end - 1) + 1 - column(read.start)];
        self.tensor.read(start, &mut entries);
        for (at, entry) in (start..).zip(&mut entries) {
            require!(
                *entry < f64::INFINITY,
                "`mask`{:?} is {entry}, and the call uses it",
                self.tensor.view.index_of(at)
            );
            if !self.tensor.dtype().is_float() {
                *entry = if *entry == 0.0 { f64::NEG_INFINITY } else { 0.0 };
            }
        }
        for key in read.clone() {
            biases[key - keys.start] = entries[column(key) - column(read.start)];
        }
        Ok(biases)
    }
}

/// Gives each sequence those of its spans that are not empty.
pub(super) fn bind_spans(
    binder: &mut Binder,
    settings: &Params,
    sequences: &mut [Sequence],
) -> Result<()> {
    binder.define("B", sequences.len(), "`cu_seqlens_q`");
    binder.define("2", 2, "the start and the end of a span");
    let Some(spans) = binder.optional("spans", INT, &["B", "N", "2"])? else { return Ok(()) };
    require!(settings.causal, "`spans` needs `causal`");
    let count = binder.size("N");
    for (at, &[start, end]) in spans.to_vec().as_chunks().0.iter().enumerate() {
        require!(
            (0.0..=end).contains(&start),
            "`spans`[{}, {}] is from {start} to {end}; its start must lie between 0 and its end",
            at / count,
            at % count
        );
        sequences[at / count].spans.extend((start < end).then_some(start as i64..end as i64));
    }
    Ok(())
}
