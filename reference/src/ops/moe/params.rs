//! The parameters of `fused_moe`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::require;
use crate::ops::fp8::quantize::{self, Apply, Granularity};
use crate::ops::gated_activation::{self, Layout};
use crate::planners::moe::tiles::Tiles;
use crate::weights::quantizer::ScaleRounding;
use crate::weights::{ActivationFormat, DEFAULT_GROUP_SIZE, WeightFormat};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// How the weights are stored. `fp8_w8a8` also quantizes the activations, before each product.
    pub quant: Quant,
    /// The rows and columns of an FP8 weight that share a scale.
    pub block_shape: [usize; 2],
    /// Whether FP8 activations are divided by their scales, or multiplied by the reciprocals.
    pub apply: Apply,
    /// The activation and its product with the up projection are rounded to the type of `x`.
    pub round_activation: bool,
    /// An entry of a tuned config, for the kernel to use. It changes only the order of the sums.
    pub tiles: Option<Tiles>,
    /// The columns that share a scale in `int4` and `int8`. -1 is a whole row.
    pub group_size: i64,
    /// What the activations are quantized to before each product. The pairs are those of `linear`.
    pub a_format: ActivationFormat,
    /// How the scales of MX activations are found, as in `block_quantize`.
    pub scale_rounding: ScaleRounding,
    /// The function of the gate. `relu2` squares a ReLU, and has no up projection.
    pub activation: ExpertActivation,
    /// The rows of `w1`: N gates and then N ups, or gates in the even rows.
    pub layout: Layout,
    /// Clamps the gate from above, and the up projection on both sides.
    pub limit: Option<f64>,
    /// `silu` is g · sigmoid(alpha · g).
    pub alpha: f64,
    /// Is added to the up projection, after the clamp.
    pub up_offset: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Quant {
    None,
    Fp8W8a8,
    Fp8W8a16,
    Int4,
    Int8,
    Mxfp4,
    Mxfp8,
    Nvfp4,
    Q8_0,
    Q4_0,
    Q4K,
    Q6K,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExpertActivation {
    Silu,
    Gelu,
    GeluTanh,
    Relu2,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            quant: Quant::None,
            block_shape: [128, 128],
            apply: Apply::Divide,
            round_activation: true,
            tiles: None,
            group_size: DEFAULT_GROUP_SIZE,
            a_format: ActivationFormat::Float,
            scale_rounding: ScaleRounding::Rceil,
            activation: ExpertActivation::Silu,
            layout: Layout::Halves,
            limit: None,
            alpha: 1.0,
            up_offset: 0.0,
        }
    }
}

impl Quant {
    /// The format, if it is one that `linear` has too. Floats and block FP8 are not read as such.
    pub fn format(self) -> Option<WeightFormat> {
        Some(match self {
            Self::None | Self::Fp8W8a8 | Self::Fp8W8a16 => return None,
            Self::Int4 => WeightFormat::Int4,
            Self::Int8 => WeightFormat::Int8,
            Self::Mxfp4 => WeightFormat::Mxfp4,
            Self::Mxfp8 => WeightFormat::Mxfp8,
            Self::Nvfp4 => WeightFormat::Nvfp4,
            Self::Q8_0 => WeightFormat::Q8_0,
            Self::Q4_0 => WeightFormat::Q4_0,
            Self::Q4K => WeightFormat::Q4K,
            Self::Q6K => WeightFormat::Q6K,
        })
    }
}

impl Params {
    /// How activations are quantized to FP8, if they are.
    pub fn quantizer(&self) -> Option<quantize::Params> {
        (self.quant == Quant::Fp8W8a8).then(|| quantize::Params {
            granularity: Some(Granularity::Group),
            group_size: self.block_shape[1],
            eps: 1e-10,
            apply: self.apply,
            ..quantize::Params::default()
        })
    }

    /// Whether activations are quantized, in any format.
    pub fn quantizes_activations(&self) -> bool {
        self.quant == Quant::Fp8W8a8 || self.a_format != ActivationFormat::Float
    }

    /// The step between the two products, as `gated_activation` describes it. `None` for `relu2`.
    pub fn gating(&self) -> Option<gated_activation::Params> {
        let activation = match self.activation {
            ExpertActivation::Silu => gated_activation::Activation::Silu,
            ExpertActivation::Gelu => gated_activation::Activation::Gelu,
            ExpertActivation::GeluTanh => gated_activation::Activation::GeluTanh,
            ExpertActivation::Relu2 => return None,
        };
        let Self { layout, limit, alpha, up_offset, .. } = *self;
        Some(gated_activation::Params {
            activation,
            layout,
            limit,
            alpha,
            up_offset,
            quantize: None,
        })
    }

    /// The rows of `w1` for each channel of an expert.
    pub fn projections(&self) -> usize {
        if self.activation == ExpertActivation::Relu2 { 1 } else { 2 }
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.tiles.map(Tiles::validated).transpose()?;
        self.a_format.require_partner("quant", self.quant.format().unwrap_or_default())?;
        if let Some(gating) = self.gating() {
            return gating.validate();
        }
        for (name, is_default) in [
            ("layout", self.layout == Layout::Halves),
            ("limit", self.limit.is_none()),
            ("alpha", self.alpha == 1.0),
            ("up_offset", self.up_offset == 0.0),
        ] {
            require!(is_default, "`{name}` is set, but the `activation` relu2 has no gate");
        }
        Ok(())
    }
}
