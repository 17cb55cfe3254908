//! What the three kinds of attention share: blocks of rows, splits of their keys, and the merge.

use std::ops::Range;

use anyhow::Result;
use kernproof_reference::ops::merge::{MergeAttentionStates, Problem};
use kernproof_reference::{DType, Op};

use super::{Implementation, Planner, shader_precision};
use crate::unsupported;
use crate::wgpu::args::{Tensor, Value, args};
use crate::wgpu::shader::LANES;

const KEY_ALIGNMENT: usize = 16;
/// Decode needs splits to fill a GPU.
const MAX_SPLIT_TILES: usize = 32;
/// The loop turns that a split may take, which is safely within llvmpipe's 65,535.
const SPLIT_TURNS: usize = 48_000;

/// Up to 64 rows that share their keys. The query heads of a group are folded into rows.
pub struct Block {
    pub sequence: usize,
    pub tokens: Range<usize>,
    pub keys: usize,
    pub kv_head: usize,
    pub rows: Range<usize>,
    /// The keys that some row sees.
    pub visible: Range<usize>,
}

pub struct Flash {
    /// By token and head.
    pub q: Tensor,
    pub p_type: DType,
    pub group: usize,
    pub v_head_size: usize,
    pub split_keys: usize,
}

/// The partial results of one batch after the other.
#[derive(Clone)]
pub struct Scratch {
    partials: Tensor,
    totals: Tensor,
}

/// Blocks whose partial results fit the scratch together.
pub struct Batch {
    pub blocks: Tensor,
    scratch: Scratch,
    /// The splits of all blocks, and the most keys in one.
    parts: usize,
    longest: usize,
}

/// The rows of each block of a sequence, with its KV head.
pub fn row_blocks(
    kv_heads: usize,
    rows: Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    (0..kv_heads).flat_map(move |kv_head| {
        rows.clone().step_by(LANES).map(move |first| (kv_head, first..rows.end.min(first + LANES)))
    })
}

/// A tile takes about a loop turn for each channel, and `other_turns` beside the softmax.
pub fn split_keys(head_size: usize, v_head_size: usize, other_turns: usize) -> usize {
    LANES * (SPLIT_TURNS / (head_size + v_head_size + 200 + other_turns)).clamp(1, MAX_SPLIT_TILES)
}

impl Flash {
    fn splits(&self, Block { visible, .. }: &Block) -> usize {
        (visible.end - visible.start / KEY_ALIGNMENT * KEY_ALIGNMENT).div_ceil(self.split_keys)
    }

    fn partials(&self, block: &Block) -> usize {
        self.splits(block) * block.rows.len()
    }

    pub fn scratch<'a>(
        &self,
        planner: &mut Planner,
        blocks: impl Iterator<Item = &'a Block> + Clone,
    ) -> Scratch {
        let pitch = self.v_head_size.next_multiple_of(4);
        let needs = blocks.map(|block| self.partials(block));
        let room = needs.clone().sum::<usize>().min(planner.scratch_bytes / 4 / (pitch + 2));
        let room = needs.fold(room, usize::max);
        let partials = planner.temporary(DType::F32, &[room, pitch]);
        Scratch { partials, totals: planner.temporary(DType::F32, &[room, 2]) }
    }

    /// `scratch` was made for these blocks, or for more.
    pub fn batches(
        &self,
        planner: &mut Planner,
        scratch: &Scratch,
        blocks: &[Block],
    ) -> Vec<Batch> {
        let mut batches = Vec::new();
        let mut waiting = blocks.iter().peekable();
        let room = scratch.totals.shape[0];
        while waiting.peek().is_some() {
            let mut table = Vec::new();
            let mut parts = 0;
            let mut used = 0;
            let mut longest = 0;
            while let Some(block) = waiting.next_if(|block| used + self.partials(block) <= room) {
                let Block { sequence, tokens, keys, kv_head, rows, visible } = block;
                let splits = self.splits(block);
                table.push([
                    *sequence,
                    tokens.start,
                    tokens.len(),
                    *keys,
                    *kv_head,
                    rows.start,
                    rows.len(),
                    visible.start,
                    visible.end,
                    splits,
                    used,
                    parts,
                ]);
                (parts, used) = (parts + splits, used + self.partials(block));
                longest = longest.max(visible.len().min(self.split_keys));
            }
            batches.push(Batch {
                blocks: planner.table(&table),
                scratch: scratch.clone(),
                parts,
                longest,
            });
        }
        batches
    }

    pub fn walk(&self, planner: &mut Planner, batch: &Batch, kernel: &'static str, args: &Value) {
        let Self { q, group, v_head_size, split_keys, .. } = self;
        let head_size = self.q.shape[2];
        let Batch { blocks, scratch: Scratch { partials, totals }, parts, longest } = batch;
        let walk = args! {
            q, blocks, partials, totals, group, head_size, v_head_size, split_keys,
            block_count: blocks.shape[0],
            p_format: self.p_type,
        };
        let work = LANES * longest * (head_size + v_head_size);
        planner.groups(kernel, *parts, work, args! { walk }.and(args.clone()));
    }

    /// `results` has the outputs, the sinks and the conventions of `attention_finish.wgsl`.
    pub fn finish(&self, planner: &mut Planner, batch: &Batch, results: &Value) {
        let Self { group, v_head_size, .. } = self;
        let Batch { blocks, scratch: Scratch { partials, totals }, parts, .. } = batch;
        let args = args! { blocks, partials, totals, group, v_head_size }.and(results.clone());
        let groups = blocks.shape[0] * v_head_size.div_ceil(LANES);
        let work = 16 * LANES * LANES * parts.div_ceil(blocks.shape[0]);
        planner.groups("attention_finish", groups, work, args);
    }

    pub fn attend(
        &self,
        planner: &mut Planner,
        kernel: &'static str,
        blocks: &[Block],
        args: Value,
        results: Value,
    ) {
        let scratch = self.scratch(planner, blocks.iter());
        for batch in self.batches(planner, &scratch, blocks) {
            self.walk(planner, &batch, kernel, &args);
            self.finish(planner, &batch, &results);
        }
    }
}

pub const MERGE_ATTENTION_STATES: Implementation =
    Implementation { op: MergeAttentionStates::NAME, plan: merge, precision: shader_precision };

/// `merge_attention_states`.
fn merge(planner: &mut Planner) -> Result<()> {
    let Problem { settings, outs, lses, last, parts, tokens, heads, head_size } =
        planner.problem::<MergeAttentionStates>()?;
    if last.is_some() {
        unsupported!("the kernel takes all parts in one tensor");
    }
    let parts_last = |tensor| planner.tensor(tensor).swapped(0, 1).swapped(1, 2);
    let args = args! {
        outs: parts_last(outs),
        lses: parts_last(lses),
        out: planner.output("out")?,
        lse: planner.output("lse")?,
        parts,
        heads,
        width: head_size,
        log_base: settings.lse_base.ln(),
        lse_factor: settings.lse_base.ln().recip(),
    };
    planner.items("merge", tokens * heads * head_size.div_ceil(4), args);
    Ok(())
}
