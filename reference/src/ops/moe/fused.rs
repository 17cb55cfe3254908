//! `fused_moe`: each token through its experts' gated layers, weighted and summed.
//!
//! ```text
//! gate, up = round(w1[e] · x + w1_bias[e])
//! h        = round(round(act(min(gate, limit))) · (clamp(up, -limit, limit) + up_offset))
//! y        = Σ_e round(topk_weight · (w2[e] · h + w2_bias[e]))
//! ```
//!
//! `round` is to the type of `x`. With `fp8_w8a8` or an `a_format`, `x` and `h` are quantized before
//! their products. With `relu2` there is no up projection, and h = round(max(gate, 0)²).

pub use super::params::{ExpertActivation, Params, Quant};
use super::{confusions, experts};
use crate::bind::{Binder, FLOAT, INT};
use crate::error::{refuse, require};
use crate::ops::fp8::product::{Arithmetic, Weights};
use crate::ops::gated_activation::Layout;
use crate::probe::Probe;
use crate::weights::quantizer::Quantizer;
use crate::weights::{ActivationFormat, Description, Matrix, Packing, TensorNames};
use crate::{
    Addition, Approximation, Confusion, DType, Expected, Op, Output, Result, Scope, Tensor, Work,
};

pub struct FusedMoe;

impl Op for FusedMoe {
    const NAME: &str = "fused_moe";
    const INPUTS: &[&str] = &[
        "x",
        "w1",
        "w2",
        "w1_scale",
        "w2_scale",
        "w1_bias",
        "w2_bias",
        "topk_weights",
        "topk_ids",
        "w1_zero",
        "w2_zero",
        "w1_group",
        "w2_group",
        "w1_global",
        "w2_global",
        "x_global_inv",
        "h_global_inv",
    ];
    const OUTPUTS: &[&str] = &["y"];
    const CONFUSIONS: &[Confusion] = confusions::ALL;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = Some(super::probes::probe);
    const ADDITIONS: &[Addition] = &[
        Addition::of_values("quant", &["none", "fp8_w8a8", "fp8_w8a16"]),
        Addition {
            inputs: &["x_global_inv", "h_global_inv"],
            ..Addition::of_params(&["a_format"])
        },
        Addition::of_params(&["activation"]),
        Addition::of_params(&["layout"]),
        Addition::of_params(&["limit"]),
        Addition::of_params(&["alpha"]),
        Addition::of_params(&["up_offset"]),
    ];

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        Ok(vec![experts::expect(problem, scope, &experts::Steps::of(problem))?])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        vec![problem.output()]
    }

    fn work(problem: &Problem) -> Work {
        let choices = problem.choices(&Vec::from_iter(0..problem.tokens));
        let chosen: usize = choices.iter().map(Vec::len).sum();
        let used = choices.iter().filter(|choices| !choices.is_empty()).count();
        let weights =
            Vec::from_iter(Self::INPUTS.iter().copied().filter(|name| name.starts_with('w')));
        Work::products(problem.multiply_adds_of(chosen), problem.settings.quantizes_activations())
            .using(&weights, used, problem.experts)
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        settings.validate()?;
        let x = binder.required("x", FLOAT, &["M", "H"])?;
        let w1_rows = if settings.projections() == 1 { "N" } else { "2N" };
        let [w1, w2] = match settings.quant.format() {
            Some(_) => bind_formats(&settings, w1_rows, binder)?,
            None => bind_floats(&settings, x.dtype(), w1_rows, binder)?,
        };
        let experts = binder.width("E")?;
        let biases = [
            binder.optional("w1_bias", FLOAT, &["E", w1_rows])?,
            binder.optional("w2_bias", FLOAT, &["E", "H"])?,
        ];
        let mut quantizer = |name: &str| {
            let global_inv = binder.optional(name, &[DType::F32], &["1"])?;
            let own =
                Quantizer::new(settings.a_format, settings.scale_rounding, (name, global_inv))?;
            Ok((settings.a_format != ActivationFormat::Float).then_some(own))
        };
        let quantizers = [quantizer("x_global_inv")?, quantizer("h_global_inv")?];
        let topk_weights = binder.required("topk_weights", FLOAT, &["M", "top_k"])?;
        let topk_ids = binder.required("topk_ids", INT, &["M", "top_k"])?;
        let ids = topk_ids.to_vec();
        if let Some(at) = ids.iter().position(|id| !(-1.0..experts as f64).contains(id)) {
            refuse!(
                "`topk_ids`{:?} is {}; there are {experts} experts, and -1 stands for none",
                topk_ids.view.index_of(at),
                ids[at]
            );
        }
        Ok(Problem {
            settings,
            x,
            w1,
            w2,
            biases,
            quantizers,
            topk_weights,
            topk_ids,
            tokens: binder.size("M"),
            top_k: binder.width("top_k")?,
            experts,
        })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

/// Weights that are floats, or FP8 with block scales.
fn bind_floats<'a>(
    settings: &Params,
    dtype: DType,
    w1_rows: &'static str,
    binder: &mut Binder<'a, '_>,
) -> Result<[ExpertWeights<'a>; 2]> {
    let (stored, arithmetic) = match settings.quant {
        Quant::Fp8W8a8 => (DType::E4M3, Arithmetic::W8a8),
        Quant::Fp8W8a16 if dtype == DType::F32 => {
            refuse!("`x` is f32; `fp8_w8a16` needs bf16 or f16")
        }
        Quant::Fp8W8a16 => (DType::E4M3, Arithmetic::W8a16(dtype)),
        _ => (dtype, Arithmetic::Unquantized),
    };
    let w2 = binder.required("w2", &[stored], &["E", "H", "N"])?;
    binder.width("E")?;
    binder.width("H")?;
    binder.define("2N", 2 * binder.width("N")?, "`w2`");
    let w1 = binder.required("w1", &[stored], &["E", w1_rows, "H"])?;
    let weights = |names: TensorNames, w| {
        let scale =
            stored.is_fp8().then(|| binder.any_shape(names.scale, &[DType::F32])).transpose()?;
        require!(
            scale.is_some() || binder.get(names.scale).is_none(),
            "`{}` is given, but `quant` is none",
            names.scale
        );
        for name in [names.zero, names.group, names.global] {
            require!(
                binder.get(name).is_none(),
                "`{name}` is given, but this `quant` does not use it"
            );
        }
        Weights::new(names.codes, w, scale, settings.block_shape, arithmetic)
            .map(ExpertWeights::Floats)
    };
    Ok([weights(TensorNames::W1, w1)?, weights(TensorNames::W2, w2)?])
}

/// Weights in one of the formats of `linear`.
fn bind_formats<'a>(
    settings: &Params,
    w1_rows: &'static str,
    binder: &mut Binder<'a, '_>,
) -> Result<[ExpertWeights<'a>; 2]> {
    let matrix = |names| {
        let (format, group_size) =
            (settings.quant.format().unwrap_or_default(), settings.group_size);
        Description { names, format, group_size, packing: Packing::Plain, has_experts: true }
            .bind(binder)
    };
    let (w1, w2) = (matrix(TensorNames::W1)?, matrix(TensorNames::W2)?);
    binder.define("2N", 2 * w2.depth, "`w2`");
    for (name, axes, matrix) in [("`w2`", ["H", "N"], w2), ("`w1`", [w1_rows, "H"], w1)] {
        binder.agree("E", matrix.experts, name)?;
        binder.agree(axes[0], matrix.rows, name)?;
        binder.agree(axes[1], matrix.depth, name)?;
    }
    Ok([w1, w2].map(ExpertWeights::Formatted))
}

/// One of the two matrices of every expert.
#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "a call has only two")]
pub enum ExpertWeights<'a> {
    /// Floats, or FP8 with block scales.
    Floats(Weights<'a>),
    Formatted(Matrix<'a>),
}

impl ExpertWeights<'_> {
    pub fn rows(&self) -> usize {
        match self {
            Self::Floats(weights) => weights.rows(),
            Self::Formatted(matrix) => matrix.rows,
        }
    }

    pub fn depth(&self) -> usize {
        match self {
            Self::Floats(weights) => weights.depth(),
            Self::Formatted(matrix) => matrix.depth,
        }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub x: Tensor<'a>,
    pub w1: ExpertWeights<'a>,
    pub w2: ExpertWeights<'a>,
    /// The biases of the first and the second product.
    pub biases: [Option<Tensor<'a>>; 2],
    /// With an `a_format`, the quantizers of x and of h.
    pub quantizers: [Option<Quantizer>; 2],
    pub topk_weights: Tensor<'a>,
    pub topk_ids: Tensor<'a>,
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
}

impl<'a> Problem<'a> {
    /// For each expert, its choices among these tokens: a place in `tokens`, and one in `topk_ids`.
    pub fn choices(&self, tokens: &[usize]) -> Vec<Vec<(usize, usize)>> {
        let mut choices = vec![Vec::new(); self.experts];
        for (place, token) in tokens.iter().enumerate() {
            for (slot, id) in
                (token * self.top_k..).zip(self.topk_ids.row(*token)).filter(|(_, id)| *id >= 0.0)
            {
                choices[id as usize].push((place, slot));
            }
        }
        choices
    }

    /// The rows of `w1` that hold a channel's gate and its up projection. With `relu2` they are one row.
    pub fn rows_of_channel(&self, channel: usize) -> [usize; 2] {
        match self.settings.layout {
            Layout::Halves => [channel, self.w1.rows() - self.w2.depth() + channel],
            Layout::Interleaved => [2 * channel, 2 * channel + 1],
        }
    }

    /// The most terms that this number of tokens can take.
    pub fn multiply_adds(&self, tokens: usize) -> f64 {
        self.multiply_adds_of(tokens * self.top_k)
    }

    /// The terms of both products for this number of choices of an expert.
    fn multiply_adds_of(&self, choices: usize) -> f64 {
        choices as f64 * (self.w2.rows() * (self.w1.rows() + self.w2.depth())) as f64
    }

    pub(super) fn output(&self) -> Output {
        Output::float("y", self.x.dtype(), self.x.shape()).along(&["token", "channel"])
    }
}
