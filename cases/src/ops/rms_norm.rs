//! The cases of `rms_norm`.

use anyhow::{Result, ensure};
use kernproof_reference::DType;
use kernproof_reference::call::Call;
use kernproof_reference::ops::rms_norm::{self, Params};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fp8::FusedQuantizer;
use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, product};
use crate::knobs::MAX_WIDTH;
use crate::random::Random;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, any_or_aligned, fewer};
use crate::step::Step;
use crate::values::{either_sign, fill_with};

/// The residual streams of real models have single channels of this size. Its square overflows f16.
const OUTLIER: f64 = 3000.0;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RmsNorm {
    /// D, the channels that share a mean.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    in_features: usize,
    /// The number of heads, H. Without it, `x` is a matrix.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    norm_heads: Option<usize>,
    /// The input `weight`: `"shared"` by all heads, `"per_head"` or `"none"`.
    norm_weight: Weight,
    /// The type of `weight`, if it is not `dtype`.
    side_dtype: Option<DType>,
    /// Adds the input `residual`.
    residual: bool,
    /// The type of `residual`, if it is not `dtype`.
    residual_dtype: Option<DType>,
    /// Adds the input `gate`.
    gated: bool,
    #[serde(flatten)]
    quantizer: FusedQuantizer,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Weight {
    Shared,
    PerHead,
    None,
}

/// The rows that the design `edges` takes in turn.
#[derive(Clone, Copy, PartialEq)]
enum RowKind {
    Ordinary,
    /// The mean square is about `eps`.
    Faint,
    Outlier,
    Zeros,
    OutlierLast,
    /// `x` is large, and the residual nearly cancels it.
    Cancelled,
}

impl Default for RmsNorm {
    fn default() -> Self {
        Self {
            in_features: 128,
            norm_heads: None,
            norm_weight: Weight::Shared,
            side_dtype: None,
            residual: false,
            residual_dtype: None,
            gated: false,
            quantizer: FusedQuantizer::default(),
        }
    }
}

impl RmsNorm {
    fn shape(&self, tokens: usize) -> Vec<usize> {
        [Some(tokens), self.norm_heads, Some(self.in_features)].into_iter().flatten().collect()
    }

    fn columns(&self) -> usize {
        self.norm_heads.unwrap_or(1) * self.in_features
    }
}

impl Recipe for RmsNorm {
    type Op = rms_norm::RmsNorm;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Edges];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        let fits = self.norm_weight != Weight::PerHead || self.norm_heads.is_some();
        ensure!(fits, "a `norm_weight` for each head needs `norm_heads`");
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let common = builder.common;
        let Params { eps, weight_offset, .. } = builder.step.params()?;
        let tokens = builder.tokens()?;
        let shape = self.shape(tokens);
        let rows = Rows { common, eps, random: builder.random.named("rows") };

        let mut inputs = vec![
            builder.generate("x", common.dtype, &shape, |_, row, values| rows.x(row, values))?,
        ];
        if self.norm_weight != Weight::None {
            let axes = if self.norm_weight == Weight::PerHead { 2 } else { 1 };
            let dtype = self.side_dtype.unwrap_or(common.dtype);
            // The whole factor is far from 0, and from a quarter to 2 in size.
            let fill = |random: Random, _: usize, row: &mut [f64]| {
                let size = |at: usize| libm::exp2(3.0 * random.uniform(at) - 2.0);
                fill_with(row, |at| either_sign(random, at) * size(at) - weight_offset);
            };
            inputs.push(builder.generate("weight", dtype, &shape[shape.len() - axes..], fill)?);
        }
        if self.residual {
            let dtype = self.residual_dtype.unwrap_or(common.dtype);
            let fill =
                |random: Random, row: usize, values: &mut [f64]| rows.residual(random, row, values);
            inputs.push(builder.generate("residual", dtype, &shape, fill)?);
        }
        if self.gated {
            inputs.push(builder.noise("gate", &shape, 2.0)?);
        }
        inputs.extend(self.quantizer.add(builder, [tokens, self.columns()], 2.0)?);
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        Cost::of_elements(product(&[6, step.common().queries(), self.columns()]))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let (dtype, tokens) = (step.common().dtype, step.common().queries());
        let shape = self.shape(tokens);
        let mut footprint = Footprint::new(step).input("x", dtype, &shape);
        if self.residual {
            let dtype = self.residual_dtype.unwrap_or(dtype);
            footprint = footprint
                .input("residual", dtype, &shape)
                .sampled_output("residual", dtype, &shape);
        }
        if self.gated {
            footprint = footprint.input("gate", dtype, &shape);
        }
        Ok(self.quantizer.count(footprint, dtype, [tokens, self.columns()]))
    }

    fn smaller(&self) -> Vec<Change> {
        [any_or_aligned("in_features", self.in_features), fewer("norm_heads", self.norm_heads, 1)]
            .concat()
    }
}

/// The values of `x` and `residual`, which must agree on each row.
struct Rows<'a> {
    common: &'a Common,
    eps: f64,
    random: Random,
}

impl Rows<'_> {
    fn kind(&self, row: usize) -> RowKind {
        use RowKind::*;
        let kinds = [Faint, Outlier, Ordinary, Cancelled, Zeros, OutlierLast, Ordinary];
        if self.common.design == Design::Edges { kinds[row % kinds.len()] } else { Ordinary }
    }

    /// Rows differ in size, so that the mean of another row or head shows.
    fn deviation(&self, row: usize) -> f64 {
        match self.kind(row) {
            RowKind::Faint => self.eps.sqrt(),
            RowKind::Zeros => 0.0,
            RowKind::Cancelled => 64.0,
            _ => self.common.spread * libm::exp2(4.0 * self.random.uniform(row) - 2.0),
        }
    }

    fn x(&self, row: usize, values: &mut [f64]) {
        let random = self.random.named("x").at(row);
        random.fill(self.deviation(row), values);
        match self.kind(row) {
            RowKind::Outlier => values[random.below(0, values.len())] = OUTLIER,
            RowKind::OutlierLast => values[values.len() - 1] = -OUTLIER,
            _ => {}
        }
    }

    fn residual(&self, random: Random, row: usize, values: &mut [f64]) {
        if self.kind(row) != RowKind::Cancelled {
            return random.fill(self.deviation(row), values);
        }
        self.x(row, values);
        values.iter_mut().enumerate().for_each(|(at, x)| *x = random.normal(at) - *x);
    }
}
