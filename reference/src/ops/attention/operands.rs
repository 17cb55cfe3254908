//! Reads rows of Q, K and V, with their descales applied. The scales that are parameters come later.

use std::ops::Range;

use ndarray::Array2;

use super::{Problem, Sequence};
use crate::bind::gather;
use crate::error::require;
use crate::ops::descales::Descale;
use crate::{DType, Format, Result};

/// The place of each operand's scales in `Problem::descales`.
pub(super) const Q: usize = 0;
pub(super) const K: usize = 1;
pub(super) const V: usize = 2;

impl Problem<'_> {
    /// A row for each token and query head.
    pub(super) fn queries(
        &self,
        sequence: &Sequence,
        rows: &[(usize, usize)],
    ) -> Result<Array2<f64>> {
        let number = |(token, head): &(usize, usize)| token * self.q_heads + head;
        let mut q = gather("q", self.q, rows.iter().map(number))?;
        if let Some(descale) = &self.descales[Q] {
            let element = |at: usize, group: usize| match descale.groups {
                Some(groups) => number(&rows[at]) * groups + group,
                None => self.by_sequence(descale, sequence, rows[at].1 / self.group()),
            };
            apply(descale, &mut q, element)?;
        }
        Ok(q)
    }

    /// A row of K or V for each key.
    pub(super) fn keys_or_values(
        &self,
        operand: usize,
        sequence: &Sequence,
        kv_head: usize,
        keys: Range<usize>,
    ) -> Result<Array2<f64>> {
        let (tensor, names) =
            if operand == K { (self.k, ["k", "k_cache"]) } else { (self.v, ["v", "v_cache"]) };
        let rows = keys.clone().map(|key| self.kv_row(sequence, key, kv_head));
        let mut stored = gather(names[usize::from(self.pages.is_some())], tensor, rows)?;
        if tensor.dtype() == DType::U8 {
            stored = unpacked(&stored);
        }
        if let Some(descale) = &self.descales[operand] {
            let element =
                |at, group| self.scale_of_key(descale, sequence, kv_head, keys.start + at, group);
            apply(descale, &mut stored, element)?;
        }
        Ok(stored)
    }

    /// The element of K's or V's descale that belongs to one group of a key.
    pub(super) fn scale_of_key(
        &self,
        descale: &Descale,
        sequence: &Sequence,
        kv_head: usize,
        key: usize,
        group: usize,
    ) -> usize {
        match (descale.groups, self.pages) {
            (None, _) => self.by_sequence(descale, sequence, kv_head),
            (Some(_), Some(pages)) => {
                descale.element(pages, pages.slot(&sequence.pages, key), kv_head, group)
            }
            (Some(groups), None) => self.kv_row(sequence, key, kv_head) * groups + group,
        }
    }

    fn by_sequence(&self, descale: &Descale, sequence: &Sequence, kv_head: usize) -> usize {
        sequence.number % descale.tensor.shape()[0] * self.kv_heads + kv_head
    }
}

/// `element` gets the number of a row and of a group, and says where their scale is.
fn apply(
    descale: &Descale,
    rows: &mut Array2<f64>,
    element: impl Fn(usize, usize) -> usize,
) -> Result<()> {
    let size = rows.ncols() / descale.groups.unwrap_or(1);
    for (at, row) in rows.rows_mut().into_iter().flat_map(|row| row.into_slice()).enumerate() {
        for (group, values) in row.chunks_mut(size).enumerate() {
            let element = element(at, group);
            let factor = descale.tensor.get(element);
            require!(
                factor.is_finite(),
                "`{}`{:?} is {factor}, and the call uses it",
                descale.name,
                descale.tensor.view.index_of(element)
            );
            values.iter_mut().for_each(|x| *x *= factor);
        }
    }
    Ok(())
}

/// The two E2M1 values of each byte, the low bits first.
fn unpacked(bytes: &Array2<f64>) -> Array2<f64> {
    let values: [f64; 16] = std::array::from_fn(|code| Format::E2M1.decode(code as u16));
    Array2::from_shape_fn((bytes.nrows(), 2 * bytes.ncols()), |(row, channel)| {
        values[bytes[[row, channel / 2]] as usize >> (4 * (channel % 2)) & 0xF]
    })
}
