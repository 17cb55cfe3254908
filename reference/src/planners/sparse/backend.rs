//! `sparse_backend`: which implementation TensorRT-LLM takes for an algorithm.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::lowering::Algorithm;
use crate::Result;
use crate::error::refuse;
use crate::params::required;
use crate::planners::Planner;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SparseBackend {
    /// Required. The sparse algorithm, which cannot be `auto`.
    algorithm: Option<Algorithm>,
    /// The family of attention back ends.
    attention_backend: Family,
    /// The compute capability, as 10·major + minor. Required for `csa2`.
    sm: Option<u32>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Family {
    #[default]
    Trtllm,
    Vanilla,
    Flashinfer,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct ChosenBackend {
    backend: &'static str,
}

impl Planner for SparseBackend {
    const NAME: &str = "sparse_backend";

    type Answer = ChosenBackend;

    fn answer(&self) -> Result<ChosenBackend> {
        let backend = match (required("algorithm", self.algorithm)?, self.attention_backend) {
            (Algorithm::GlmKpool, Family::Trtllm) => "GlmKpoolSparseAttention",
            (Algorithm::Dsa, Family::Trtllm) => "DSATrtllmAttention",
            (Algorithm::Dsa, Family::Vanilla) => "DSAVanillaAttention",
            (Algorithm::DeepseekV4, Family::Trtllm) => "DeepseekV4TrtllmAttention",
            (Algorithm::Csa2, Family::Trtllm) => match required("sm", self.sm)? {
                90 => "flash_mla",
                100..=109 => "trtllm",
                120 | 121 => "flashinfer",
                sm => refuse!("`sm` is {sm}; csa2 runs on 90, 100 to 109, 120 and 121"),
            },
            (algorithm, family) => {
                refuse!(
                    "`attention_backend` {} does not serve `algorithm` {}",
                    json!(family),
                    json!(algorithm)
                )
            }
        };
        Ok(ChosenBackend { backend })
    }
}
