//! A recipe for each operation, and what several recipes share.
//!
//! To add an operation, implement [`Recipe`](crate::recipe::Recipe) in a module here, and register it
//! below. Its suite in `suites/` is found without being listed.

mod attention;
mod attention_block;
mod attention_layer;
mod block_quantize;
mod cache_write;
mod cast;
mod descales;
mod designer;
mod experts;
mod formats;
mod fp8;
mod gated_activation;
mod inkling_prep;
mod kv_cache;
mod linear;
mod masks;
mod merge;
mod moe;
mod one_hot;
mod page_pool;
mod planners;
mod quantize;
mod recurrent;
mod rms_norm;
mod rope;
mod rope_frequencies;
mod sparse;
mod turboquant;
mod weights;

use std::sync::LazyLock;

use anyhow::{Context, Result};
use kernproof_reference::Operation;

use crate::recipe::{AnyPipeline, AnyRecipe};

pub fn recipes() -> &'static [AnyRecipe] {
    static RECIPES: LazyLock<Vec<AnyRecipe>> = LazyLock::new(|| {
        vec![
            AnyRecipe::of::<attention::Attention>(),
            AnyRecipe::of::<merge::Merge>(),
            AnyRecipe::of::<cache_write::CacheWrite>(),
            AnyRecipe::of::<inkling_prep::InklingPrep>(),
            AnyRecipe::of::<cast::Cast>(),
            AnyRecipe::of::<quantize::Nvfp4Qdq>(),
            AnyRecipe::of::<quantize::NmSparsify>(),
            AnyRecipe::of::<sparse::attention::SparseAttention>(),
            AnyRecipe::of::<sparse::codec::Encode>(),
            AnyRecipe::of::<sparse::codec::Decode>(),
            AnyRecipe::of::<sparse::indexer::Logits>(),
            AnyRecipe::of::<sparse::indexer::PagedLogits>(),
            AnyRecipe::of::<sparse::topk::Topk>(),
            AnyRecipe::of::<sparse::indexer::IndexerTopk>(),
            AnyRecipe::of::<sparse::slots::IndexToSlot>(),
            AnyRecipe::of::<sparse::pool::SoftmaxPool>(),
            AnyRecipe::of::<sparse::slots::KpoolExpand>(),
            AnyRecipe::of::<sparse::indexer::KpoolSelect>(),
            AnyRecipe::of::<turboquant::codec::Encode>(),
            AnyRecipe::of::<turboquant::codec::Decode>(),
            AnyRecipe::of::<turboquant::attention::Attention>(),
            AnyRecipe::of::<fp8::Quantize>(),
            AnyRecipe::of::<fp8::Gemm>(),
            AnyRecipe::of::<moe::Route>(),
            AnyRecipe::of::<moe::Align>(),
            AnyRecipe::of::<experts::Fused>(),
            AnyRecipe::of::<rope::Rope>(),
            AnyRecipe::of::<rope_frequencies::RopeFrequencies>(),
            AnyRecipe::of::<rms_norm::RmsNorm>(),
            AnyRecipe::of::<gated_activation::GatedActivation>(),
            AnyRecipe::of::<linear::Linear>(),
            AnyRecipe::of::<linear::Dequantize>(),
            AnyRecipe::of::<block_quantize::BlockQuantize>(),
            AnyRecipe::of::<recurrent::delta::Delta>(),
            AnyRecipe::of::<recurrent::conv::Conv>(),
            AnyRecipe::of::<recurrent::scan::Scan>(),
            planners::of_params("lower_sparse_config"),
            planners::of_params("sparse_backend"),
            planners::of_params("split_plan"),
            planners::of_params("scratch_plan"),
            planners::of_params("scratch_envelope"),
            planners::with_page_size("indexer_schedule"),
            planners::with_page_size("mla_page_bytes"),
            planners::of_params("unify_page_sizes"),
            planners::of_params("align_hybrid_block_size"),
            planners::of_params("plan_kv_cache"),
            planners::with_head_size("select_kernel"),
            planners::of_params("moe_config"),
        ]
    });
    &RECIPES
}

pub fn pipelines() -> &'static [AnyPipeline] {
    static PIPELINES: LazyLock<Vec<AnyPipeline>> = LazyLock::new(|| {
        vec![
            AnyPipeline::of::<sparse::layer::WholeLayer>(),
            AnyPipeline::of::<turboquant::hybrid::Hybrid>(),
            AnyPipeline::of::<turboquant::hybrid::WholeHybrid>(),
            AnyPipeline::of::<attention_block::AttentionBlock>(),
        ]
    });
    &PIPELINES
}

pub fn recipe(op: &str) -> Result<&'static AnyRecipe> {
    let op = Operation::named(op)?.name();
    let found = recipes().iter().find(|recipe| recipe.name() == op);
    found.with_context(|| format!("{op} has no recipe in `cases/src/ops`"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::description::common_knobs;
    use crate::recipe::Link;

    #[test]
    fn every_operation_has_one_recipe() {
        for op in Operation::all() {
            recipe(op.name()).unwrap();
        }
        assert_eq!(recipes().len(), Operation::all().len());
    }

    #[test]
    fn knobs_are_documented_and_leave_the_common_names_alone() {
        for recipe in recipes() {
            for (key, knob) in recipe.knobs.own() {
                let name = format!("`{key}` of {}", recipe.name());
                assert!(knob.schema["description"].is_string(), "{name} has no doc comment");
                assert!(common_knobs().get(key).is_none(), "{name} is a common key");
            }
        }
    }

    #[test]
    fn links_and_tags_name_keys_that_exist() {
        for recipe in recipes() {
            for Link::Size { param, knob } | Link::Default { param, knob } in recipe.links {
                assert!(recipe.param_defaults.contains_key(*param), "{}: {param}", recipe.name());
                let found = recipe.knobs.get(knob).or(common_knobs().get(knob));
                assert!(found.is_some(), "{}: {knob}", recipe.name());
            }
            for (_, key) in recipe.tags {
                assert!(recipe.default_of(key).is_some(), "{}: {key}", recipe.name());
            }
            let has_pool = recipe.knobs.get(page_pool::HUGE_OFFSETS.1).is_some();
            assert_eq!(
                has_pool,
                recipe.tags.contains(&page_pool::HUGE_OFFSETS),
                "{}",
                recipe.name()
            );
        }
    }
}
