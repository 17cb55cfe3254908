//! Inputs of `cast`: every code, or every rounding boundary.

use anyhow::{Context, Result};
use kernproof_reference::ops::cast::{self, Direction};
use kernproof_reference::{DType, Operation, typed};
use serde_json::Value;

use super::Scene;
use crate::design::rounding_edges;

pub fn inputs(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let params = scene.settings.params_of(Operation::named("cast")?);
    let settings: cast::Settings = typed::decode(Value::Object(params))?;
    let format = settings.format.context("parameter `format` is missing")?;
    let (name, dtype, values): (_, _, Vec<f64>) = match settings.direction {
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
    };
    Ok(vec![
        scene.generate(name, dtype, &[values.len()], |_, _, row| row.copy_from_slice(&values))?,
    ])
}
