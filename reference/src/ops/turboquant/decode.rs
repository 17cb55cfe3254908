//! `turboquant_decode`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::codec::{length, rotate};
use super::{KEYS_AS_E4B15, KEYS_AS_E4M3, NORM_UNCORRECTED};
use crate::bind::Binder;
use crate::expected::Budget;
use crate::operation::{parse_params, required, to_params};
use crate::precision::{ROUNDING_RMS, U32, running_sum_error};
use crate::turboquant::{Fields, KeyFormat, Preset, Slot};
use crate::{
    DType, Element, Expected, Inputs, Operation, Output, Params, Result, Rule, Scope, Tensor,
};

pub(crate) const OPERATION: Operation = Operation {
    name: "turboquant_decode",
    inputs: &["slots"],
    outputs: &["key", "value", "key_rotated"],
    signature: |params, inputs| {
        let problem = Problem::bind(params, inputs)?;
        Ok((to_params(&problem.settings), problem.outputs()))
    },
    expect: |params, inputs, scope| Problem::bind(params, inputs)?.expect(scope),
    confusions: &[KEYS_AS_E4M3, KEYS_AS_E4B15, NORM_UNCORRECTED],
    ..Operation::with_settings::<Settings>()
};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Required.
    pub preset: Option<Preset>,
    /// Required. D.
    pub head_size: Option<usize>,
    /// The flavour of FP8 keys.
    pub key_fp8_format: KeyFormat,
}

pub struct Problem<'a> {
    pub settings: Settings,
    pub slot: Slot,
    pub slots: Tensor<'a>,
}

impl<'a> Problem<'a> {
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let settings: Settings = parse_params(params)?;
        let slot = Slot::new(
            settings.preset,
            settings.key_fp8_format,
            required("head_size", settings.head_size)?,
        )?;
        let mut binder = Binder::new(inputs, OPERATION.inputs)?;
        binder.define("S", slot.bytes(), "`preset` and `head_size`");
        Ok(Self {
            settings,
            slot,
            slots: binder.required("slots", &[DType::U8], &["T", "H", "S"])?,
        })
    }

    fn outputs(&self) -> Vec<Output> {
        let (shape, rotates) = (
            [self.slots.shape()[0], self.slots.shape()[1], self.slot.width],
            self.slot.has_codebook(),
        );
        let output = |name, exact| Output { exact, ..Output::float(name, DType::F16, &shape) };
        let rotated = rotates.then(|| output("key_rotated", false).optional());
        [output("key", !rotates), output("value", true)].into_iter().chain(rotated).collect()
    }

    fn expect(&self, scope: &Scope) -> Result<Vec<Expected>> {
        let output = |output: &Output| {
            let rule = if output.exact {
                Rule::Values
            } else {
                Rule::independent(self.slots.view.rows() * self.slot.width)
            };
            Expected::all_rows(output, rule, |row, elements| {
                let fields = self.slot.unpack(&Vec::from_iter(
                    self.slots.row(row).into_iter().map(|byte| byte as u8),
                ));
                elements.copy_from_slice(&self.row(output, &fields, scope));
                Ok(())
            })
        };
        self.outputs().iter().map(output).collect()
    }

    fn row(&self, output: &Output, fields: &Fields, scope: &Scope) -> Vec<Element> {
        let mut x = match output.name {
            "value" => fields.value().collect(),
            _ => self.slot.stored_key(fields, scope.confusion != Some(NORM_UNCORRECTED.name)),
        };
        if output.exact {
            return x.into_iter().map(|x| Element::exact(DType::F16.round(x))).collect();
        }
        let (mut relative, mut mixed) = (running_sum_error(x.len()) + 8.0 * U32, Budget::default());
        if output.name == "key" {
            // A kernel may round the rotated key and the matrix before it multiplies them.
            let stored = scope.precision.intermediates.unwrap_or(DType::F16);
            let (roundoff, width) = (stored.roundoff().max(8.0 * U32), (x.len() as f64).sqrt());
            let typical = (length(&x) / width).max(stored.least_normal());
            // The few different centroids round alike, so the errors may add up in any one channel.
            mixed = Budget {
                bound: 4.0 * roundoff * typical,
                variance: (ROUNDING_RMS * 2.0 * roundoff * typical).powi(2),
            };
            relative += 2.0 * roundoff;
            rotate(&mut x);
        }
        x.into_iter()
            .map(|x| (mixed + Budget::systematic(relative * x.abs())).finish(x, DType::F16))
            .collect()
    }
}
