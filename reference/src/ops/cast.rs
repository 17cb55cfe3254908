//! `cast`: converts between f32 and the codes of a small format.
//!
//! Encoding rounds once, to nearest with ties to even. Decoding is exact.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::Binder;
use crate::error::require;
use crate::params::required;
use crate::probe::Probe;
use crate::{
    Approximation, Confusion, DType, Expected, Format, Op, Output, Result, Rule, Scope, Tensor,
    Work,
};

pub struct Cast;

impl Op for Cast {
    const NAME: &str = "cast";
    const INPUTS: &[&str] = &["x", "codes"];
    const OUTPUTS: &[&str] = &["codes", "y"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, _: &Scope) -> Result<Vec<Expected>> {
        let Problem { format, input, settings } = problem;
        let encodes = settings.direction == Direction::Encode;
        let rule = if encodes { Rule::Codes(*format) } else { Rule::Exact };
        let code = |code: Option<u16>| code.map_or(f64::NAN, f64::from);
        let convert = |x: f64| match (encodes, settings.saturate) {
            (true, false) => code(format.encode(x)),
            (true, true) => code(format.encode_saturating(x)),
            (false, _) => format.decode(x as u16),
        };
        let converted = input.to_vec().into_iter().map(convert);
        Ok(vec![Expected::whole(&problem.output(), rule, converted)?])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        vec![problem.output()]
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let format = required("format", settings.format)?;
        let (name, dtype) = match settings.direction {
            Direction::Encode => ("x", DType::F32),
            Direction::Decode => ("codes", code_type(format)),
        };
        binder.allow_only(&[name])?;
        let input = binder.any_shape(name, &[dtype])?;
        if format == Format::E2M1 {
            for (at, x) in input.to_vec().into_iter().enumerate() {
                let held = if name == "x" { !x.is_nan() } else { x < 16.0 };
                require!(
                    held,
                    "`{name}`{:?} is {x}, which e2m1 cannot hold",
                    input.view.index_of(at)
                );
            }
        }
        Ok(Problem { settings, format, input })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Required. The format of the codes.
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
    pub settings: Params,
    pub format: Format,
    /// `x` or `codes`.
    pub input: Tensor<'a>,
}

/// The type in which a format's codes are stored.
pub fn code_type(format: Format) -> DType {
    if format.codes() > 256 { DType::U16 } else { DType::U8 }
}

impl<'a> Problem<'a> {
    pub fn output(&self) -> Output {
        match self.settings.direction {
            Direction::Encode => Output::exact("codes", code_type(self.format), self.input.shape()),
            Direction::Decode => Output::exact("y", DType::F32, self.input.shape()),
        }
    }
}

const CONFUSIONS: &[Confusion] = &[
    Confusion::new("always-saturates", "clamps to the finite range unasked", |call| {
        call.set("saturate", true)
    }),
    Confusion::new("never-saturates", "ignores `saturate`", |call| call.set("saturate", false)),
];
