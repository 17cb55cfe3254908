//! RoPE, and the frequencies of its table.

use anyhow::{Context, Result, bail, ensure};
use kernproof_reference::{Inputs, Memory, Operation, Params, typed};
use serde_json::{Value, json};

use super::lister::{Cases, Entry, Lister};
use crate::model::config::Config;
use crate::model::types::is_among;

const FREQUENCIES: &str = "rope_frequencies";
const CONTEXT: &str = "original_max_position_embeddings";
const TYPES: &str = "default linear llama3 yarn proportional";
/// The keys of `rope_parameters` that `rope_frequencies` takes.
const KEYS: &str = "attention_factor beta_fast beta_slow factor high_freq_factor low_freq_factor mscale \
    mscale_all_dim original_max_position_embeddings partial_rotary_factor rope_theta rope_type truncate";
const USUAL_THETA: f64 = 10_000.0;
const GEMMA3_GLOBAL_THETA: f64 = 1_000_000.0;
const QWEN35_SECTIONS: [usize; 3] = [11, 11, 10];

/// The heads that are rotated, on one rank.
#[derive(Clone, Copy, Default)]
pub struct Rotation {
    pub q_heads: usize,
    /// It is 0 if there are only queries.
    pub kv_heads: usize,
    pub head_size: usize,
    /// The first rotated channel and their number, if `partial_rotary_factor` does not say it.
    pub channels: Option<[usize; 2]>,
    pub is_interleaved: bool,
    pub is_inverse: bool,
    /// The layer has only a window. Some models give such layers frequencies of their own.
    pub is_local: bool,
}

impl Lister<'_> {
    pub fn rope(&mut self, name: &str, rotation: Rotation) {
        self.part(name, |lister| lister.rotate(name, rotation));
    }

    fn rotate(&mut self, name: &str, rotation: Rotation) -> Result<()> {
        let Rotation { q_heads, kv_heads, head_size, channels, is_inverse, .. } = rotation;
        let mut scaling = parameters(&self.config, rotation.is_local)?;
        let sections = scaling.remove("mrope_section");
        scaling.remove("mrope_interleaved");
        if channels.is_some() {
            scaling.remove("partial_rotary_factor");
        }
        let number = |key: &str| scaling.get(key).and_then(Value::as_f64);
        let theta = number("rope_theta").context("`rope_theta` is missing, or no number")?;
        let share =
            number("partial_rotary_factor").filter(|_| scaling["rope_type"] != "proportional");
        let share = share.unwrap_or(1.0);
        ensure!(share > 0.0 && share <= 1.0, "`partial_rotary_factor` is {share}");
        let [first, width] = channels.unwrap_or([0, (head_size as f64 * share) as usize]);
        ensure!(width > 0 && width.is_multiple_of(2), "{width} channels cannot turn in pairs");

        let style = if rotation.is_interleaved { "interleaved" } else { "neox" };
        let mut params = json!({"style": style, "rotary_offset": first, "inverse": is_inverse});
        let keys = if kv_heads > 0 { format!("/{kv_heads}K") } else { String::new() };
        let last = first + width.max(1) - 1;
        let mut words = format!("{q_heads}Q{keys} x {head_size}, channels {first}-{last}, {style}");
        if self.config.is_of("qwen3_5 qwen3_5_moe") {
            let sections = sections.unwrap_or(json!(QWEN35_SECTIONS));
            let pairs: [u16; 3] = typed::decode(&sections).context("`mrope_section`")?;
            let sum: usize = pairs.map(usize::from).iter().sum();
            ensure!(2 * sum == width, "`mrope_section` has {sum} pairs for {width} channels");
            params["mrope_section"] = sections;
            params["mrope_interleaved"] = true.into();
            words += ", M-RoPE";
        }
        let keys = json!({
            "dtype": self.dtype, "q_heads": q_heads, "kv_heads": kv_heads.max(1), "q_only": kv_heads == 0,
            "head_size": head_size, "rotary_size": width, "theta": theta, "params": params,
        });
        let cases = Cases::new("rope", keys, "mixed-short/normal", "decode-9from8190/normal");
        self.judged(Entry::new(name).sized(format!("{words}, theta {theta}")), Ok(cases));

        let kind = scaling["rope_type"].as_str().unwrap_or_default();
        let words = format!("{} pairs, {}, theta {theta}", width / 2, kind.escape_debug());
        let head_size = if channels.is_some() { width } else { head_size };
        self.judged(Entry::new("RoPE frequencies").sized(words), frequencies(scaling, head_size));
        Ok(())
    }
}

fn frequencies(scaling: Params, head_size: usize) -> Result<Cases> {
    let kind = &scaling["rope_type"];
    let is_known = kind.as_str().is_some_and(|kind| is_among(kind, TYPES));
    ensure!(is_known, "no operation describes the `rope_type` {kind}");
    if let Some(key) = scaling.keys().find(|key| !is_among(key, KEYS)) {
        bail!("the key {key:?} of `rope_parameters` is not understood");
    }
    let mut params = scaling.clone();
    params.insert("head_dim".into(), head_size.into());
    Operation::named(FREQUENCIES)?.outputs(&params, &Inputs::new(&Memory::default(), [])?)?;
    let smoke = format!("head{head_size}/normal");
    Ok(Cases::new(FREQUENCIES, json!({"params": scaling}), &smoke, ""))
}

/// A layer's `rope_parameters`, as transformers 5 would save them. There is always a `rope_type`.
fn parameters(config: &Config, is_local: bool) -> Result<Params> {
    let is_v4 = config.is_of("deepseek_v4");
    let names = if is_v4 { ["compress", "main"] } else { ["full_attention", "sliding_attention"] };
    let of_kind = format!("rope_parameters.{}", names[usize::from(is_local)]);
    let is_by_kind = config.has(&of_kind);
    let mut own: Params =
        config.typed(&[&of_kind, "rope_scaling", "rope_parameters"])?.unwrap_or_default();
    own.retain(|_, value| !value.is_null());
    // Some tools write a whole number with a point.
    let length = own.get(CONTEXT).and_then(Value::as_f64).filter(|length| length.fract() == 0.0);
    own.extend(length.map(|length| (CONTEXT.to_owned(), json!(length as i64))));

    let mut theta = config.number("rope_theta")?;
    if config.is_of("gemma3") {
        let local = config.number("rope_local_base_freq")?.unwrap_or(USUAL_THETA);
        theta = Some(if is_local { local } else { theta.unwrap_or(GEMMA3_GLOBAL_THETA) });
    } else if config.is_of("gemma gemma2 llama mistral") {
        theta = theta.or(Some(USUAL_THETA));
    } else if is_v4 && !is_local && !is_by_kind {
        own.remove("rope_theta");
        theta = config.number("compress_rope_theta")?;
    }
    // In older configs of these types, the scaling is only for the layers that see far.
    if is_local && !is_by_kind && config.is_of("deepseek_v4 gemma3") {
        own.clear();
    }

    let kind = own.remove("type").unwrap_or("default".into());
    let kind = own.entry("rope_type").or_insert(kind).clone();
    let mut usual = Vec::from_iter(theta.map(|theta| ("rope_theta", json!(theta))));
    let share = match config.model_type.as_str() {
        "glm4_moe" => Some(0.5),
        "qwen3_5" | "qwen3_5_moe" | "qwen3_next" => Some(0.25),
        _ => None,
    };
    let share = config.number("partial_rotary_factor")?.or(share);
    usual.extend(share.map(|share| ("partial_rotary_factor", json!(share))));
    if kind == "yarn" || kind == "llama3" {
        usual.extend(
            config.size(&[CONTEXT, "max_position_embeddings"])?.map(|size| (CONTEXT, json!(size))),
        );
    }
    usual.extend((is_v4 && kind == "yarn").then(|| ("attention_factor", json!(1))));
    for (key, value) in usual {
        own.entry(key).or_insert(value);
    }
    Ok(own)
}
