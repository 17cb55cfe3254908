//! The operations on tensors, one module each, and the list of all operations.
//!
//! A module starts with the operation's formula, and implements [`Op`](crate::Op). Its `Problem` is a
//! validated call, which back ends share with the reference. The maths stays private.

mod activation;
pub mod attention;
pub mod block_quantize;
pub mod cache_write;
pub mod cast;
pub mod descales;
pub mod fp8;
pub mod gated_activation;
pub mod inkling_prep;
pub mod linear;
pub mod merge;
pub mod moe;
pub mod nm_sparsify;
mod norm;
pub mod nvfp4_qdq;
pub mod pages;
pub(crate) mod product;
pub mod recurrent;
pub mod rms_norm;
pub mod rope;
pub mod rope_frequencies;
pub mod sparse;
pub mod turboquant;
pub mod weight_dequantize;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Operation, planners};

/// Every operation, in the order of the manifest.
pub(crate) static ALL: &[Operation] = &[
    Operation::of::<attention::Attention>(),
    Operation::of::<merge::MergeAttentionStates>(),
    Operation::of::<cache_write::KvCacheWrite>(),
    Operation::of::<inkling_prep::InklingQkvPrep>(),
    Operation::of::<cast::Cast>(),
    Operation::of::<nvfp4_qdq::Nvfp4Qdq>(),
    Operation::of::<nm_sparsify::NmSparsify>(),
    Operation::of::<sparse::attention::SparseAttention>(),
    Operation::of::<sparse::cache::MlaCacheEncode>(),
    Operation::of::<sparse::cache::MlaCacheDecode>(),
    Operation::of::<sparse::indexer::IndexerLogits>(),
    Operation::of::<sparse::indexer::IndexerLogitsPaged>(),
    Operation::of::<sparse::topk::Topk>(),
    Operation::of::<sparse::topk::IndexerTopk>(),
    Operation::of::<sparse::slots::IndexToSlot>(),
    Operation::of::<sparse::pool::SoftmaxPool>(),
    Operation::of::<sparse::kpool_expand::KpoolExpand>(),
    Operation::of::<sparse::kpool_select::KpoolSelect>(),
    Operation::planner::<planners::sparse::lowering::LowerSparseConfig>(),
    Operation::planner::<planners::sparse::backend::SparseBackend>(),
    Operation::planner::<planners::sparse::split::SplitPlan>(),
    Operation::planner::<planners::sparse::split::ScratchPlan>(),
    Operation::planner::<planners::sparse::split::ScratchEnvelope>(),
    Operation::planner::<planners::sparse::schedule::IndexerSchedule>(),
    Operation::planner::<planners::sparse::page_bytes::PageBytes>(),
    Operation::of::<turboquant::encode::TurboquantEncode>(),
    Operation::of::<turboquant::decode::TurboquantDecode>(),
    Operation::of::<turboquant::attention::TurboquantAttention>(),
    Operation::planner::<planners::kv_cache::unify::Unify>(),
    Operation::planner::<planners::kv_cache::align::Align>(),
    Operation::planner::<planners::kv_cache::pool::PlanKvCache>(),
    Operation::of::<fp8::quantize::Fp8Quantize>(),
    Operation::of::<fp8::gemm::Fp8BlockGemm>(),
    Operation::planner::<planners::select_kernel::SelectKernel>(),
    Operation::of::<moe::route::MoeRoute>(),
    Operation::of::<moe::align::MoeAlign>(),
    Operation::of::<moe::fused::FusedMoe>(),
    Operation::planner::<planners::moe::config::MoeConfig>(),
    Operation::of::<rope::Rope>(),
    Operation::of::<rope_frequencies::RopeFrequencies>(),
    Operation::of::<rms_norm::RmsNorm>(),
    Operation::of::<gated_activation::GatedActivation>(),
    Operation::of::<linear::Linear>(),
    Operation::of::<weight_dequantize::WeightDequantize>(),
    Operation::of::<block_quantize::BlockQuantize>(),
    Operation::of::<recurrent::delta::GatedDeltaRule>(),
    Operation::of::<recurrent::conv::CausalConv1d>(),
    Operation::of::<recurrent::scan::SelectiveScan>(),
];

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
