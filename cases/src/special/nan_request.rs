//! One request of a batch gets NaN, which must not reach the results of the others.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, View};

use super::{Special, Values, find};
use crate::batch::Packing;
use crate::common::Common;
use crate::{Case, ops};

/// One sequence of a batch.
pub struct Request {
    pub sequence: usize,
    /// Its queries, among those of the batch.
    pub tokens: Range<usize>,
    all_tokens: usize,
}

/// The memory of a call, with NaN in the inputs of one request.
pub struct NanRequest {
    pub request: Request,
    pub memory: Memory,
}

impl Request {
    /// The middle one of the sequences that have queries, so that it has neighbours.
    fn in_the_middle(common: &Common) -> Result<Self> {
        let lengths = common.lengths();
        let active = Vec::from_iter((0..lengths.len()).filter(|at| lengths[*at].q > 0));
        ensure!(active.len() > 1, "NaN in one request needs a `batch` of several requests");
        let sequence = active[active.len() / 2];
        let packing = Packing::new(lengths.iter().map(|lengths| lengths.q));
        let tokens = packing.offsets[sequence]..packing.offsets[sequence + 1];
        Ok(Self { sequence, tokens, all_tokens: packing.tokens() })
    }

    /// Its rows of a tensor that has the batch's tokens along this axis.
    pub(crate) fn rows(&self, view: &View, axis: usize) -> Result<Vec<usize>> {
        let has_tokens = view.shape.len() > axis + 1 && view.shape[axis] == self.all_tokens;
        ensure!(has_tokens, "it has no rows that belong to one request");
        let is_own = |row: &usize| self.tokens.contains(&view.index_of(row * view.width())[axis]);
        Ok((0..view.rows()).filter(is_own).collect())
    }
}

impl Case {
    /// What a case with the values `nan` asks for once `call` has passed on `memory`.
    pub fn nan_request(&self, call: &Call, memory: &Memory) -> Result<Option<NanRequest>> {
        let common = self.description.common();
        let Some(Special { tensors, kind: Values::Nan }) = &common.values else { return Ok(None) };
        ensure!(common.then.is_empty(), "NaN in one request cannot be used with `then`");
        let request = Request::in_the_middle(common)?;
        for (name, view) in &call.outputs {
            let is_by_token = view.shape.first() == Some(&request.all_tokens);
            ensure!(is_by_token, "all requests share the output `{name}`, so a NaN may reach it");
        }
        let mut spoiled = Memory::default();
        for buffer in memory.buffers() {
            spoiled.push(buffer.try_clone()?);
        }
        let rows_of_request = ops::recipe(self.op)?.rows_of_request;
        for name in tensors {
            let name = find(&call.inputs, name)?;
            let rows = rows_of_request(&request, &name, call, memory);
            let rows = rows.with_context(|| format!("`values`: `{name}`"))?;
            spoiled.write_rows(&call.inputs[&name], rows.len(), |at, row: &mut [f64]| {
                row.fill(f64::NAN);
                rows[at]
            });
        }
        Ok(Some(NanRequest { request, memory: spoiled }))
    }
}
