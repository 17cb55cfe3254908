//! `fp8_quantize`: cuts a matrix into cells, and gives each a scale.
//!
//! ```text
//! scale = max(max(min(max |x|, amax_limit), eps) / fp8_max, min_scale)
//! q     = round(clamp(x / scale, ±fp8_max))
//! ```

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::checked_block;
use crate::bind::{Binder, FLOAT, finite_values};
use crate::error::require;
use crate::expected::require_room;
use crate::format::power_of_two_from;
use crate::params::{require_finite, require_positive, required, within};
use crate::probe::Probe;
use crate::{
    Approximation, Confusion, DType, Expected, Fault, Format, Op, Output, Result, Rule, Scope,
    Tensor, Work,
};

/// How far a product with a reciprocal, or an approximate division, is from the quotient.
pub(crate) const DIVISION_ERROR: f64 = 1.0 / (1 << 21) as f64;
/// A scale this little above a power of two may come out of an f32 log2 as that power.
pub(super) const LOG2_ERROR: f32 = 1.0 / (1 << 18) as f32;

pub struct Fp8Quantize;

impl Op for Fp8Quantize {
    const NAME: &str = "fp8_quantize";
    const INPUTS: &[&str] = &["x", "scale"];
    const OUTPUTS: &[&str] = &["q", "scale"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    /// The scales may be a step off, so the codes are judged on those that the kernel returned.
    fn expect(problem: &Problem, _: &Scope) -> Result<Vec<Expected>> {
        let settings = problem.settings;
        let [q, scale] = problem.outputs();
        let width = problem.x.view.width();
        require_room("q", problem.x.view.rows(), width)?;
        let x = finite_values("x", problem.x)?;
        let [cell_rows, cell_columns] = problem.cell;
        let across = width.div_ceil(cell_columns);
        let cell_of = move |at: usize| at / width / cell_rows * across + at % width / cell_columns;

        let mut amaxes = vec![0.0_f64; problem.scale_shape.iter().product()];
        x.iter()
            .enumerate()
            .for_each(|(at, x)| amaxes[cell_of(at)] = amaxes[cell_of(at)].max(x.abs()));
        // The definition's scale, then the others that are right.
        let legal: Vec<[f32; 3]> = match problem.scale {
            Some(given) => {
                finite_values("scale", given)?.into_iter().map(|scale| [scale as f32; 3]).collect()
            }
            None => amaxes
                .into_iter()
                .map(|amax| settings.scale_of(amax))
                .map(|scale| match settings.pow2_scale {
                    true => {
                        [scale, scale * (1.0 - LOG2_ERROR), scale.next_up()].map(power_of_two_from)
                    }
                    false => [scale, scale.next_down(), scale.next_up()],
                })
                .collect(),
        };
        require_usable(legal.iter().map(|scales| scales[0]))?;

        let codes =
            x.iter().enumerate().map(|(at, x)| settings.quantized(*x, legal[cell_of(at)][0]));
        let codes =
            Expected::whole(&q, Rule::Values, codes)?.judged_by(move |row, got, returned| {
                let scales = returned.get("scale")?;
                let mut cells = got.chunks(cell_columns).zip((row * width..).step_by(cell_columns));
                cells.find_map(|(got, first)| {
                    let scale = scales.get(cell_of(first)) as f32;
                    let at = (0..got.len())
                        .find(|at| !settings.accepts(got[*at], x[first + at], scale))?;
                    let x = x[first + at];
                    let got = got[at];
                    let what = format!(
                        "holds {got}; {:e} over its scale {scale:e} gives {}",
                        x as f32,
                        settings.quantized(x, scale)
                    );
                    Some(Fault { column: first % width + at, what })
                })
            });
        let scales =
            Expected::whole(&scale, Rule::Values, legal.iter().map(|scales| scales[0].into()))?;
        let scales = scales.judged_by(move |row, got, _| {
            let legal = &legal[row * across..];
            let column = (0..got.len()).find(|at| !legal[*at].contains(&(got[*at] as f32)))?;
            Some(Fault {
                column,
                what: format!("holds {:e}; expected {:e}", got[column] as f32, legal[column][0]),
            })
        });
        Ok(vec![codes, scales])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        problem.outputs().into()
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let x = binder.required("x", FLOAT, &["M", "K"])?;
        let Cells { scale, cell, scale_shape } =
            settings.bind(binder, [binder.size("M"), binder.width("K")?])?;
        Ok(Problem { settings, x, scale, cell, scale_shape })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// What shares a scale. Required.
    pub granularity: Option<Granularity>,
    /// The columns of a `group`.
    pub group_size: usize,
    /// The rows and columns of a `block`.
    pub block_shape: [usize; 2],
    /// One of the four FP8 formats.
    pub format: Format,
    /// What the largest of the values that share a scale is mapped to. Default: the format's largest value.
    pub fp8_max: Option<f64>,
    /// A lower limit on the largest magnitude of the values that share a scale.
    pub eps: f64,
    /// The smallest scale that is used.
    pub min_scale: f64,
    /// An upper limit on the largest magnitude of the values that share a scale.
    pub amax_limit: Option<f64>,
    /// Scales are rounded up to a power of two.
    pub pow2_scale: bool,
    /// Whether a value is divided by its scale, or multiplied by the reciprocal.
    pub apply: Apply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Granularity {
    Tensor,
    Token,
    Group,
    Block,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Apply {
    Divide,
    Reciprocal,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            granularity: None,
            group_size: 128,
            block_shape: [128, 128],
            format: Format::E4M3Fn,
            fp8_max: None,
            eps: 0.0,
            min_scale: 0.0,
            amax_limit: None,
            pow2_scale: false,
            apply: Apply::Divide,
        }
    }
}

/// How a matrix is cut into cells, and their scales if the call gives them.
pub struct Cells<'a> {
    pub scale: Option<Tensor<'a>>,
    pub cell: [usize; 2],
    pub scale_shape: Vec<usize>,
}

impl Params {
    /// Validates the parameters and the optional input `scale`, for a matrix of this shape.
    pub(super) fn bind<'a>(&self, binder: &Binder<'a, '_>, shape: [usize; 2]) -> Result<Cells<'a>> {
        let is_fp8 = matches!(
            self.format,
            Format::E4M3Fn | Format::E4M3Fnuz | Format::E5M2 | Format::E5M2Fnuz
        );
        require!(is_fp8, "`format` must be e4m3fn, e4m3fnuz, e5m2 or e5m2fnuz");
        self.fp8_max
            .map(|most| within("fp8_max", most, 1.0..=self.format.largest()))
            .transpose()?;
        self.amax_limit.map(|limit| require_positive("amax_limit", limit)).transpose()?;
        for (name, floor) in [("eps", self.eps), ("min_scale", self.min_scale)] {
            require!(floor >= 0.0, "`{name}` is {floor}; it must not be negative");
            require_finite(name, floor)?;
        }

        let (cell, scale_shape) = self.cells(shape)?;
        let scale =
            binder.get("scale").map(|_| binder.any_shape("scale", &[DType::F32])).transpose()?;
        if let Some(shape) = scale.map(|scale| scale.shape()) {
            require!(
                shape == scale_shape,
                "`scale` has shape {shape:?}; this granularity needs {scale_shape:?}"
            );
        }
        Ok(Cells { scale, cell, scale_shape })
    }

    /// `q` and `scale`.
    pub(super) fn outputs(&self, shape: &[usize], scale_shape: &[usize]) -> [Output; 2] {
        let dtype = if self.format == Format::E4M3Fn { DType::E4M3 } else { DType::F32 };
        [
            Output::exact("q", dtype, shape).along(&["row", "column"]),
            Output::exact("scale", DType::F32, scale_shape),
        ]
    }

    pub fn largest(&self) -> f32 {
        self.fp8_max.unwrap_or(self.format.largest()) as f32
    }

    /// The rows and columns that share a scale, and the shape of the scales.
    pub fn cells(&self, [rows, columns]: [usize; 2]) -> Result<([usize; 2], Vec<usize>)> {
        let cell = match required("granularity", self.granularity)? {
            Granularity::Tensor => return Ok(([rows.max(1), columns], vec![1])),
            Granularity::Token => [1, columns],
            Granularity::Group => [1, within("group_size", self.group_size, 1..=1 << 24)?],
            Granularity::Block => checked_block(self.block_shape)?,
        };
        Ok((cell, vec![rows.div_ceil(cell[0]), columns.div_ceil(cell[1])]))
    }

    /// Before any rounding to a power of two.
    pub(crate) fn scale_of(&self, amax: f64) -> f32 {
        let amax = (amax as f32).min(self.amax_limit.unwrap_or(f64::INFINITY) as f32);
        (amax.max(self.eps as f32) / self.largest()).max(self.min_scale as f32)
    }

    /// The value of the code that `x` gets.
    pub(crate) fn quantized(&self, x: f64, scale: f32) -> f64 {
        self.rounded(match self.apply {
            _ if scale == 0.0 => 0.0,
            Apply::Divide => (x as f32 / scale).into(),
            Apply::Reciprocal => (x as f32 * scale.recip()).into(),
        })
    }

    pub(super) fn rounded(&self, scaled: f64) -> f64 {
        let largest = f64::from(self.largest());
        self.format
            .encode(scaled.clamp(-largest, largest))
            .map_or(f64::NAN, |code| self.format.decode(code))
    }

    /// Kernels divide in several ways, which agree if the scale is a power of two.
    fn accepts(&self, got: f64, x: f64, scale: f32) -> bool {
        let near =
            |side: f64| got == self.rounded(x / f64::from(scale) * (1.0 + side * DIVISION_ERROR));
        got == self.quantized(x, scale)
            || (power_of_two_from(scale) != scale && (near(-1.0) || near(1.0)))
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub x: Tensor<'a>,
    pub scale: Option<Tensor<'a>>,
    pub cell: [usize; 2],
    pub scale_shape: Vec<usize>,
}

impl<'a> Problem<'a> {
    fn outputs(&self) -> [Output; 2] {
        self.settings.outputs(self.x.shape(), &self.scale_shape)
    }
}

pub(super) fn require_usable(scales: impl Iterator<Item = f32>) -> Result<()> {
    for (at, scale) in scales.enumerate() {
        require!(
            scale == 0.0 || scale.recip().is_normal() && scale > 0.0,
            "`scale` number {at} is {scale:e}; it must be 0, or positive with a reciprocal in f32"
        );
    }
    Ok(())
}

const CONFUSIONS: &[Confusion] = &[
    Confusion::new("pow2-ignored", "does not round the scale up to a power of two", |call| {
        call.set("pow2_scale", false)
    }),
    Confusion::new("static-scale-ignored", "computes a scale although one is given", |call| {
        call.ignore("scale")
    }),
    Confusion::new(
        "fp8-max-ignored",
        "scales to the format's largest value, not to `fp8_max`",
        |call| call.set("fp8_max", ()),
    ),
];
