//! The cases of `cast`: every code, or every rounding boundary.

use anyhow::{Context, Result};
use kernproof_reference::DType;
use kernproof_reference::call::Call;
use kernproof_reference::ops::cast::{self, Direction, Params};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::Footprint;
use crate::recipe::{Link, Recipe};
use crate::shrink::Change;
use crate::step::Step;
use crate::values::rounding_edges;

/// The format alone decides the input, so there are no knobs.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Cast {}

impl Recipe for Cast {
    type Op = cast::Cast;
    const DESIGNS: &[Design] = &[Design::Edges];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let (name, dtype, values) = input(&builder.step)?;
        builder.generate(name, dtype, &[values.len()], |_, _, row| row.copy_from_slice(&values))?;
        builder.call(&[name])
    }

    fn cost(&self, _: &Step) -> Cost {
        Cost::default()
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let (name, dtype, values) = input(step)?;
        let output = if dtype == DType::F32 { DType::U8 } else { DType::F32 };
        Ok(Footprint::new(step).input(name, dtype, &[values.len()]).output(
            "y",
            output,
            &[values.len()],
        ))
    }

    fn smaller(&self) -> Vec<Change> {
        Vec::new()
    }
}

/// The name, the type and the values of the input.
fn input(step: &Step) -> Result<(&'static str, DType, Vec<f64>)> {
    let params: Params = step.params()?;
    let format = params.format.context("parameter `format` is missing")?;
    Ok(match params.direction {
        Direction::Decode => (
            "codes",
            cast::code_type(format),
            (0..format.codes()).map(|code| code as f64).collect(),
        ),
        Direction::Encode => {
            let nan = format.layout().nan_code.map(|_| f32::NAN);
            (
                "x",
                DType::F32,
                rounding_edges(format).into_iter().chain(nan).map(f64::from).collect(),
            )
        }
    })
}
