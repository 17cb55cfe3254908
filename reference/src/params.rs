//! Converts and checks the parameters of a call.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::require;
use crate::{Error, Result, typed};

/// Parameters by name. One that is left out has its default.
pub type Params = serde_json::Map<String, Value>;

pub(crate) fn parse_params<T: DeserializeOwned>(params: &Params) -> Result<T> {
    typed::decode(params).map_err(|cause| Error::new(format!("parameters: {cause}")))
}

pub(crate) fn to_params(params: &impl Serialize) -> Params {
    match serde_json::to_value(params) {
        Ok(Value::Object(params)) => params,
        _ => unreachable!("parameters are structs of JSON values"),
    }
}

/// Refuses a call that leaves out a parameter without a default.
pub(crate) fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::new(format!("parameter `{name}` is missing")))
}

/// Refuses a parameter outside its limits.
pub(crate) fn within<T: PartialOrd + Display>(
    name: &str,
    value: T,
    limits: RangeInclusive<T>,
) -> Result<T> {
    let (least, most) = (limits.start(), limits.end());
    require!(limits.contains(&value), "`{name}` is {value}; the limits are {least} and {most}");
    Ok(value)
}

/// Refuses a parameter that is not finite as an f32, which is how kernels receive it.
pub(crate) fn require_finite(name: &str, value: f64) -> Result<()> {
    require!((value as f32).is_finite(), "`{name}` is {value:e}, which is not finite in f32");
    Ok(())
}

/// Refuses a parameter that is not positive as an f32.
pub(crate) fn require_positive(name: &str, value: f64) -> Result<()> {
    require!(value as f32 > 0.0, "`{name}` is {value:e}; it must be positive");
    require_finite(name, value)
}
