//! `nvfp4_qdq`: quantizes a tensor to NVFP4 and dequantizes it again.

use ndarray::{Array3, Axis};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::{Binder, FLOAT, finite_values};
use crate::confusion::Confusion;
use crate::error::require;
use crate::nvfp4::{BLOCK, Quantizer, Recipe, require_amax};
use crate::operation::{parse_params, to_params};
use crate::{DType, Expected, Inputs, Operation, Output, Params, Result, Rule, Tensor};

pub(crate) const OPERATION: Operation = Operation {
    name: "nvfp4_qdq",
    inputs: &["x"],
    outputs: &["y", "block_scales"],
    signature: |params, inputs| {
        let problem = Problem::bind(params, inputs)?;
        Ok((to_params(&problem.settings), problem.outputs().into()))
    },
    expect: |params, inputs, _| Problem::bind(params, inputs)?.expect(),
    confusions: &[
        Confusion {
            name: "amax-ignored",
            explanation: "takes the amax from the tensor, not from `global_amax`",
            misread: |call| call.set("global_amax", ()),
        },
        Confusion {
            name: "recipe-ignored",
            explanation: "follows the `modelopt` recipe whatever is asked for",
            misread: |call| call.set("recipe", "modelopt"),
        },
    ],
    ..Operation::with_settings::<Settings>()
};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Whose order of operations is followed.
    pub recipe: Recipe,
    /// A. Null is the largest magnitude in `x`.
    pub global_amax: Option<f64>,
    /// The axis along which blocks run.
    pub axis: i64,
    /// Values that share a scale.
    pub block_size: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { recipe: Recipe::Modelopt, global_amax: None, axis: -1, block_size: BLOCK }
    }
}

pub struct Problem<'a> {
    pub settings: Settings,
    pub x: Tensor<'a>,
    axis: usize,
    /// The elements before, along and after the axis.
    pub folded: [usize; 3],
    largest: f64,
}

impl<'a> Problem<'a> {
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let settings: Settings = parse_params(params)?;
        let x = Binder::new(inputs, &["x"])?.any_shape("x", FLOAT)?;
        let (shape, axis, block_size) = (x.shape(), settings.axis, settings.block_size);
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
        Ok(Self { settings, x, axis, folded, largest })
    }

    pub fn blocks(&self) -> usize {
        self.folded[1].div_ceil(self.settings.block_size)
    }

    fn outputs(&self) -> [Output; 2] {
        let mut scales =
            Output { optional: true, ..Output::exact("block_scales", DType::F32, self.x.shape()) };
        scales.shape[self.axis] = self.blocks();
        [Output::exact("y", self.x.dtype(), self.x.shape()), scales]
    }

    fn expect(&self) -> Result<Vec<Expected>> {
        let Settings { recipe, global_amax, block_size, .. } = self.settings;
        let quantizer = Quantizer { recipe, amax: global_amax.unwrap_or(self.largest) as f32 };
        let mut y = Array3::from_shape_vec(self.folded, self.x.to_vec()).expect("the same count");
        let mut scales = Array3::zeros([self.folded[0], self.blocks(), self.folded[2]]);
        for (mut blocks, mut scales) in
            y.axis_chunks_iter_mut(Axis(1), block_size).zip(scales.axis_iter_mut(Axis(1)))
        {
            for (block, scale) in blocks.lanes_mut(Axis(1)).into_iter().zip(&mut scales) {
                *scale = quantizer.apply(block, self.x.dtype()).into();
            }
        }
        let exact = |(output, values)| Expected::whole(&output, Rule::Values, values);
        self.outputs().into_iter().zip([y, scales]).map(exact).collect()
    }
}
