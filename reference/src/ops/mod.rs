//! One module per operation. Each `Problem` is a validated call, which back ends share with the
//! reference; the maths stays private.

pub mod attention;
pub mod cache_write;
pub mod cast;
pub mod fp8;
pub mod inkling_prep;
pub mod kv_plan;
pub mod merge;
pub mod moe;
pub mod nm_sparsify;
mod norm;
pub mod nvfp4_qdq;
pub mod pages;
pub(crate) mod select_kernel;
pub mod sparse;
pub mod turboquant;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The base of the logarithm in an LSE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "serde_json::Value")]
#[schemars(!try_from)]
pub enum LseBase {
    #[default]
    #[serde(rename = "e")]
    E,
    #[serde(rename = "2")]
    Two,
}

impl LseBase {
    /// The natural logarithm of the base.
    pub fn ln(self) -> f64 {
        match self {
            Self::E => 1.0,
            Self::Two => std::f64::consts::LN_2,
        }
    }
}

impl TryFrom<serde_json::Value> for LseBase {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        match value.as_str() {
            Some("e") => Ok(Self::E),
            Some("2") => Ok(Self::Two),
            _ => Err(format!("expected the string \"e\" or \"2\", found {value}")),
        }
    }
}
