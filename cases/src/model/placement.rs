//! Which kind each layer of a model has, in the words of `layer_types`.

use anyhow::{Context, Result, bail, ensure};
use kernproof_reference::planners::sparse::lowering::Algorithm;

use super::config::Config;
use super::types::{KnownType, WITHOUT_ATTENTION, is_among};

const MAX_LAYERS: usize = 4096;
const COUNT: [&str; 4] = ["num_hidden_layers", "n_layer", "num_layers", "n_layers"];
pub const WINDOW: [&str; 4] =
    ["sliding_window", "sliding_window_size", "attention_window_size", "window_size"];

pub const FULL: &str = "full_attention";
pub const SLIDING: &str = "sliding_attention";
pub const CHUNKED: &str = "chunked_attention";
/// An indexer picks the keys of each query.
pub const INDEXED: &str = "indexed_attention";
pub const BLOCK_SPARSE: &str = "block-sparse_attention";
pub const LINEAR: &str = "linear_attention";
pub const MAMBA: &str = "mamba";
pub const MLP: &str = "mlp";

pub fn kinds(config: &Config) -> Result<Vec<String>> {
    let listed = listed(config)?;
    let count = match (&listed, config.size(&COUNT)?) {
        (Some(listed), None) if !listed.is_empty() => listed.len(),
        _ => config.required(&COUNT)?,
    };
    ensure!(count <= MAX_LAYERS, "`num_hidden_layers` is {count}, past the limit of {MAX_LAYERS}");
    let mut kinds = match listed {
        Some(listed) => listed,
        None => {
            (0..count).map(|at| implied(config, at).map(String::from)).collect::<Result<_>>()?
        }
    };
    ensure!(kinds.len() >= count, "`layer_types` has {} entries for {count} layers", kinds.len());
    kinds.truncate(count);

    // These families mean something else by "full" than the others do.
    let family = config.model_type.as_str();
    let full = match family {
        _ if family.starts_with("qwen4") => INDEXED,
        "minimax" if config.size(&WINDOW)?.is_some() => SLIDING,
        _ => FULL,
    };
    kinds.iter_mut().filter(|kind| *kind == FULL).for_each(|kind| full.clone_into(kind));
    if family.starts_with("gemma4") {
        kinds[count - 1] = FULL.to_owned();
    }
    Ok(kinds)
}

/// The kinds, if the config has a word or a letter for each layer.
fn listed(config: &Config) -> Result<Option<Vec<String>>> {
    if let Some(pattern) = config.typed::<String>(&["hybrid_override_pattern"])? {
        let kind = |letter| match letter {
            'M' => Ok(MAMBA.to_owned()),
            '*' => Ok(FULL.to_owned()),
            '-' => Ok(MLP.to_owned()),
            'E' => Ok("moe".to_owned()),
            _ => bail!("`hybrid_override_pattern` holds {letter:?}; expected M, *, - or E"),
        };
        return pattern.chars().map(kind).collect::<Result<_>>().map(Some);
    }
    let usual = |word: String| match word.as_str() {
        "global" => FULL.to_owned(),
        "local" => SLIDING.to_owned(),
        _ => word,
    };
    let words = config.words(&["layer_types", "layers_block_type", "attention_layers"])?;
    Ok(words.map(|words| words.into_iter().map(usual).collect()))
}

fn implied(config: &Config, layer: usize) -> Result<&'static str> {
    for rule in [by_numbers, by_family] {
        if let Some(kind) = rule(config, layer)? {
            return Ok(kind);
        }
    }
    let mut recurrent = ["linear_attn_config", "mamba_d_state", "ssm_state_size"].into_iter();
    if let Some(key) = recurrent.find(|key| config.has(key)) {
        bail!("`{key}` speaks of recurrent layers, but `layer_types` is missing");
    }
    let family = config.model_type.as_str();
    let has_own_order = KnownType::named(family).is_some_and(|known| known.lists_layers)
        && Algorithm::of_model_type(family).is_none();
    ensure!(
        !has_own_order || is_among(family, "dots1 ministral qwen2 qwen3"),
        "`layer_types` is missing, and the order of the layers of {family:?} is not known; \
         load the config with transformers, and save it again"
    );
    let slides = match config.flag("use_sliding_window")? {
        Some(false) => false,
        _ if config.size(&WINDOW[..2])?.is_none() => false,
        None if family != "dots1" => true,
        _ => family == "qwen3_moe" || layer >= config.size(&["max_window_layers"])?.unwrap_or(0),
    };
    Ok(if slides { SLIDING } else { FULL })
}

/// The kind of a layer in a config that names layers by their numbers, or has a flag for each.
fn by_numbers(config: &Config, layer: usize) -> Result<Option<&'static str>> {
    // Each key, with the kind of the layers that it names and that of the others.
    let lists = [
        ("attn_layer_indices", FULL, MAMBA),
        ("full_attn_idxs", FULL, "conv"),
        ("local_layer_ids", SLIDING, FULL),
        ("cross_attention_layers", "cross_attention", FULL),
    ];
    for (key, named, other) in lists {
        if let Some(numbers) = config.counts(key)? {
            return Ok(Some(if numbers.contains(&layer) { named } else { other }));
        }
    }
    let is_sparse = !config.is("sparse_attention_config.use_sparse_attention", false);
    let flags = [
        ("hybrid_layer_pattern", SLIDING),
        (
            "sparse_attention_config.sparse_attention_freq",
            if is_sparse { BLOCK_SPARSE } else { FULL },
        ),
    ];
    for (key, flagged) in flags {
        if let Some(is_set) = flag_of_layer(config, key, layer)? {
            return Ok(Some(if is_set { flagged } else { FULL }));
        }
    }
    if let Some(full) = config.counts("linear_attn_config.full_attn_layers")? {
        // Kimi counts its layers from 1.
        let linear = config.counts("linear_attn_config.kda_layers")?.unwrap_or_default();
        let first = usize::from(!full.contains(&0) && !linear.contains(&0));
        return Ok(Some(if full.contains(&(layer + first)) { FULL } else { LINEAR }));
    }
    if config.has("block_configs") {
        let own = |key: &str| format!("block_configs.{layer}.attention{key}");
        ensure!(config.has(&own("")), "`{}` is missing", own(""));
        let is_skipped =
            config.is(&own(".no_op"), true) || config.is(&own(".replace_with_linear"), true);
        let slides = config.has(&own(".window_length"));
        return Ok(Some(if is_skipped {
            MLP
        } else if slides {
            SLIDING
        } else {
            FULL
        }));
    }
    Ok(None)
}

fn flag_of_layer(config: &Config, key: &str, layer: usize) -> Result<Option<bool>> {
    let Some(flags) = config.counts(key)?.filter(|flags| !flags.is_empty()) else {
        return Ok(None);
    };
    let flag =
        flags.get(layer).with_context(|| format!("`{key}` has no entry for layer {layer}"))?;
    Ok(Some(*flag != 0))
}

/// Llama 4 and SmolLM3 leave RoPE out of some layers.
pub fn has_llama4_rope(config: &Config, layer: usize) -> Result<bool> {
    let period = config.size(&["no_rope_layer_interval"])?.unwrap_or(4);
    let listed = flag_of_layer(config, "no_rope_layers", layer)?;
    Ok(listed.unwrap_or(!(layer + 1).is_multiple_of(period)))
}

/// The kind of a layer in a model whose layers repeat.
fn by_family(config: &Config, layer: usize) -> Result<Option<&'static str>> {
    let family = config.model_type.as_str();
    let is_last_of = |period: usize| (layer + 1).is_multiple_of(period);
    let has_rope = || has_llama4_rope(config, layer);
    let slides = config.is("use_sliding_window", true) && config.has("sliding_window");
    let either = |is_full: bool, other| Ok(Some(if is_full { FULL } else { other }));
    match family {
        _ if is_among(family, WITHOUT_ATTENTION) => {
            return Ok(Some(if family.contains(MAMBA) { MAMBA } else { "recurrent" }));
        }
        "falcon_h1" => return Ok(Some("hybrid")),
        "jamba" => {
            let offset = config.size(&["attn_layer_offset"])?.unwrap_or(0);
            return either(layer % config.required(&["attn_layer_period"])? == offset, MAMBA);
        }
        "recurrent_gemma" => {
            let cycle = config.words(&["block_types"])?.filter(|cycle| !cycle.is_empty());
            let attends =
                cycle.map_or(is_last_of(3), |cycle| cycle[layer % cycle.len()] == "attention");
            return Ok(Some(if attends { SLIDING } else { "recurrent" }));
        }
        "gpt_neo" => bail!("`attention_layers` is missing"),
        "mllama_text_model" => bail!("`cross_attention_layers` is missing"),
        "bamba" => return Ok(Some(MAMBA)),
        "llama4" => return either(!has_rope()? || !config.has("attention_chunk_size"), CHUNKED),
        "smollm3" => return either(!slides || has_rope()?, SLIDING),
        "qwen2_moe" => {
            let is_early = layer < config.size(&["max_window_layers"])?.unwrap_or(0);
            return either(!slides || !is_early || is_last_of(2), SLIDING);
        }
        _ => {}
    }

    let is_qwen_hybrid =
        ["qwen3_next", "qwen3_5", "qwen4"].iter().any(|one| family.starts_with(one));
    let period = config.size(&["full_attention_interval", "layer_group_size"])?;
    if let Some(period) = period.or((is_qwen_hybrid || family == "olmo_hybrid").then_some(4)) {
        return either(is_last_of(period), LINEAR);
    }
    let usual = match family {
        "gemma2" | "vaultgemma" | "gpt_oss" => Some(2),
        "cohere2" | "olmo3" => Some(4),
        "gemma3n" => Some(5),
        _ if ["gemma3", "gemma4", "inkling"].iter().any(|one| family.starts_with(one)) => Some(6),
        // Their periods start with a global layer, or after their dense layers.
        "modernbert-decoder" | "cohere2_moe" => return Ok(None),
        _ => None,
    };
    let period = config.size(&[
        "sliding_window_pattern",
        "_sliding_window_pattern",
        "global_attn_every_n_layers",
        "global_attention_every_n_layers",
    ])?;
    let has_window = config.size(&WINDOW)?.is_some() && !config.is("use_sliding_window", false);
    period.or(usual).map_or(Ok(None), |period| either(is_last_of(period) || !has_window, SLIDING))
}
