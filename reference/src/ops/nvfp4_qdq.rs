//! `nvfp4_qdq`: quantizes a tensor to NVFP4 and dequantizes it again.
//!
//! ```text
//! g = amax / (6 · 448)                      for the tensor
//! s = e4m3(max |x| / (6 · g))               for each block
//! y = e2m1(x / (s · g)) · s · g
//! ```
//!
//! That is the recipe `modelopt`. `crate::nvfp4` has the order of operations of each recipe.

use ndarray::{Array3, Axis};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::{Binder, FLOAT, finite_values};
use crate::error::require;
use crate::nvfp4::{BLOCK, Quantizer, Recipe, require_amax};
use crate::probe::Probe;
use crate::{
    Approximation, Confusion, DType, Expected, Op, Output, Result, Rule, Scope, Tensor, Work,
};

pub struct Nvfp4Qdq;

impl Op for Nvfp4Qdq {
    const NAME: &str = "nvfp4_qdq";
    const INPUTS: &[&str] = &["x"];
    const OUTPUTS: &[&str] = &["y", "block_scales"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, _: &Scope) -> Result<Vec<Expected>> {
        let Params { recipe, global_amax, block_size, .. } = problem.settings;
        let quantizer = Quantizer { recipe, amax: global_amax.unwrap_or(problem.largest) as f32 };
        let mut y =
            Array3::from_shape_vec(problem.folded, problem.x.to_vec()).expect("the same count");
        let mut scales = Array3::zeros([problem.folded[0], problem.blocks(), problem.folded[2]]);
        for (mut blocks, mut scales) in
            y.axis_chunks_iter_mut(Axis(1), block_size).zip(scales.axis_iter_mut(Axis(1)))
        {
            for (block, scale) in blocks.lanes_mut(Axis(1)).into_iter().zip(&mut scales) {
                *scale = quantizer.apply(block, problem.x.dtype()).into();
            }
        }
        let exact = |(output, values)| Expected::whole(&output, Rule::Values, values);
        problem.outputs().into_iter().zip([y, scales]).map(exact).collect()
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        problem.outputs().into()
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let x = binder.any_shape("x", FLOAT)?;
        let shape = x.shape();
        let axis = settings.axis;
        let block_size = settings.block_size;
        let rank = shape.len() as i64;
        require!((-rank..rank).contains(&axis), "`axis` is {axis}, but `x` has shape {shape:?}");
        require!(
            (1..=1 << 24).contains(&block_size),
            "`block_size` is {block_size}; the limits are 1 and 2^24"
        );
        let largest =
            finite_values("x", x)?.into_iter().fold(0.0, |largest, x| x.abs().max(largest));
        match settings.global_amax {
            Some(amax) => require_amax("global_amax", amax)?,
            None if largest > 0.0 => require_amax("global_amax, taken from x,", largest)?,
            None => {}
        }
        require!(
            x.view.count() > 0 || shape.iter().all(|size| *size <= 1 << 24),
            "`x` is empty, but has the huge shape {shape:?}"
        );
        let axis = axis.rem_euclid(rank) as usize;
        let folded =
            [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()];
        Ok(Problem { settings, x, axis, folded, largest })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// The library whose order of operations is followed.
    pub recipe: Recipe,
    /// The magnitude that sets the global scale. Null is the largest in `x`.
    pub global_amax: Option<f64>,
    /// The axis along which blocks run.
    pub axis: i64,
    /// Values that share a scale.
    pub block_size: usize,
}

impl Default for Params {
    fn default() -> Self {
        Self { recipe: Recipe::Modelopt, global_amax: None, axis: -1, block_size: BLOCK }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub x: Tensor<'a>,
    axis: usize,
    /// The elements before, along and after the axis.
    pub folded: [usize; 3],
    largest: f64,
}

impl<'a> Problem<'a> {
    pub fn blocks(&self) -> usize {
        self.folded[1].div_ceil(self.settings.block_size)
    }

    fn outputs(&self) -> [Output; 2] {
        let mut scales =
            Output { optional: true, ..Output::exact("block_scales", DType::F32, self.x.shape()) };
        scales.shape[self.axis] = self.blocks();
        [Output::exact("y", self.x.dtype(), self.x.shape()), scales]
    }
}

const CONFUSIONS: &[Confusion] = &[
    Confusion::new(
        "amax-ignored",
        "takes the amax from the tensor, not from `global_amax`",
        |call| call.set("global_amax", ()),
    ),
    Confusion::new(
        "recipe-ignored",
        "follows the `modelopt` recipe whatever is asked for",
        |call| call.set("recipe", "modelopt"),
    ),
];
