//! `weight_dequantize`: the values of a matrix of weights, from the tensors of a checkpoint.
//!
//! Each step of a format's formula is one f32 operation, and the result is rounded to `out_dtype`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::{Binder, FLOAT};
use crate::error::require;
use crate::params::required;
use crate::probe::Probe;
use crate::weights::confusions::{TakesWeights, misread, with_weight_confusions};
use crate::weights::{DEFAULT_GROUP_SIZE, Description, Matrix, Packing, TensorNames, WeightFormat};
use crate::{
    Approximation, Confusion, DType, Element, Expected, Op, Output, Result, Rule, Scope, Work,
};

pub struct WeightDequantize;

impl Op for WeightDequantize {
    const NAME: &str = "weight_dequantize";
    const INPUTS: &[&str] = &["w", "w_scale", "w_zero", "w_group", "w_global"];
    const OUTPUTS: &[&str] = &["y"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, _: &Scope) -> Result<Vec<Expected>> {
        let w = &problem.w;
        let y = Expected::all_rows(&problem.output(), Rule::Values, |number, elements| {
            let row = w.row(0, number)?;
            let mut values = vec![0.0; w.depth];
            // Only the global scale and the last step have results that f32 may not hold.
            row.fill(&mut values, |code, own| {
                let scale = if w.divides_by_global() {
                    own.scale / row.global
                } else {
                    own.scale * row.global
                };
                DType::F32.round((code - own.zero) * DType::F32.round(scale) - own.minimum)
            });
            for (element, value) in elements.iter_mut().zip(values) {
                *element = Element::exact(problem.settings.out_dtype.round(value));
            }
            Ok(())
        })?;
        Ok(vec![y])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        vec![problem.output()]
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let Params { format, group_size, packing, out_dtype } = settings;
        require!(
            FLOAT.contains(&out_dtype),
            "`out_dtype` is {out_dtype}; expected bf16, f16 or f32"
        );
        let format = required("format", format)?;
        let w =
            Description { names: TensorNames::W, format, group_size, packing, has_experts: false }
                .bind(binder)?;
        w.require_rows()?;
        Ok(Problem { settings, w })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// How the weights are stored. Required.
    pub format: Option<WeightFormat>,
    /// The columns that share a scale in `int4` and `int8`. -1 is a whole row.
    pub group_size: i64,
    /// Whose checkpoints the tensors come from. `plain` is what `linear` takes.
    pub packing: Packing,
    /// bf16, f16 or f32.
    pub out_dtype: DType,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            format: None,
            group_size: DEFAULT_GROUP_SIZE,
            packing: Packing::Plain,
            out_dtype: DType::F32,
        }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub w: Matrix<'a>,
}

impl Problem<'_> {
    fn output(&self) -> Output {
        Output::exact("y", self.settings.out_dtype, &[self.w.rows, self.w.depth])
            .along(&["row", "column"])
    }
}

impl TakesWeights for WeightDequantize {
    fn matrices<'a, 'b>(problem: &'b mut Self::Problem<'a>) -> Vec<&'b mut Matrix<'a>> {
        vec![&mut problem.w]
    }
}

const CONFUSIONS: &[Confusion] = with_weight_confusions![
    WeightDequantize;
    Confusion::computed(
        "awq-order-ignored",
        "takes the fields of an AWQ word for rows in rising order",
        |call, scope| {
            misread::<WeightDequantize>(call, scope, |w| {
                w.zero.iter_mut().for_each(|zero| zero.fields.has_awq_order = false);
                std::mem::take(&mut w.codes.fields.has_awq_order).then_some(())
            })
        },
    ),
];
