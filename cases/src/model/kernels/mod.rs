//! Lists each kernel of a prefill and a decode step, and derives the cases that judge it.
//!
//! A config does not say which modules a layer has, so that is known only for some model types. The
//! other types get their attention and recurrent layers, and one entry that names what is left.

mod attention;
mod experts;
mod feed_forward;
mod latent;
mod list;
mod lister;
mod norms;
mod products;
mod recurrent;
mod rotary;
#[cfg(test)]
mod tests;

use anyhow::Result;

use super::Kind;
use super::config::Config;
use super::layers::Layer;
pub use list::{Kernel, KernelList};
pub use lister::Derived;
use lister::{Entry, Lister};
use norms::Norm;
use products::Role;

/// The types whose modules are known. A test compares each with transformers.
const KNOWN_TYPES: &str = "deepseek_v3 deepseek_v32 deepseek_v4 gemma gemma2 gemma3 gemma4 glm4_moe \
    glm5_next glm_moe_dsa gpt_oss inkling llama llama4 ministral mistral mixtral nemotron_h qwen2 \
    qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next";
const NO_OPERATION: &str = "no operation describes it";

/// The list, and the geometries that it needs beside those of `kinds`. Their names begin with `model`.
pub fn derive(
    config: &Config,
    model: &str,
    kinds: &[Kind],
    ranks: usize,
) -> (KernelList, Vec<Derived>) {
    let model_type = config.model_type.clone();
    let config = &mut config.clone();
    // Inkling's own configs name only the type of the composite model.
    if config.is_of("inkling_mm_model") {
        "inkling".clone_into(&mut config.model_type);
    }
    let mut lister = Lister::new(config, model, ranks);
    let is_known = config.is_of(KNOWN_TYPES);
    let numbered = kinds.iter().flat_map(|kind| kind.numbers.iter().map(move |at| (*at, kind)));
    let mut layers = Vec::from_iter(numbered);
    layers.sort_by_key(|(at, _)| *at);
    for (at, kind) in &layers {
        lister.enter(config.of_layer(*at), Some(*at));
        lister.own_kernels(kind);
        if is_known {
            lister.modules_of_layer(kind);
        }
    }

    lister.enter(config.clone(), None);
    if is_known {
        lister.part("final norm and LM head", Lister::head);
    } else {
        let why = format!("the modules of the model type {:?} are not known", config.model_type);
        lister.not_covered(Entry::new("projections, norms, RoPE, activations and experts"), &why);
    }
    lister.rest();
    lister.finish(model_type)
}

impl Lister<'_> {
    /// What surrounds the attention or the recurrence of a layer.
    fn modules_of_layer(&mut self, kind: &Kind) {
        self.part("norms of the hidden state", Self::hidden_norms);
        let name = "projections and norms of attention";
        match &kind.layer {
            Layer::Attention(_) | Layer::Latent(_) if self.config.is_of("deepseek_v4") => {
                self.part(name, |lister| lister.compressed_attention(&kind.layer));
            }
            Layer::Attention(geometry) => self.part(name, |lister| lister.attention(geometry)),
            Layer::Latent(latent) => self.part(name, |lister| lister.latent_attention(latent)),
            Layer::Recurrent(layer) => {
                self.part("projections and norm of a recurrent layer", |it| it.recurrent(layer));
            }
            Layer::Selective(..) | Layer::Other(_) => {}
        }
        // Each of Nemotron's layers does only one thing.
        if !self.config.is_of("nemotron_h") || kind.is_feed_forward() {
            self.part("MLP or experts", |lister| lister.feed_forward(kind));
        }
    }

    fn head(&mut self) -> Result<()> {
        let hidden = self.hidden()?;
        let module = if self.config.is_of("nemotron_h") { "norm_f" } else { "norm" };
        self.norm("final norm", &[module], Norm::of_rows(hidden).after_residual(&self.config))?;
        let rows = self.config.required(&["vocab_size"])?.div_ceil(self.ranks);
        self.product("LM head", &[("lm_head", rows)], hidden, Role::Head, false);
        Ok(())
    }

    /// What runs in a step, and has no operation in any model.
    fn rest(&mut self) {
        let config = self.config.clone();
        let in_root = |keys: &[&str]| {
            keys.iter().any(|key| config.root.get(*key).is_some_and(|value| !value.is_null()))
        };
        let is_used = |keys: &[&str]| config.size(keys).is_ok_and(|size| size.is_some());
        let draft_keys = ["num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers"];
        let parts = [
            ("embeddings", true),
            ("elementwise sums, scales and gates", true),
            ("hyper-connections", is_used(&["hc_mult"])),
            ("soft cap of the logits", config.has("final_logit_softcapping")),
            ("sampling", true),
            ("collectives", self.ranks > 1),
            ("multi-token prediction", is_used(&draft_keys) || in_root(&["mtp_config"])),
            ("vision tower", in_root(&["vision_config"])),
            ("attention within images", config.is("use_bidirectional_attention", "vision")),
            ("audio tower", in_root(&["audio_config"])),
            ("rotations before quantizing", self.quantization.has_rotations),
        ];
        for (name, _) in parts.into_iter().filter(|(_, is_present)| *is_present) {
            self.not_covered(Entry::new(name), "no cases are derived for it");
        }
    }
}
