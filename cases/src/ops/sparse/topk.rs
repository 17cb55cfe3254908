//! The cases of `topk`.

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::call::Call;
use kernproof_reference::ops::sparse::topk;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ratio;
use crate::Tag;
use crate::batch::{Lengths, Packing, Row};
use crate::builder::InputBuilder;
use crate::common::{Common, Design, Unused};
use crate::cost::Cost;
use crate::footprint::Footprint;
use crate::knobs::{MAX_WIDTH, required};
use crate::random::Random;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, fewer};
use crate::step::Step;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Topk {
    /// The type of the logits, if it is not f32.
    q_dtype: Option<DType>,
    /// With any page size, every sequence starts at column 0. Without one, they lie side by side.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    page_size: Option<usize>,
    /// A third of the logits are -inf.
    holes: bool,
    #[serde(rename = "params.k")]
    k: Option<usize>,
    #[serde(rename = "params.ratio")]
    ratio: Option<usize>,
}

impl Topk {
    /// The number of columns, and where each sequence starts if they lie side by side.
    fn columns(&self, lengths: &[Lengths]) -> Result<(usize, Option<Packing>)> {
        let ratio = ratio(self.ratio)?;
        let keys = lengths.iter().map(|lengths| lengths.k / ratio);
        if self.page_size.is_some() || lengths.len() <= 1 {
            return Ok((keys.max().unwrap_or(0), None));
        }
        let packing = Packing::new(keys);
        Ok((packing.tokens(), Some(packing)))
    }
}

impl Recipe for Topk {
    type Op = topk::Topk;
    const DESIGNS: &[Design] = &[
        Design::Normal,
        Design::Ladder,
        Design::Edges,
        Design::Tied,
        Design::Close,
        Design::Negative,
    ];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[(Tag::MaskedLogits, "holes")];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let common = builder.common;
        let rows = builder.rows()?;
        let ratio = ratio(self.ratio)?;
        let k = required("k", self.k)?;
        let (columns, side_by_side) = self.columns(builder.lengths)?;
        let start =
            |row: &Row| side_by_side.as_ref().map_or(0, |packing| packing.offsets[row.sequence]);

        let dtype = self.q_dtype.unwrap_or(DType::F32);
        let largest = dtype.largest();
        let mut inputs = vec![builder.generate(
            "logits",
            dtype,
            &[rows.len(), columns],
            |random, at, logits| {
                // Outside its range, a row holds what would win.
                logits.fill(if common.unused == Unused::Nan { f64::NAN } else { largest });
                let scores = &mut logits[start(&rows[at])..][..rows[at].length / ratio];
                design_scores(common, k, random, scores);
                let holes = random.named("holes");
                for (column, score) in scores.iter_mut().enumerate() {
                    let is_hole = self.holes && holes.below(column, 3) == 0;
                    *score =
                        if is_hole { f64::NEG_INFINITY } else { score.max(-largest).min(largest) };
                }
            },
        )?];
        if side_by_side.is_some() {
            inputs.push(builder.per_row("k_start", &rows, |row| start(row) as f64)?);
        }
        inputs
            .push(builder.per_row("k_end", &rows, |row| (start(row) + row.length / ratio) as f64)?);
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        Cost::of_elements(step.common().pairs() as f64)
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let logits = [step.common().queries(), self.columns(&step.common().lengths())?.0];
        let footprint =
            Footprint::new(step).input("logits", self.q_dtype.unwrap_or(DType::F32), &logits);
        Ok(count_selection(footprint, logits, required("k", self.k)?))
    }

    fn smaller(&self) -> Vec<Change> {
        [fewer("params.k", self.k, 1), fewer("params.ratio", self.ratio, 1)].concat()
    }
}

/// Counts the outputs of a top-k, and the logits that the reference ranks.
pub(super) fn count_selection(
    footprint: Footprint,
    [rows, columns]: [usize; 2],
    k: usize,
) -> Footprint {
    let judged = footprint.judged(rows);
    footprint
        .reference_holds("logits", &[judged, columns])
        .sampled_output("indices", DType::I32, &[rows, k])
        .sampled_output("values", DType::F32, &[rows, k])
}

fn design_scores(common: &Common, k: usize, random: Random, scores: &mut [f64]) {
    let count = scores.len();
    let draw = random.named("draw");
    random.fill(common.spread, scores);
    for (at, x) in scores.iter_mut().enumerate() {
        *x = match common.design {
            Design::Negative => -1.0 - x.abs(),
            // Fewer than k scores lie above many zeros of both signs.
            Design::Tied if draw.below(at, count) < k / 2 => x.abs().ceil(),
            Design::Tied => [0.0, -0.0, 0.0, -1.0][draw.below(at, 64) % 4],
            // They differ in their last bits, and the best come last.
            Design::Close => 1.0 + at as f64 * f64::from(f32::EPSILON),
            Design::Edges => *x * libm::exp2(draw.below(at, 250) as f64 - 125.0),
            // The best lie at the ends of the range, and on both sides of each edge of a tile.
            Design::Ladder if at + 1 == count || (at + 1) % 1024 < 2 => {
                8.0 * common.spread + x.abs()
            }
            _ => *x,
        };
    }
}
