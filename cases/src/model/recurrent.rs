//! The recurrent layers of a model: Gated DeltaNet, KDA and Mamba-2.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::config::Config;
use super::types::is_among;

/// The families with a bounded gate have this bound, unless their config says otherwise.
const USUAL_LOWER_BOUND: f64 = -5.0;

/// Serializes as the keys of a geometry.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Recurrent {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub conv_width: usize,
    #[serde(flatten)]
    rule: Rule,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
enum Rule {
    Delta { channel_gates: bool, params: Gates },
    Scan { bias: bool, skip: &'static str, params: Steps },
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct Gates {
    qk_l2norm: bool,
    beta_sigmoid: bool,
    beta_scale: f64,
    gate: &'static str,
    gate_lower_bound: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct Steps {
    dt_softplus: bool,
}

pub fn is_recurrent(kind: &str) -> bool {
    kind.contains("linear") || kind.contains("mamba")
}

impl Recurrent {
    pub fn read(config: &Config) -> Result<Self> {
        let size = |keys: &[&str]| config.required(keys);
        if config.has("linear_num_value_heads") {
            Ok(Self {
                key_heads: size(&["linear_num_key_heads"])?,
                value_heads: size(&["linear_num_value_heads"])?,
                key_size: size(&["linear_key_head_dim"])?,
                value_size: size(&["linear_value_head_dim"])?,
                conv_width: size(&["linear_conv_kernel_dim"])?,
                rule: delta_rule(config, false)?,
            })
        } else if config.has("linear_attn_config.num_heads") || config.has("linear_num_heads") {
            let heads = size(&["linear_attn_config.num_heads", "linear_num_heads"])?;
            let width = size(&["linear_attn_config.head_dim", "linear_head_dim"])?;
            let taps = ["linear_attn_config.short_conv_kernel_size", "linear_conv_kernel_dim"];
            Ok(Self {
                key_heads: heads,
                value_heads: heads,
                key_size: width,
                value_size: width,
                conv_width: size(&taps)?,
                rule: delta_rule(config, true)?,
            })
        } else {
            Ok(Self {
                value_heads: size(&["mamba_num_heads", "mamba_n_heads"])?,
                value_size: size(&["mamba_head_dim", "mamba_d_head"])?,
                key_heads: size(&["n_groups", "mamba_n_groups"])?,
                key_size: size(&["ssm_state_size", "mamba_d_state"])?,
                conv_width: size(&["conv_kernel", "mamba_d_conv"])?,
                rule: Rule::Scan {
                    bias: true,
                    skip: "per_head",
                    params: Steps { dt_softplus: true },
                },
            })
        }
    }

    pub fn shard(self, ranks: usize) -> Result<Self> {
        let Self { key_heads, value_heads, .. } = self;
        let keys = if self.is_scan() { "groups" } else { "key heads" };
        ensure!(
            key_heads.is_multiple_of(ranks),
            "--tp {ranks} does not divide the {key_heads} {keys} of the state"
        );
        ensure!(
            value_heads.is_multiple_of(key_heads),
            "the state's {value_heads} heads are no multiple of its {key_heads} {keys}"
        );
        Ok(Self { key_heads: key_heads / ranks, value_heads: value_heads / ranks, ..self })
    }

    /// The convolution takes the queries, the keys and the values.
    pub fn channels(&self) -> usize {
        let of_keys = self.key_heads.saturating_mul(2 * self.key_size);
        of_keys.saturating_add(self.value_heads.saturating_mul(self.value_size))
    }

    pub fn label(&self) -> &'static str {
        match self.rule {
            Rule::Delta { channel_gates: false, .. } => "gdn",
            Rule::Delta { .. } => "kda",
            Rule::Scan { .. } => "mamba",
        }
    }

    pub fn is_scan(&self) -> bool {
        matches!(self.rule, Rule::Scan { .. })
    }

    pub fn op(&self) -> &'static str {
        if self.is_scan() { "selective_scan" } else { "gated_delta_rule" }
    }

    pub fn describe(&self) -> String {
        let Self { key_heads, value_heads, key_size, value_size, conv_width, .. } = self;
        let gate = match &self.rule {
            Rule::Delta { params, .. } => format!(", {} gate", params.gate),
            Rule::Scan { .. } => String::new(),
        };
        format!(
            "{key_heads}K/{value_heads}V heads of {key_size} x {value_size}{gate}, \
             convolution of {conv_width} taps"
        )
    }

    pub fn keys(&self) -> Result<toml::Table> {
        let mut keys = toml::Table::try_from(self)?;
        keys.insert("in_features".into(), i64::try_from(self.channels())?.into());
        Ok(keys)
    }

    /// Tiers, and ids without their geometry.
    pub fn ids(&self) -> Vec<(&'static str, String)> {
        let op = self.op();
        [
            ("smoke", op, "{chunk-70of99/bf16/judge16,decode-2x9/bf16/pooled}/normal"),
            ("smoke", "causal_conv1d", "short-runs/bf16/with-silu/pooled/nan/normal"),
            ("full", op, "{equal-1x3of9/bf16/speculative,decode-3x9/bf16/pooled/holes/nan}/normal"),
            ("full", op, "chunk-140of200/{bf16,f16}/judge16/{strong,still}"),
            (
                "full",
                "causal_conv1d",
                "{decode-5x9/bf16/pooled,ragged-drafts/bf16/speculative}/with-silu/normal",
            ),
            ("stress", op, "prefill-2048/bf16/judge16/normal"),
        ]
        .map(|(tier, op, id)| (tier, format!("{op} {id}")))
        .into()
    }
}

fn delta_rule(config: &Config, channel_gates: bool) -> Result<Rule> {
    let is_bounded = is_among(&config.model_type, "bailing_hybrid glm5_next");
    let is_safe = config.flag("linear_attn_config.safe_gate")?.unwrap_or(true);
    let keys = ["linear_attn_config.gate_lower_bound", "linear_lower_bound", "kda_lower_bound"];
    let bound = config.typed(&keys)?.or((is_bounded && is_safe).then_some(USUAL_LOWER_BOUND));
    let gate_lower_bound = bound.filter(|_| !config.is("kda_safe_gate", false));
    ensure!(gate_lower_bound.is_none_or(|bound| bound < 0.0), "the gate's bound is not negative");
    let is_doubled = config.flag("linear_allow_neg_eigval")?;
    let is_doubled = is_doubled.unwrap_or(config.model_type == "olmo_hybrid");
    let params = Gates {
        qk_l2norm: true,
        beta_sigmoid: true,
        beta_scale: if is_doubled { 2.0 } else { 1.0 },
        gate: if gate_lower_bound.is_some() { "bounded" } else { "softplus" },
        gate_lower_bound,
    };
    Ok(Rule::Delta { channel_gates, params })
}
