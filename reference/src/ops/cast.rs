//! `cast`: between f32 and the codes of a small format.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::Binder;
use crate::confusion::Confusion;
use crate::error::require;
use crate::operation::{parse_params, required, to_params};
use crate::{DType, Expected, Format, Inputs, Operation, Output, Params, Result, Rule, Tensor};

pub(crate) const OPERATION: Operation = Operation {
    name: "cast",
    inputs: &["x", "codes"],
    outputs: &["codes", "y"],
    signature: |params, inputs| {
        let problem = Problem::bind(params, inputs)?;
        Ok((to_params(&problem.settings), vec![problem.output()]))
    },
    expect: |params, inputs, _| Ok(vec![Problem::bind(params, inputs)?.expect()?]),
    confusions: &[
        Confusion {
            name: "always-saturates",
            explanation: "clamps to the finite range unasked",
            misread: |call| call.set("saturate", true),
        },
        Confusion {
            name: "never-saturates",
            explanation: "ignores `saturate`",
            misread: |call| call.set("saturate", false),
        },
    ],
    ..Operation::with_settings::<Settings>()
};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Required.
    pub format: Option<Format>,
    /// From `x` to `codes`, or from `codes` to `y`.
    pub direction: Direction,
    /// Clamps to the finite range first.
    pub saturate: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    #[default]
    Encode,
    Decode,
}

pub struct Problem<'a> {
    pub settings: Settings,
    pub format: Format,
    /// `x` or `codes`.
    pub input: Tensor<'a>,
}

/// The type in which a format's codes are stored.
pub fn code_type(format: Format) -> DType {
    if format.codes() > 256 { DType::U16 } else { DType::U8 }
}

impl<'a> Problem<'a> {
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let settings: Settings = parse_params(params)?;
        let format = required("format", settings.format)?;
        let (name, dtype) = match settings.direction {
            Direction::Encode => ("x", DType::F32),
            Direction::Decode => ("codes", code_type(format)),
        };
        let input = Binder::new(inputs, &[name])?.any_shape(name, &[dtype])?;
        if format == Format::E2M1 {
            for (at, x) in input.to_vec().into_iter().enumerate() {
                let held = if name == "x" { !x.is_nan() } else { x < 16.0 };
                require!(held, "`{name}`{:?} is {x}, which e2m1 lacks", input.view.index_of(at));
            }
        }
        Ok(Self { settings, format, input })
    }

    pub fn output(&self) -> Output {
        match self.settings.direction {
            Direction::Encode => Output::exact("codes", code_type(self.format), self.input.shape()),
            Direction::Decode => Output::exact("y", DType::F32, self.input.shape()),
        }
    }

    fn expect(&self) -> Result<Expected> {
        let Self { format, input, settings } = self;
        let encodes = settings.direction == Direction::Encode;
        let rule = if encodes { Rule::Codes(*format) } else { Rule::Exact };
        let code = |code: Option<u16>| code.map_or(f64::NAN, f64::from);
        let convert = |x: f64| match (encodes, settings.saturate) {
            (true, false) => code(format.encode(x)),
            (true, true) => code(format.encode_saturating(x)),
            (false, _) => format.decode(x as u16),
        };
        Expected::whole(&self.output(), rule, input.to_vec().into_iter().map(convert))
    }
}
