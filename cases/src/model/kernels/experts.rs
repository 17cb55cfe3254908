//! The router and the experts of a layer, the shared ones included.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::json;

use super::feed_forward::{Activation, FeedForward, activation, block};
use super::lister::{Cases, Entry, Lister};
use super::norms::Norm;
use super::products::{Role, packed_keys, scale_rounding};
use crate::model::quantization::{Format, Fp8, Packed, Scaling};
use crate::segment::merge;

/// These choose by a score plus a bias, and compute their logits in f32.
const BIASED_ROUTERS: &str =
    "deepseek_v3 deepseek_v32 deepseek_v4 glm4_moe glm5_next glm_moe_dsa inkling nemotron_h";
/// These renormalize the chosen weights, whatever `norm_topk_prob` says.
const ALWAYS_RENORMALIZED: &str = "deepseek_v4 gemma4 gpt_oss inkling mixtral qwen3_5_moe";
/// Their checkpoints hold gates and ups in alternate rows.
const INTERLEAVED: &str = "gpt_oss inkling";

/// Experts of one size, on one rank.
#[derive(Clone, Copy)]
struct Experts {
    count: usize,
    top_k: usize,
    hidden: usize,
    width: usize,
}

impl Lister<'_> {
    pub fn mixture(&mut self, placed: FeedForward) -> Result<()> {
        let config = self.config.clone();
        let size = |keys: &[&str]| config.required(&[config.first_given(keys)]);
        let count = size(&["n_routed_experts", "num_local_experts", "num_experts"])?;
        let top_k = size(&["num_experts_per_tok", "top_k_experts"])?;
        ensure!(top_k <= count, "each token takes {top_k} of only {count} experts");
        // Inkling's own configs mean an expert's width by `intermediate_size`.
        let has_own_key =
            config.has("moe_intermediate_size") && !config.has("dense_intermediate_size");
        let width =
            size(&[if has_own_key { "moe_intermediate_size" } else { "intermediate_size" }])?;
        self.part("routing", |lister| lister.router(count, top_k, placed));

        let (hidden, block) = (self.hidden()?, block(&config));
        let latent = config.size(&["moe_latent_size"])?;
        if let Some(latent) = latent {
            let has_bias = config.is("mlp_bias", true);
            let [into, back] = ["fc1", "fc2"].map(|one| format!("{block}.{one}_latent_proj"));
            self.product(
                "projection to the experts",
                &[(&into, latent)],
                hidden,
                Role::Input,
                has_bias,
            );
            self.product(
                "projection from the experts",
                &[(&back, hidden)],
                latent,
                Role::Input,
                has_bias,
            );
        }
        let experts = Experts { count, top_k, hidden: latent.unwrap_or(hidden), width };
        let module =
            if config.is_of("gemma4") { "experts".to_owned() } else { format!("{block}.experts") };
        self.experts("experts", &module, experts);
        self.part("shared experts", |lister| lister.shared_experts(experts));
        Ok(())
    }

    fn router(&mut self, count: usize, top_k: usize, placed: FeedForward) -> Result<()> {
        let config = self.config.clone();
        let (hidden, is_biased) = (self.hidden()?, config.is_of(BIASED_ROUTERS));
        let shared =
            config.size(&["n_shared_experts"])?.filter(|_| config.is_of("inkling")).unwrap_or(0);
        let module = match config.model_type.as_str() {
            "gemma4" => "router.proj".to_owned(),
            "gpt_oss" | "llama4" => format!("{}.router", block(&config)),
            _ => format!("{}.gate", block(&config)),
        };
        if config.is_of("gemma4") {
            self.norm("router norm", &["router.norm"], Norm::of_rows(hidden).without_weight())?;
        }
        let role = if is_biased { Role::Wide } else { Role::Float };
        self.product(
            "router projection",
            &[(&module, count + shared)],
            hidden,
            role,
            config.is_of("gpt_oss"),
        );

        let usual = match config.model_type.as_str() {
            "deepseek_v4" => "sqrtsoftplus",
            "llama4" => "sigmoid",
            _ if is_biased => "sigmoid",
            _ => "softmax",
        };
        let scoring =
            config.typed(&["scoring_func", "gate_activation"])?.unwrap_or(usual.to_owned());
        let is_known = ["softmax", "sigmoid", "sqrtsoftplus"].contains(&scoring.as_str());
        ensure!(is_known, "no operation describes the `scoring_func` {scoring:?}");
        let is_usual = !config.has("topk_method") || config.is("topk_method", "noaux_tc");
        ensure!(is_usual, "`topk_method` is understood only if it is \"noaux_tc\"");
        let renormalizes = config.is_of(ALWAYS_RENORMALIZED) || config.is("norm_topk_prob", true);
        let scale = config
            .number("routed_scaling_factor")?
            .or(config.number("route_scale")?)
            .unwrap_or(1.0);
        let mut params = json!({
            "num_experts": count, "top_k": top_k, "scoring": scoring, "renormalize": renormalizes,
            "routed_scale": scale, "num_shared": shared,
        });
        let mut words = format!("top {top_k} of {count}, {scoring}");
        if let Some(groups) = config.size(&["n_group"])?.filter(|groups| *groups > 1) {
            let best = config.required(&["topk_group"])?;
            let fits =
                count.is_multiple_of(groups) && best <= groups && top_k <= count / groups * best;
            ensure!(fits, "`n_group` {groups} and `topk_group` {best} do not fit the experts");
            merge(&mut params, json!({"num_groups": groups, "topk_groups": best}));
            words += &format!(", best {best} of {groups} groups");
        }
        let is_hashed = placed == FeedForward::Hashed;
        let has_bias = is_biased && !is_hashed && !config.is("use_gate_bias", false);
        let features = [(is_hashed, "hashed"), (has_bias, "bias"), (renormalizes, "renormalized")];
        features
            .iter()
            .filter(|(is_on, _)| *is_on)
            .for_each(|(_, word)| words += &format!(", {word}"));
        if scale != 1.0 {
            words += &format!(", times {scale}");
        }
        let keys = json!({
            "dtype": if is_biased { "f32" } else { self.dtype }, "bias": has_bias, "hashed": is_hashed,
            "expert_scale": config.is_of("gemma4"), "params": params,
        });
        let cases =
            Cases::new("moe_route", keys, "tokens-33/normal", "{tokens-1/normal,tokens-300/tied}");
        self.judged(Entry::new("routing").sized(words), Ok(cases));

        let keys = json!({"params": {"num_experts": count, "top_k": top_k}});
        let cases = Cases::new(
            "moe_align",
            keys,
            "tokens-2/block16/normal",
            "tokens-300/block{16,64}/normal",
        );
        self.judged(
            Entry::new("sorting by expert").sized(format!("top {top_k} of {count}")),
            Ok(cases),
        );
        Ok(())
    }

    fn shared_experts(&mut self, routed: Experts) -> Result<()> {
        let (config, name) = (self.config.clone(), "shared expert");
        let count = config.size(&["n_shared_experts"])?;
        match (config.model_type.as_str(), count) {
            ("llama4", _) => self.mlp(name, "feed_forward.shared_expert", routed.width),
            ("deepseek_v4", _) => self.mlp(name, "mlp.shared_experts", routed.width),
            ("nemotron_h", _) => {
                let width = config.required(&["moe_shared_expert_intermediate_size"])?;
                self.mlp(name, "mixer.shared_experts", width)
            }
            ("qwen2_moe" | "qwen3_5_moe" | "qwen3_next", _) => {
                let gate = [("mlp.shared_expert_gate", 1)];
                self.product("shared expert gate", &gate, routed.hidden, Role::Float, false);
                self.mlp(
                    name,
                    "mlp.shared_expert",
                    config.required(&["shared_expert_intermediate_size"])?,
                )
            }
            // The router weighs these, as it does the others.
            ("inkling", Some(count)) => {
                self.experts(
                    "shared experts",
                    "mlp.shared_experts",
                    Experts { count, top_k: count, ..routed },
                );
                Ok(())
            }
            (_, Some(count)) => self.mlp(name, "mlp.shared_experts", count * routed.width),
            (_, None) => Ok(()),
        }
    }

    /// The width of `experts` is that of all ranks together.
    fn experts(&mut self, name: &str, module: &str, experts: Experts) {
        let entry = Entry::new(name).of(&[module]);
        let formats = self.quantization.of_experts(self.layer, module, experts.count);
        for format in formats {
            let listed = format.map_err(|why| anyhow!("{why}")).and_then(|format| {
                let (words, cases) = self.expert_cases(&format, experts)?;
                self.judged(entry.clone().sized(words), Ok(cases));
                self.unpacking(&format);
                Ok(())
            });
            if let Err(why) = listed {
                self.not_covered(entry.clone(), &format!("{why:#}"));
            }
        }
    }

    fn expert_cases(&self, format: &Format, experts: Experts) -> Result<(String, Cases)> {
        let (config, Experts { count, top_k, hidden, .. }) = (&self.config, experts);
        ensure!(!config.is_of("llama4"), "no operation applies the routing weights to the input");
        let mut width = self.share(experts.width, "channels of an expert")?;
        // Engines pad a rank's part of MXFP4 experts. This is the least that they add.
        if let Format::Packed(Packed { weights: "mxfp4", group: Some(block), .. }) = format {
            width = width.next_multiple_of(*block);
        }
        self.require_whole_blocks(format, hidden, false)?;
        self.require_whole_blocks(format, width, true).context("an expert's down projection")?;

        let Activation { params, words, .. } = activation(config)?;
        let has_bias = config.is_of("gpt_oss");
        let mut keys = json!({
            "dtype": self.dtype, "in_features": hidden, "out_features": width, "bias": has_bias, "params": params,
        });
        let layout = if config.is_of(INTERLEAVED) { "interleaved" } else { "halves" };
        merge(
            &mut keys,
            json!({"params": {"num_experts": count, "top_k": top_k, "layout": layout}}),
        );
        let quantizes = match format {
            Format::Float => false,
            Format::Fp8(Fp8 { activations: Some(Scaling::Tensor | Scaling::Static), .. }) => {
                bail!("no operation describes experts with one FP8 scale for all tokens")
            }
            Format::Fp8(Fp8 { activations: Some(_), has_pow2_scales: true, .. }) => {
                bail!(
                    "no operation describes experts that scale their activations by powers of two"
                )
            }
            Format::Fp8(Fp8 { cells, activations, .. }) => {
                let quant = if activations.is_some() { "fp8_w8a8" } else { "fp8_w8a16" };
                let block = cells.shape([hidden.max(2 * width), hidden.max(width)]);
                merge(&mut keys, json!({"params": {"quant": quant, "block_shape": block}}));
                activations.is_some()
            }
            Format::Packed(packed) => {
                merge(&mut keys, packed_keys(packed, "quant"));
                merge(&mut keys, scale_rounding(packed));
                keys["params"]["a_format"] = packed.activations.into();
                packed.activations != "float"
            }
        };
        // Only the experts in use are built, so a prefill sends all of its tokens to the same ones.
        let decode = if keys["params"]["limit"].is_null() { "normal" } else { "wide" };
        let prefill = if quantizes { "spikes" } else { "normal" };
        let ids =
            [format!("tokens-1/{decode}"), format!("tokens-33/same-experts/judge4/{prefill}")];
        let bias = if has_bias { ", bias" } else { "" };
        let format = format.describe(self.dtype);
        let words = format!("top {top_k} of {count}, {hidden} x {width}, {format}, {words}{bias}");
        Ok((words, Cases::new("fused_moe", keys, &ids[0], &ids[1])))
    }
}
