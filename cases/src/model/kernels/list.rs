//! The list of a model's kernels, as `kernproof model --json` prints it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(super) const FORMAT_VERSION: u32 = 1;

/// Each kernel of a prefill and a decode step, on one rank.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct KernelList {
    pub version: u32,
    pub model_type: String,
    /// The tensor parallelism.
    pub tp: usize,
    pub kernels: Vec<Kernel>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Kernel {
    /// What it does in the model. Kernels that differ in their sizes may share a name.
    pub name: String,
    /// The layers that call it, from 0. There are none if it runs outside the layers.
    pub layers: Vec<usize>,
    /// The modules whose weights it reads, by their names in transformers, within their layer.
    pub modules: Vec<String>,
    /// Its sizes and formats, in words.
    pub geometry: String,
    /// The operation that judges it. It is null if the kernel is not covered.
    pub operation: Option<String>,
    /// The filter that selects its cases: the operation, and the name of a geometry.
    pub cases: Option<String>,
    /// Why it has no cases.
    pub not_covered: Option<String>,
}

impl Kernel {
    /// The layers in a few words, such as "0-39" or "3, 7, .. 39".
    pub fn layers_in_short(&self) -> String {
        let layers = &self.layers[..];
        let steps = || layers.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]));
        match *layers {
            [] => "-".to_owned(),
            [first, _, .., last] if steps().all(|step| step == 1) => format!("{first}-{last}"),
            [first, second, _, .., last] if steps().min() == steps().max() => {
                format!("{first}, {second}, .. {last}")
            }
            [first, _, _, .., last] => format!("{} of {first}-{last}", layers.len()),
            _ => Vec::from_iter(layers.iter().map(usize::to_string)).join(", "),
        }
    }

    /// The geometry, and why the kernel has no cases if that is so.
    pub fn details(&self) -> String {
        match &self.not_covered {
            Some(why) if self.geometry.is_empty() => why.clone(),
            Some(why) => format!("{}; {why}", self.geometry),
            None => self.geometry.clone(),
        }
    }
}
