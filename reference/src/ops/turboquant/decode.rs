//! `turboquant_decode`: unpacks slots into keys and values.
//!
//! ```text
//! value       = code · step + minimum
//! key_rotated = norm · centroids[codes] / |centroids[codes]|
//! key         = hadamard(key_rotated), or the FP8 key itself
//! ```

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::codec::{length, rotate};
use super::confusions;
use crate::approx::{Approx, Budget, sum_error};
use crate::bind::Binder;
use crate::params::required;
use crate::precision::{ROUNDING_RMS, U32};
use crate::probe::Probe;
use crate::turboquant::{Fields, KeyFormat, Preset, Slot};
use crate::{
    Approximation, Confusion, DType, Element, Expected, Op, Output, Precision, Result, Rule, Scope,
    Tensor, Work,
};

pub struct TurboquantDecode;

impl Op for TurboquantDecode {
    const NAME: &str = "turboquant_decode";
    const INPUTS: &[&str] = &["slots"];
    const OUTPUTS: &[&str] = &["key", "value", "key_rotated"];
    const CONFUSIONS: &[Confusion] = confusions::OF_DECODE;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        let output = |output: &Output| {
            let rule = if output.exact {
                Rule::Values
            } else {
                Rule::independent(problem.slots.view.rows() * problem.slot.width)
            };
            Expected::all_rows(output, rule, |row, elements| {
                let fields = problem.slot.unpack(&Vec::from_iter(
                    problem.slots.row(row).into_iter().map(|byte| byte as u8),
                ));
                elements.copy_from_slice(&decode(&problem.slot, &fields, output, &scope.precision));
                Ok(())
            })
        };
        Self::outputs(problem).iter().map(output).collect()
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        let shape = [problem.slots.shape()[0], problem.slots.shape()[1], problem.slot.width];
        let rotates = problem.slot.has_codebook();
        let output = |name, exact| Output { exact, ..Output::float(name, DType::F16, &shape) };
        let rotated = rotates.then(|| output("key_rotated", false).optional());
        [output("key", !rotates), output("value", true)].into_iter().chain(rotated).collect()
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let slot = Slot::new(
            settings.preset,
            settings.key_fp8_format,
            required("head_size", settings.head_size)?,
        )?;
        binder.define("S", slot.bytes(), "`preset` and `head_size`");
        Ok(Problem {
            settings,
            slot,
            slots: binder.required("slots", &[DType::U8], &["T", "H", "S"])?,
        })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Required. The bits of a key and of a value.
    pub preset: Option<Preset>,
    /// Required. The channels of a key, and of a value.
    pub head_size: Option<usize>,
    /// The flavour of FP8 keys.
    pub key_fp8_format: KeyFormat,
}

pub struct Problem<'a> {
    pub settings: Params,
    pub slot: Slot,
    pub slots: Tensor<'a>,
}

/// One slot's row of an output.
fn decode(slot: &Slot, fields: &Fields, output: &Output, precision: &Precision) -> Vec<Element> {
    let mut x = match output.name {
        "value" => fields.value().collect(),
        _ => slot.stored_key(fields),
    };
    if output.exact {
        return x.into_iter().map(|x| Element::exact(DType::F16.round(x))).collect();
    }
    let mut error = KeyError::of_norm_correction(x.len());
    if output.name == "key" {
        error.add_rotation(&x, precision);
        rotate(&mut x);
    }
    x.into_iter().map(|x| Approx::new(x, error.of(x)).finish(DType::F16)).collect()
}

/// A kernel's error in a codebook key.
struct KeyError {
    /// The part that is a share of each channel's own value.
    relative: f64,
    /// The part that is the same in every channel.
    mixed: Budget,
}

impl KeyError {
    fn of_norm_correction(width: usize) -> Self {
        Self { relative: sum_error::running(width) + 8.0 * U32, mixed: Budget::default() }
    }

    /// A kernel may round the rotated key and the matrix before it multiplies them.
    fn add_rotation(&mut self, rotated: &[f64], precision: &Precision) {
        let stored = precision.intermediates.unwrap_or(DType::F16);
        let roundoff = stored.roundoff().max(8.0 * U32);
        let typical = (length(rotated) / (rotated.len() as f64).sqrt()).max(stored.least_normal());
        // The few different centroids round alike, so the errors may add up in any one channel.
        self.mixed = Budget {
            bound: 4.0 * roundoff * typical,
            variance: (ROUNDING_RMS * 2.0 * roundoff * typical).powi(2),
        };
        self.relative += 2.0 * roundoff;
    }

    fn of(&self, x: f64) -> Budget {
        self.mixed + Budget::systematic(self.relative * x.abs())
    }
}
