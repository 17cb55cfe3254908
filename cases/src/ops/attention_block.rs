//! A whole attention layer, step by step: norms, RoPE, the cache write and attention. Each step gets
//! what the kernel itself left.

use anyhow::Result;
use kernproof_reference::call::Call;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::attention::Attention;
use super::attention_layer::AttentionLayer;
use super::masks::Pattern;
use crate::builder::{InputBuilder, Name, Tensors};
use crate::common::Common;
use crate::description::Description;
use crate::recipe::Pipeline;
use crate::step::Step;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AttentionBlock {
    /// The steps are the norms of each head, `rope_frequencies`, `rope`, `kv_cache_write` and `attention`.
    attention_block: bool,
    /// Q and K are normalised after they are rotated, as in Llama 4, and not before.
    late_norm: bool,
    /// V is normalised too, without a weight, as in Gemma 4.
    v_norm: bool,
}

/// A step, and the tensor that it replaces if it is a norm.
type Stage = (Step, Option<Name>);

impl Pipeline for AttentionBlock {
    const SWITCH: &str = "attention_block";
    const READS_PARAMS_OF: &[&str] = &[];

    fn operations(_: &Common) -> Vec<&'static str> {
        vec!["rms_norm", "rope_frequencies", "rope", "kv_cache_write", "attention"]
    }

    fn steps(&self, description: &Description) -> Result<Vec<Step>> {
        Ok(self.stages(description)?.into_iter().map(|(step, _)| step).collect())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let description = builder.step.description.clone();
        add_depths_of_draft(builder, &description)?;
        let mut calls = Vec::new();
        for (step, normalised) in self.stages(&description)? {
            let Some(name) = normalised else {
                calls.extend(builder.add_step(step)?);
                continue;
            };
            let given = builder.tensors.remove(name).map(|view| ("x", view));
            let mut own = builder.nested(builder.random.named(name), Tensors::new(given, None));
            calls.extend(own.add_step(step)?);
            let y = own.tensors["y"].clone();
            builder.tensors.insert(name, y);
        }
        Ok(calls)
    }
}

impl AttentionBlock {
    fn stages(&self, description: &Description) -> Result<Vec<Stage>> {
        let layer: AttentionLayer = Step::new("attention", description)?.knobs()?;
        let norm = |name: Name, heads: usize| -> Result<Stage> {
            let mut changes =
                vec![("in_features", json!(layer.head_size)), ("norm_heads", json!(heads))];
            changes.extend((name == "v").then(|| ("norm_weight", json!("none"))));
            Ok((Step::new("rms_norm", &description.with(&changes)?)?, Some(name)))
        };
        let mut norms = vec![norm("q", layer.q_heads)?, norm("k", layer.kv_heads)?];
        norms.extend(self.v_norm.then(|| norm("v", layer.kv_heads)).transpose()?);

        let from_frequencies = description.with(&[("frequencies", json!(true))])?;
        let plain = |op: &str| anyhow::Ok((Step::new(op, &from_frequencies)?, None));
        let rotation = vec![plain("rope_frequencies")?, plain("rope")?];
        let first = if self.late_norm { [rotation, norms] } else { [norms, rotation] };
        Ok([first.concat(), vec![plain("kv_cache_write")?, plain("attention")?]].concat())
    }
}

/// The position of a token in a draft tree follows from its depth, not from its slot.
fn add_depths_of_draft(builder: &mut InputBuilder, description: &Description) -> Result<()> {
    let masks = Step::new("attention", description)?.knobs::<Attention>()?.masks;
    if masks.mask == Pattern::Tree {
        builder.require_queries_among_keys()?;
        let position = |row: &crate::batch::Row| {
            let lengths = builder.lengths[row.sequence];
            (lengths.k - lengths.q + masks.tree(builder, row.sequence).path(row.token).count() - 1)
                as f64
        };
        let positions = Vec::from_iter(builder.rows()?.iter().map(position));
        builder.indices("positions", &[positions.len()], &positions)?;
    }
    Ok(())
}
