//! `block_quantize`: quantizes each block of a row to MXFP4, MXFP8 or NVFP4.
//!
//! ```text
//! MX:    scale = a power of two near max |x| / the largest code     q = encode(x / scale)
//! NVFP4: scale = e4m3(global_inv · max |x| / 6)                     q = e2m1(x · global_inv / scale)
//! ```
//!
//! `crate::weights::quantizer` has the exact steps.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fp8::quantize::DIVISION_ERROR;
use crate::bind::{Binder, FLOAT, finite_values};
use crate::confusion::Misread;
use crate::error::refuse;
use crate::expected::require_room;
use crate::format::power_of_two_from;
use crate::params::required;
use crate::probe::Probe;
use crate::weights::quantizer::{Quantizer, ScaleRounding, tiled_index};
use crate::weights::{ActivationFormat, WeightFormat};
use crate::{
    Approximation, Confusion, DType, Expected, Fault, Format, Op, Output, Result, Returned, Rule,
    Scope, Tensor, Work,
};

pub struct BlockQuantize;

impl Op for BlockQuantize {
    const NAME: &str = "block_quantize";
    const INPUTS: &[&str] = &["x", "global_inv"];
    const OUTPUTS: &[&str] = &["q", "scale"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, _: &Scope) -> Result<Vec<Expected>> {
        problem.expect(|scaled| scaled)
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        problem.outputs().into()
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let format = required("format", settings.format)?.into();
        let x = binder.required("x", FLOAT, &["M", "K"])?;
        let global_inv = binder.optional("global_inv", &[DType::F32], &["1"])?;
        let quantizer =
            Quantizer::new(format, settings.scale_rounding, ("global_inv", global_inv))?;
        let width = binder.width("K")?;
        if let Err(cause) = quantizer.format.stored_width(width) {
            refuse!("`x`: {cause}");
        }
        let scales = Scales {
            layout: settings.scale_layout,
            rows: binder.size("M"),
            columns: width / quantizer.block(width),
        };
        Ok(Problem { settings, x, quantizer, scales })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// The format of `q` and `scale`. Required.
    pub format: Option<BlockFormat>,
    /// How the largest magnitude of an MX block sets its scale. With `rceil`, nothing saturates.
    pub scale_rounding: ScaleRounding,
    /// `128x4` is the tiled order that Blackwell's tensor cores read, padded with zeros.
    pub scale_layout: ScaleLayout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BlockFormat {
    Mxfp4,
    Mxfp8,
    Nvfp4,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ScaleLayout {
    #[default]
    Linear,
    #[serde(rename = "128x4")]
    Tiled,
}

impl From<BlockFormat> for ActivationFormat {
    fn from(format: BlockFormat) -> Self {
        match format {
            BlockFormat::Mxfp4 => Self::Mxfp4,
            BlockFormat::Mxfp8 => Self::Mxfp8,
            BlockFormat::Nvfp4 => Self::Nvfp4,
        }
    }
}

/// Where the scales go.
#[derive(Clone, Copy)]
pub struct Scales {
    pub layout: ScaleLayout,
    /// Without the padding.
    pub rows: usize,
    pub columns: usize,
}

impl Scales {
    pub fn shape(&self) -> [usize; 2] {
        match self.layout {
            ScaleLayout::Linear => [self.rows, self.columns],
            ScaleLayout::Tiled => {
                [self.rows.next_multiple_of(128), self.columns.next_multiple_of(4)]
            }
        }
    }

    /// The element of `scale` for a block. Blocks are numbered through all rows.
    fn place(&self, block: usize) -> usize {
        match self.layout {
            ScaleLayout::Linear => block,
            ScaleLayout::Tiled => {
                tiled_index([block / self.columns, block % self.columns], self.columns)
            }
        }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub x: Tensor<'a>,
    pub quantizer: Quantizer,
    pub scales: Scales,
}

/// What a kernel's outputs are judged by.
struct Blocks {
    x: Vec<f64>,
    quantizer: Quantizer,
    scales: Scales,
    /// What is done to a scaled value before it is rounded.
    nudge: fn(f64) -> f64,
}

impl Problem<'_> {
    fn outputs(&self) -> [Output; 2] {
        let format = self.quantizer.format;
        let shape = [self.scales.rows, self.scales.columns * format.block().1];
        [
            Output::exact("q", format.code_types()[0], &shape).along(&["row", "column"]),
            Output::exact("scale", format.scale_types()[0], &self.scales.shape()),
        ]
    }

    /// An NVFP4 scale may be either neighbour of a near tie, so the codes are judged on the kernel's own.
    fn expect(&self, nudge: fn(f64) -> f64) -> Result<Vec<Expected>> {
        let Self { quantizer, scales, .. } = *self;
        let [q, scale] = self.outputs();
        require_room("q", scales.rows, self.x.view.width())?;
        let blocks = Arc::new(Blocks { x: finite_values("x", self.x)?, quantizer, scales, nudge });

        let mut legal = vec![[0.0; 3]; scale.shape.iter().product()];
        let mut codes = Vec::with_capacity(blocks.x.len());
        for (number, block) in blocks.x.chunks(quantizer.format.block().0).enumerate() {
            let amax = block.iter().fold(0.0, |most: f64, x| most.max(x.abs()));
            let sides = blocks.sides(amax / 6.0).map(|side| quantizer.scale_of(amax * side));
            legal[scales.place(number)] = sides.map(|scale| blocks.stored_scale(scale));
            codes.extend(block.iter().map(|x| blocks.code(*x, sides[0], 1.0)));
        }
        let scale_width = scale.shape[1];
        let scale = Expected::whole(&scale, Rule::Values, legal.iter().map(|legal| legal[0]))?;
        let scale = scale.judged_by(move |row, got, _| {
            let legal = &legal[row * scale_width..];
            let column = (0..got.len()).find(|at| !legal[*at].contains(&got[*at]))?;
            Some(Fault {
                column,
                what: format!("holds {}; expected {}", got[column], legal[column][0]),
            })
        });
        let q = Expected::whole(&q, Rule::Values, quantizer.format.stored(&codes))?;
        Ok(vec![q.judged_by(move |row, got, returned| blocks.fault(row, got, returned)), scale])
    }
}

impl Blocks {
    /// The factors by which a kernel's approximate reciprocal may move a result, 1 first. If the step
    /// involves only powers of two, it is exact.
    fn sides(&self, factor: f64) -> [f64; 3] {
        let is_power = |x: f32| power_of_two_from(x) == x;
        let is_exact = self.quantizer.format.is_mx()
            || is_power(factor as f32) && is_power(self.quantizer.global_inv);
        if is_exact { [1.0; 3] } else { [1.0, 1.0 - DIVISION_ERROR, 1.0 + DIVISION_ERROR] }
    }

    fn stored_scale(&self, scale: f32) -> f64 {
        match self.quantizer.format {
            WeightFormat::Nvfp4 => scale.into(),
            _ => Format::E8M0.encode(scale.into()).unwrap_or_default().into(),
        }
    }

    fn code(&self, x: f64, scale: f32, side: f64) -> f64 {
        self.quantizer.rounded((self.nudge)(self.quantizer.scaled(x, scale)) * side)
    }

    /// Either zero is right, since both stand for the same value.
    fn fault(&self, row: usize, got: &[f64], returned: &Returned) -> Option<Fault> {
        let format = self.quantizer.format;
        let (size, stored) = format.block();
        let scales = returned.get("scale")?;
        (0..self.scales.columns).find_map(|column| {
            let block = row * self.scales.columns + column;
            let scale = scales.get(self.scales.place(block));
            let scale =
                if format.is_mx() { Format::E8M0.decode(scale as u16) } else { scale } as f32;
            let sides = self.sides(scale.into());
            self.x[block * size..][..size].iter().enumerate().find_map(|(at, x)| {
                let place = column * stored + at * stored / size;
                let got = match format.has_nibbles() {
                    true => Format::E2M1.decode(got[place] as u16 >> (at % 2 * 4) & 15),
                    false => got[place],
                };
                sides.iter().all(|side| self.code(*x, scale, *side) != got).then(|| {
                    let what = format!(
                        "holds {got} as value {}; {:e} under its scale {scale:e} gives {}",
                        column * size + at,
                        *x as f32,
                        self.code(*x, scale, 1.0)
                    );
                    Fault { column: place, what }
                })
            })
        })
    }
}

const CONFUSIONS: &[Confusion] = &[
    Confusion::new("scale-rounding-floor", "has the `scale_rounding` floor", |call| {
        with_rounding(call, "floor")
    }),
    Confusion::new("scale-rounding-rceil", "has the `scale_rounding` rceil", |call| {
        with_rounding(call, "rceil")
    }),
    Confusion::new("scale-rounding-even", "has the `scale_rounding` even", |call| {
        with_rounding(call, "even")
    }),
    Confusion::new("scale-rounding-ceil", "has the `scale_rounding` ceil", |call| {
        with_rounding(call, "ceil")
    }),
    Confusion::new("scales-linear", "writes the scales row by row", |call| {
        call.set("scale_layout", "linear")
    }),
    Confusion::new("scales-tiled", "writes the scales in the layout 128x4", |call| {
        call.set("scale_layout", "128x4")
    }),
    Confusion::computed(
        "ties-away-from-zero",
        "rounds ties away from zero, not to even",
        |call, _| {
            let away = |scaled: f64| scaled * (1.0 + f64::EPSILON);
            call.problem::<BlockQuantize>()?.expect(away).ok()
        },
    ),
    Confusion::computed("global-inv-inverted", "divides by `global_inv`", |call, scope| {
        call.inputs.get("global_inv")?;
        let mut problem = call.problem::<BlockQuantize>()?;
        problem.quantizer.global_inv = problem.quantizer.global_inv.recip();
        BlockQuantize::expect(&problem, scope).ok()
    }),
];

fn with_rounding(call: &mut Misread, rounding: &str) -> Option<()> {
    (call.params["format"] != "nvfp4").then(|| call.set("scale_rounding", rounding))?
}
