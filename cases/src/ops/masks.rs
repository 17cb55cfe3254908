//! The inputs `mask` and `spans` of `attention`.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::ops::attention::{MaskKeys, Params};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::attention_layer::AttentionLayer;
use super::designer::Designer;
use crate::batch::{Lengths, Place};
use crate::builder::{InputBuilder, Name};
use crate::common::{Common, Unused};
use crate::footprint::{Footprint, output_type};
use crate::random::Random;
use crate::values::STALE_SPREAD;

/// The pattern `tiles` hides squares of this size, which hold whole tiles of any kernel.
const SQUARE: usize = 128;
/// A token of a draft hangs from one of this number of tokens before it.
const TREE_REACH: usize = 4;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Masks {
    /// Adds the input `mask`, with this pattern.
    pub mask: Pattern,
    /// How the mask hides a key.
    mask_values: Entries,
    /// The type of an additive mask, if it is not the output's.
    mask_dtype: Option<DType>,
    /// What has entries of its own in the mask.
    mask_by: Axes,
    /// The mask hides every key of some rows. Otherwise each query keeps the key nearest to it.
    masked_rows: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Pattern {
    #[default]
    None,
    /// Half of the entries are hidden.
    Random,
    /// The first 128 keys are hidden, and so are half of the later squares of 128 queries and keys.
    Tiles,
    /// The first keys are hidden, as in a batch that is padded on the left.
    Padding,
    /// The queries form a branching draft, and each sees only its ancestors among them.
    Tree,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Entries {
    /// By 0, in u8.
    #[default]
    Boolean,
    /// By -inf. The other entries are 0.
    Infinity,
    /// By the lowest finite number, as transformers does.
    Lowest,
    /// By -inf. The other entries are random.
    Bias,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Axes {
    /// Each sequence and query.
    #[default]
    Sequence,
    /// Each query, for all sequences.
    Query,
    /// Each sequence, for all of its queries.
    Key,
    /// Each sequence, KV head and query.
    KvHead,
    /// Each sequence, query head and query.
    Head,
}

/// The tokens of a draft. Each hangs from an earlier one, or from the context.
#[derive(Clone, Copy)]
pub struct Tree(Random);

impl Tree {
    /// The token itself, and then its ancestors.
    pub fn path(self, token: usize) -> impl Iterator<Item = usize> {
        // The second token is no child of the first, so that even a draft of two branches.
        let parent = move |token: &usize| match *token {
            0 | 1 => None,
            _ => token.checked_sub(1 + self.0.below(*token, TREE_REACH)),
        };
        std::iter::successors(Some(token), parent)
    }
}

impl Masks {
    pub fn tree(&self, builder: &InputBuilder, sequence: usize) -> Tree {
        Tree(builder.design_random.named("tree").at(if self.mask_by == Axes::Query {
            0
        } else {
            sequence
        }))
    }

    fn dtype(&self, q: DType) -> DType {
        match self.mask_values {
            Entries::Boolean => DType::U8,
            _ => self.mask_dtype.unwrap_or(output_type(q)),
        }
    }

    fn shape(&self, layer: &AttentionLayer, params: &Params, batch: &[Lengths]) -> [usize; 4] {
        let most = |size: &dyn Fn(&Lengths) -> usize| batch.iter().map(size).fold(1, usize::max);
        let rows = most(&|lengths| lengths.q.div_ceil(params.mask_block[0]));
        let columns =
            most(&|lengths| covered(params, *lengths).len().div_ceil(params.mask_block[1]));
        match self.mask_by {
            Axes::Sequence => [batch.len(), 1, rows, columns],
            Axes::Query => [1, 1, rows, columns],
            Axes::Key => [batch.len(), 1, 1, columns],
            Axes::KvHead => [batch.len(), layer.kv_heads, rows, columns],
            Axes::Head => [batch.len(), layer.q_heads, rows, columns],
        }
    }

    pub fn count(
        &self,
        footprint: Footprint,
        layer: &AttentionLayer,
        params: &Params,
        common: &Common,
    ) -> Footprint {
        match self.mask {
            Pattern::None => footprint,
            _ => footprint.input(
                "mask",
                self.dtype(common.dtype),
                &self.shape(layer, params, &common.lengths()),
            ),
        }
    }

    pub fn add(
        &self,
        builder: &mut InputBuilder,
        layer: &AttentionLayer,
        designer: &Designer,
    ) -> Result<Option<Name>> {
        if self.mask == Pattern::None {
            return Ok(None);
        }
        let InputBuilder { common, lengths: batch, .. } = *builder;
        let params = &Params::parse(&builder.step.call_params())?;
        let shape @ [sequences, heads, rows, _] = self.shape(layer, params, batch);
        let [block_rows, block_keys] = params.mask_block;
        let dtype = self.dtype(builder.tensors["q"].dtype);
        let kept = self.nearest_entries(designer, params, batch, shape);
        let trees = Vec::from_iter((0..sequences).map(|sequence| self.tree(builder, sequence)));
        let streams = builder.random.named("pattern");

        let fill = |random: Random, number: usize, entries: &mut [f64]| {
            let (sequence, row) = (number / rows / heads, number % rows);
            let lengths = batch[sequence];
            let keys = covered(params, lengths);
            let is_read = |column: usize| {
                let is_inside = row * block_rows < lengths.q && column * block_keys < keys.len();
                is_inside || self.mask_by == Axes::Query
            };
            let query = row * block_rows;
            let of_sequence = streams.at(sequence);
            let ancestors =
                Vec::from_iter(trees[sequence].path(query).filter(|_| self.mask == Pattern::Tree));
            let shows = |column: usize| {
                let key = column * block_keys;
                match self.mask {
                    Pattern::Tiles => {
                        let square = of_sequence.at(query / SQUARE).below(key / SQUARE, 2);
                        key >= SQUARE && square == 0 && random.below(column, 8) > 0
                    }
                    Pattern::Padding => {
                        key as f64 >= keys.len() as f64 * (0.3 + 0.3 * of_sequence.uniform(0))
                    }
                    Pattern::Tree => {
                        let token = (keys.start + key + lengths.q).checked_sub(lengths.k);
                        token.is_none_or(|token| ancestors.contains(&token))
                    }
                    _ => random.below(column, 2) == 0,
                }
            };
            let is_hidden_row = self.masked_rows && row % 5 == 2;
            for (column, entry) in entries.iter_mut().enumerate() {
                let is_shown =
                    kept.contains(&[sequence, row, column]) || (shows(column) && !is_hidden_row);
                let noise = random.named("bias").normal(column);
                *entry = match (self.mask_values, is_shown) {
                    (Entries::Boolean, _) => f64::from(is_shown || !is_read(column)),
                    _ if !is_read(column) && common.unused == Unused::Nan => f64::NAN,
                    _ if !is_read(column) => STALE_SPREAD * noise,
                    (Entries::Bias, true) => 2.0 * noise,
                    (_, true) => 0.0,
                    (Entries::Lowest, false) => -dtype.largest(),
                    (_, false) => f64::NEG_INFINITY,
                };
            }
        };
        builder.generate("mask", dtype, &shape, fill).map(Some)
    }

    /// For each query, the sequence, row and column of the entry that holds the key nearest to it.
    fn nearest_entries(
        &self,
        designer: &Designer,
        params: &Params,
        batch: &[Lengths],
        [sequences, _, rows, _]: [usize; 4],
    ) -> HashSet<[usize; 3]> {
        let mut kept = HashSet::new();
        for (sequence, lengths) in batch.iter().enumerate().filter(|_| !self.masked_rows) {
            let keys = covered(params, *lengths);
            for token in 0..lengths.q {
                let position = designer.position(Place { sequence, token, head: 0 });
                let nearest = (position.max(0) as usize).min(lengths.k.saturating_sub(1));
                let column = nearest.checked_sub(keys.start).map(|key| key / params.mask_block[1]);
                kept.extend(column.map(|column| {
                    [sequence % sequences, token / params.mask_block[0] % rows, column]
                }));
            }
        }
        kept
    }
}

/// The keys of a sequence that have entries.
fn covered(params: &Params, Lengths { q, k }: Lengths) -> Range<usize> {
    if params.mask_keys == MaskKeys::Newest { k.saturating_sub(q)..k } else { 0..k }
}

/// Four spans of about `size` tokens, out of order. The first starts before the queries, the second
/// touches it, the third is empty, and the last ends on or beside the edge of a tile.
pub fn spans_of(size: usize, sequence: usize, Lengths { q, k }: Lengths) -> [Range<usize>; 4] {
    let start = k.saturating_sub(q + 2);
    let first = start..start + 2 + size;
    let second = first.end..first.end + size / 2 + 1;
    let gap = second.end + 1;
    let edge = (k / 64 * 64 + sequence % 3).saturating_sub(1);
    let end = if edge > gap + 2 { edge } else { k.max(gap) };
    let last = end.saturating_sub(size).max(gap)..end;
    [second, gap..gap, last, first].map(|span| span.start.min(k)..span.end.min(k))
}

pub fn add_spans(builder: &mut InputBuilder, size: usize) -> Result<Name> {
    let batch = builder.lengths.iter().enumerate();
    let spans = batch.flat_map(|(sequence, lengths)| spans_of(size, sequence, *lengths));
    let ends = Vec::from_iter(spans.flat_map(|span| [span.start as f64, span.end as f64]));
    builder.indices("spans", &[builder.lengths.len(), 4, 2], &ends)
}
