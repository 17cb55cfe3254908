//! The cases of `rope`. Each query is one token, at the position that it has in its sequence.

use anyhow::{Result, ensure};
use kernproof_reference::DType;
use kernproof_reference::call::Call;
use kernproof_reference::ops::rope;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Tag;
use crate::builder::{InputBuilder, Name};
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, product};
use crate::knobs::MAX_WIDTH;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, fewer, narrower};
use crate::step::Step;
use crate::values::fill_with;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Rope {
    /// The number of heads of `q`.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    q_heads: usize,
    /// The number of heads of `k`.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    kv_heads: usize,
    /// The channels of a head.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    head_size: usize,
    /// R, the number of rotated channels, if it is not `head_size`.
    #[schemars(range(min = 2, max = MAX_WIDTH))]
    rotary_size: Option<usize>,
    /// Leaves out the input `k`.
    q_only: bool,
    /// Gives the input `inv_freq` in place of the table `cos_sin`.
    frequencies: bool,
    /// The base of the frequencies: pair i turns by `theta^(-2i / R)` at each position.
    theta: f64,
    /// The type of `cos_sin`, if it is not f32.
    side_dtype: Option<DType>,
}

impl Default for Rope {
    fn default() -> Self {
        Self {
            q_heads: 1,
            kv_heads: 1,
            head_size: 128,
            rotary_size: None,
            q_only: false,
            frequencies: false,
            theta: 10000.0,
            side_dtype: None,
        }
    }
}

impl Rope {
    fn rotary_size(&self) -> usize {
        self.rotary_size.unwrap_or(self.head_size)
    }

    fn table_type(&self) -> DType {
        self.side_dtype.unwrap_or(DType::F32)
    }

    fn table_shape(&self, common: &Common) -> [usize; 2] {
        [common.longest() + common.decode_steps + 1, self.rotary_size()]
    }

    /// The name and the shape of each tensor that is rotated.
    fn operands(&self, tokens: usize) -> impl Iterator<Item = (Name, [usize; 3])> {
        let operands = [("q", self.q_heads), ("k", self.kv_heads)];
        let operands = operands.map(|(name, heads)| (name, [tokens, heads, self.head_size]));
        operands.into_iter().take(if self.q_only { 1 } else { 2 })
    }

    fn add_angles(&self, builder: &mut InputBuilder) -> Result<Name> {
        let pairs = self.rotary_size() / 2;
        let frequency = |pair: usize| libm::pow(self.theta, -(pair as f64) / pairs as f64);
        let frequencies = Vec::from_iter((0..pairs).map(frequency));
        if self.frequencies {
            return builder.generate("inv_freq", DType::F32, &[pairs], |_, _, row| {
                row.copy_from_slice(&frequencies);
            });
        }
        let shape = self.table_shape(builder.common);
        builder.generate("cos_sin", self.table_type(), &shape, |_, position, row| {
            for (pair, frequency) in frequencies.iter().enumerate() {
                (row[pairs + pair], row[pair]) = libm::sincos(position as f64 * frequency);
            }
        })
    }
}

impl Recipe for Rope {
    type Op = rope::Rope;
    const DESIGNS: &[Design] = &[Design::Normal];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        let size = self.rotary_size();
        ensure!(size.is_multiple_of(2), "{size} channels cannot rotate; set an even `rotary_size`");
        ensure!(self.theta >= 1.0, "`theta` is {}; it must be at least 1", self.theta);
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let rows = builder.rows()?;
        let mut inputs = Vec::new();
        for (name, shape) in self.operands(rows.len()) {
            inputs.push(builder.noise(name, &shape, builder.common.spread)?);
        }
        let has_sections = builder.step.params::<rope::Params>()?.mrope_section.is_some();
        let shape = if has_sections { &[3, rows.len()][..] } else { &[rows.len()] };
        let index_type = builder.common.index_dtype;
        inputs.push(builder.generate(
            "positions",
            index_type,
            shape,
            |random, axis, positions| {
                // M-RoPE's second and third rows are the place of a patch in its image.
                fill_with(positions, |token| match (axis, rows[token].length.max(1)) {
                    (0, length) => (length - 1) as f64,
                    (_, length) => random.below(token, length) as f64,
                });
            },
        )?);
        inputs.push(self.add_angles(builder)?);
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        let operands = self.operands(step.common().queries());
        let table = if self.frequencies { 0.0 } else { product(&self.table_shape(step.common())) };
        Cost::of_elements(table + operands.map(|(_, shape)| 2.0 * product(&shape)).sum::<f64>())
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let common = step.common();
        let mut footprint = Footprint::new(step);
        if !self.frequencies {
            footprint = footprint.input("cos_sin", self.table_type(), &self.table_shape(common));
        }
        for (name, shape) in self.operands(common.queries()) {
            footprint = footprint.input(name, common.dtype, &shape);
            footprint = footprint.sampled_output(name, common.dtype, &shape);
        }
        Ok(footprint)
    }

    fn smaller(&self) -> Vec<Change> {
        [
            fewer("q_heads", self.q_heads, 1),
            fewer("kv_heads", self.kv_heads, 1),
            narrower("head_size", self.head_size),
            fewer("rotary_size", self.rotary_size, 2),
        ]
        .concat()
    }
}
