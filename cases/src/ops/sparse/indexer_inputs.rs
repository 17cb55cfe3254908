//! The knobs, the queries and the keys that the indexer's operations share.

use anyhow::Result;
use kernproof_reference::DType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::batch::{Place, Row};
use crate::builder::{InputBuilder, Name};
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, product};
use crate::knobs::MAX_WIDTH;
use crate::random::Random;
use crate::shrink::{Change, fewer, narrower};
use crate::step::Step;
use crate::values::{EXACT, fill_with, one_or_two, unused_values};

/// With tied scores, there is only this number of different keys.
const PROTOTYPES: usize = 5;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Heads {
    /// The number of the indexer's heads.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    pub index_heads: usize,
    /// The channels of the indexer's queries and keys.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    pub index_head_size: usize,
}

impl Default for Heads {
    fn default() -> Self {
        Self { index_heads: 64, index_head_size: 128 }
    }
}

impl Heads {
    /// Adds `q` and `weights`. The weights have both signs, unless the design gives them one.
    pub fn add_queries(
        &self,
        builder: &mut InputBuilder,
        rows: &[Row],
        dtype: DType,
    ) -> Result<Vec<Name>> {
        let Self { index_heads: heads, index_head_size: width } = *self;
        let design = builder.common.design;
        let gain = if dtype.is_fp8() { fp8_gain(design) } else { 1.0 };
        let q = builder.generate("q", dtype, &[rows.len(), heads, width], |random, _, row| {
            direction(design, random, gain, row)
        })?;
        let weights =
            builder.generate("weights", DType::F32, &[rows.len(), heads], |random, _, row| {
                random.fill(1.0 / gain / libm::sqrt((heads * width) as f64), row);
                match design {
                    Design::Negative => row.iter_mut().for_each(|weight| *weight = -weight.abs()),
                    Design::Tight => fill_with(row, |at| one_or_two(random, at) / gain / 128.0),
                    Design::Flat | Design::Close => {
                        row.iter_mut().for_each(|weight| *weight = weight.abs())
                    }
                    _ => {}
                }
            })?;
        Ok(vec![q, weights])
    }

    pub fn cost(&self, common: &Common) -> Cost {
        let Self { index_heads: heads, index_head_size: width } = *self;
        Cost {
            elements: product(&[common.queries() * heads + common.keys(), width])
                + common.pairs() as f64,
            products: product(&[common.pairs(), heads, width]),
        }
    }

    /// Counts the queries, and the work of scoring each against this number of columns.
    pub fn count_queries(&self, step: &Step, dtype: DType, columns: usize) -> Footprint {
        let Self { index_heads: heads, index_head_size: width } = *self;
        let rows = step.common().queries();
        Footprint::new(step)
            .input("q", dtype, &[rows, heads, width])
            .input("weights", DType::F32, &[rows, heads])
            .multiply_adds(rows, product(&[columns, heads, width]))
    }

    pub fn smaller(&self) -> Vec<Change> {
        [
            fewer("index_heads", self.index_heads, 1),
            narrower("index_head_size", self.index_head_size),
        ]
        .concat()
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Indexer {
    #[serde(flatten)]
    pub heads: Heads,
    /// The type of the indexer's queries, and of keys that are not paged.
    pub indexer_dtype: DType,
    #[serde(rename = "params.ratio")]
    pub ratio: Option<usize>,
}

impl Default for Indexer {
    fn default() -> Self {
        Self { heads: Heads::default(), indexer_dtype: DType::E4M3, ratio: None }
    }
}

impl Indexer {
    pub fn ratio(&self) -> Result<usize> {
        super::ratio(self.ratio)
    }

    /// Adds the queries, and the keys of all sequences one after another.
    pub fn add_contiguous(&self, builder: &mut InputBuilder) -> Result<Vec<Name>> {
        let InputBuilder { common, live, .. } = *builder;
        let dtype = self.indexer_dtype;
        let ratio = self.ratio()?;
        let rows = builder.rows()?;
        let keys = Keys::new(builder);
        let mut names = self.heads.add_queries(builder, &rows, dtype)?;
        let packing = builder.packing(|lengths| lengths.k / ratio)?;
        let shape = [packing.tokens(), self.heads.index_head_size];
        names.push(builder.generate("k", dtype, &shape, |random, key, row| {
            let place = packing.place(key, 1);
            if place.token >= live[place.sequence] / ratio {
                unused_values(common.unused, random, row);
            } else if dtype.is_fp8() {
                keys.fill_direction(place, fp8_gain(common.design), row);
            } else {
                keys.fill(place, row);
            }
        })?);
        if dtype.is_fp8() {
            names.push(builder.generate("k_scale", DType::F32, &shape[..1], |_, _, scales| {
                fill_with(scales, |key| {
                    keys.draw(packing.place(key, 1)).1 / fp8_gain(common.design)
                });
            })?);
        }
        let start = |row: &Row| packing.offsets[row.sequence];
        if builder.lengths.len() > 1 {
            names.push(builder.per_row("k_start", &rows, |row| start(row) as f64)?);
        }
        names
            .push(builder.per_row("k_end", &rows, |row| (start(row) + row.length / ratio) as f64)?);
        Ok(names)
    }

    /// Counts what `add_contiguous` adds, and gives the shape of the logits.
    pub fn count_contiguous(&self, step: &Step) -> Result<(Footprint, [usize; 2])> {
        let ratio = self.ratio()?;
        let keys = step.common().sum_over_sequences(|lengths| lengths.k / ratio);
        let footprint = self.heads.count_queries(step, self.indexer_dtype, keys);
        let footprint =
            footprint.input("k", self.indexer_dtype, &[keys, self.heads.index_head_size]);
        Ok((footprint, [step.common().queries(), keys]))
    }

    pub fn smaller(&self) -> Vec<Change> {
        [self.heads.smaller(), fewer("params.ratio", self.ratio, 1)].concat()
    }
}

/// The keys of a design. Each is a direction and a length.
pub struct Keys {
    design: Design,
    random: Random,
}

impl Keys {
    pub fn new(builder: &InputBuilder) -> Self {
        Self { design: builder.common.design, random: builder.random.named("keys") }
    }

    pub fn fill(&self, place: Place, row: &mut [f64]) {
        let (random, length) = self.draw(place);
        direction(self.design, random, 1.0, row);
        row.iter_mut().for_each(|x| *x *= length);
    }

    /// Fills in a key's direction times `gain`, without its length.
    pub fn fill_direction(&self, place: Place, gain: f64, row: &mut [f64]) {
        direction(self.design, self.draw(place).0, gain, row);
    }

    /// The stream of a key's direction, and its length.
    fn draw(&self, place: Place) -> (Random, f64) {
        let own = self.random.at(place.sequence).at(place.token);
        match self.design {
            Design::Tied => (self.random.at(own.below(0, PROTOTYPES)), 1.0),
            Design::Tight => (own, one_or_two(own.named("length"), 0)),
            Design::Close => (self.random, 1.0 + own.below(0, 1 << 14) as f64 / (1 << 18) as f64),
            _ => (own, libm::exp(0.3 * own.named("length").normal(0))),
        }
    }
}

/// FP8 operands are stored times this, and so use the upper part of their range.
fn fp8_gain(design: Design) -> f64 {
    if design == Design::Tight { 64.0 } else { 48.0 }
}

fn direction(design: Design, random: Random, gain: f64, row: &mut [f64]) {
    if design == Design::Tight {
        return fill_with(row, |at| gain * EXACT * one_or_two(random, at));
    }
    random.fill(gain, row);
    if design == Design::Flat {
        // Products of one sign show an accumulator that truncates.
        row.iter_mut().for_each(|x| *x = x.abs());
    }
}
