//! Reads `quantization_config`: the format of each module of a checkpoint.
//!
//! What is not understood is no error. It becomes the reason why the products are not covered.

mod compressed_tensors;
mod format;
mod methods;
mod modelopt;
mod modules;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::config::{Config, read_json};
pub use format::{Cells, Format, Fp8, Packed, Scaling, Stored};
use modules::{Modules, Star, original_name};

const KEY: &str = "quantization_config";
/// Older checkpoints describe their quantization in a file of its own, which implies the method.
const SIDE_FILES: [(&str, &str); 3] = [
    ("hf_quant_config.json", "modelopt"),
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
];
/// A list that numbers experts is searched for each of them, in no more experts than this in all layers.
const MAX_NUMBERED_EXPERTS: usize = 1 << 17;

pub struct Quantization {
    /// The first rule that names a module gives its format.
    rules: Vec<(Modules, Stored)>,
    /// The format of the other modules.
    otherwise: Stored,
    /// The formats in which routed experts are served, if those are not `otherwise`.
    experts: Vec<Stored>,
    /// Whether the LM head is treated like any other module. Otherwise it is not quantized.
    includes_head: bool,
    model_type: String,
    /// Present if the checkpoint asks for a quantized KV cache: either E4M3, or why it is not covered.
    pub cache: Option<Result<(), String>>,
    /// Activations are rotated, as by a Hadamard matrix, before they are quantized.
    pub has_rotations: bool,
}

impl Quantization {
    pub fn read(config: &Config) -> Self {
        let read = Self::try_read(config).unwrap_or_else(|why| Self {
            includes_head: true,
            ..Self::uniform(Err(format!("{why:#}")))
        });
        // A tied head is the table of embeddings, which no method here quantizes.
        let is_tied = match config.flag("tie_word_embeddings") {
            Ok(Some(is_tied)) => is_tied,
            _ => config.root.get("tie_word_embeddings") == Some(&Value::Bool(true)),
        };
        let includes_head = read.includes_head && !is_tied;
        Self { includes_head, model_type: config.model_type.clone(), ..read }
    }

    fn try_read(config: &Config) -> Result<Self> {
        let Some(own) = settings(config)? else { return Ok(Self::uniform(Ok(Format::Float))) };
        let own = Config::part(own, "quantization_config.")?;
        let method: String = own
            .typed(&["quant_method"])?
            .context("`quantization_config.quant_method` is missing")?;
        match method.to_lowercase().as_str() {
            "fp8" => methods::fp8(&own, config),
            "mxfp4" => methods::mxfp4(&own),
            "gptq" => methods::gptq(&own),
            "awq" => methods::awq(&own),
            "compressed-tensors" => compressed_tensors::read(&own),
            "modelopt" | "modelopt_fp4" | "modelopt_mixed" | "modelopt_mxfp8" => {
                modelopt::read(&own)
            }
            _ => bail!("the `quant_method` {method:?} is not understood"),
        }
    }

    fn uniform(otherwise: Stored) -> Self {
        Self {
            rules: Vec::new(),
            otherwise,
            experts: Vec::new(),
            includes_head: false,
            model_type: String::new(),
            cache: None,
            has_rotations: false,
        }
    }

    /// The modules that any of these lists names stay unquantized, whatever a later rule says.
    fn ignoring(mut self, own: &Config, keys: &[&str], star: Star) -> Result<Self> {
        for key in keys {
            let Some(entries) = own.typed::<Vec<String>>(&[key])? else { continue };
            let modules = Modules::new(&entries, star).with_context(|| format!("`{key}`"))?;
            self.rules.insert(0, (modules, Ok(Format::Float)));
        }
        Ok(self)
    }

    pub fn of_module(&self, layer: Option<usize>, module: &str) -> Stored {
        self.by_rule(layer, module).unwrap_or(&self.otherwise).clone()
    }

    pub fn of_head(&self) -> Stored {
        if self.includes_head { self.of_module(None, "lm_head") } else { Ok(Format::Float) }
    }

    /// Each format that the experts in `module` are served in.
    pub fn of_experts(&self, layer: Option<usize>, module: &str, count: usize) -> Vec<Stored> {
        let is_numbered = self.rules.iter().any(|(modules, _)| modules.numbers_experts);
        if is_numbered && count * (layer.unwrap_or_default() + 1) > MAX_NUMBERED_EXPERTS {
            return vec![Err(
                "the quantization lists single experts, and there are too many".into()
            )];
        }
        let of_matrix = |expert: usize, matrix: &str| {
            let names = [format!("{module}.{expert}.{matrix}"), format!("{module}.{matrix}")];
            names.iter().find_map(|name| self.by_rule(layer, name))
        };
        let first = of_matrix(0, "up_proj");
        let is_alike =
            |expert| ["up_proj", "down_proj"].iter().all(|one| of_matrix(expert, one) == first);
        if !(0..if is_numbered { count } else { 1 }).all(is_alike) {
            return vec![Err("the matrices of these experts differ in their formats".into())];
        }
        match first {
            None if !self.experts.is_empty() => self.experts.clone(),
            _ => vec![first.unwrap_or(&self.otherwise).clone()],
        }
    }

    fn by_rule(&self, layer: Option<usize>, module: &str) -> Option<&Stored> {
        if self.rules.is_empty() {
            return None;
        }
        let name = layer.map_or(module.to_owned(), |layer| format!("layers.{layer}.{module}"));
        let original = Some(original_name(&self.model_type, &name)).filter(|other| *other != name);
        let names = |modules: &Modules| {
            [&name].into_iter().chain(&original).any(|name| modules.contains(name))
        };
        self.rules.iter().find(|(modules, _)| names(modules)).map(|(_, format)| format)
    }
}

fn settings(config: &Config) -> Result<Option<Value>> {
    let keys = [KEY, "compression_config"];
    let in_root =
        keys.iter().find_map(|key| config.root.get(*key).filter(|value| !value.is_null()));
    in_root.map_or_else(|| config.typed(&keys), |value| Ok(Some(value.clone())))
}

/// If a checkpoint's `config.json` names no quantization, adds that of a file beside it.
pub fn with_side_file(config: Config, path: &Path) -> Result<Config> {
    if !path.ends_with("config.json") || settings(&config)?.is_some() {
        return Ok(config);
    }
    let files = SIDE_FILES.map(|(name, method)| (path.with_file_name(name), method));
    let Some((file, method)) = files.iter().find(|(file, _)| file.is_file()) else {
        return Ok(config);
    };
    let mut own = read_json(file).with_context(|| file.display().to_string())?;
    let keys = own
        .as_object_mut()
        .with_context(|| format!("{}: expected a JSON object", file.display()))?;
    keys.entry("quant_method").or_insert((*method).into());
    let mut root = (*config.root).clone();
    root.insert(KEY.to_owned(), own);
    Config::new(root.into())
}

/// Keeps an error as the reason why a format is not covered.
fn stored(format: Result<Format>) -> Stored {
    format.map_err(|why| format!("{why:#}"))
}
