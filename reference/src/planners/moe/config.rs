//! `moe_config`: finds the tiles for a batch, or checks that tiles are legal.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::tiles::{FileType, Operands, Tiles, shared_limit};
use super::tuned::{FileName, TunedFile};
use crate::error::refuse;
use crate::params::{required, to_params, within};
use crate::{Error, Params, Result};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct MoeConfig {
    /// `lookup` finds a batch's entry; `check` judges one.
    action: Action,
    /// The type in the file's name. Null stands for bf16 and f16.
    dtype: Option<FileType>,
    /// The rows and columns of a weight that share a scale.
    block_shape: Option<[usize; 2]>,
    /// Lookup: the experts on one GPU. Required.
    num_experts: Option<usize>,
    /// Lookup: an expert's width on one GPU. Required.
    intermediate_size: Option<usize>,
    /// Lookup: the GPU's name. Required.
    device_name: Option<String>,
    /// Lookup: the batch size. Required.
    num_tokens: Option<usize>,
    /// Lookup: a folder of tuned files. In a JSONL file, it is relative to that file.
    config_dir: Option<String>,
    /// Lookup: the content of the tuned file.
    file_text: Option<String>,
    /// Check: one entry. Required.
    config: Option<Params>,
    /// Check: the compute capability, as 10·major + minor. Required.
    sm: Option<u32>,
    /// Check: the bytes of shared memory for a block. Default: those of `sm`.
    smem_limit: Option<usize>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Action {
    #[default]
    Lookup,
    Check,
}

/// A field is null unless its action was asked for.
#[derive(Default, Serialize, JsonSchema)]
pub(crate) struct MoeConfigAnswer {
    file_name: Option<String>,
    /// Whether the file had an entry.
    tuned: Option<bool>,
    batch_key: Option<usize>,
    config: Option<Params>,
    effective_block_k: Option<usize>,
    smem_bytes: Option<usize>,
    legal: Option<bool>,
}

/// Looks for the file of this name in the folder that `config_dir` names.
type FindFile = fn(&str, &FileName) -> Result<Option<TunedFile>>;

impl MoeConfig {
    /// A planner reads no files, so `find` comes from `crate::tuned_files`.
    pub fn answer_with(&self, find: FindFile) -> Result<MoeConfigAnswer> {
        let operands = Operands::new(self.dtype, self.block_shape);
        match self.action {
            Action::Lookup => self.lookup(operands, find),
            Action::Check => self.check(operands),
        }
    }

    fn lookup(&self, operands: Operands, find: FindFile) -> Result<MoeConfigAnswer> {
        let size = |name, value| within(name, required(name, value)?, 1..=1 << 32);
        let experts = size("num_experts", self.num_experts)?;
        let width = size("intermediate_size", self.intermediate_size)?;
        let name = FileName {
            experts,
            width,
            device: required("device_name", self.device_name.clone())?,
            operands,
        };
        let tokens = required("num_tokens", self.num_tokens)?;
        let file = match (&self.config_dir, &self.file_text) {
            (Some(_), Some(_)) => refuse!("`config_dir` and `file_text` exclude each other"),
            (Some(folder), None) => find(folder, &name)?.unwrap_or_default(),
            (None, Some(text)) => TunedFile::parse(text)
                .map_err(|cause| Error::new(format!("`file_text`: {cause}")))?,
            (None, None) => TunedFile::default(),
        };
        let entry = file.nearest(tokens);
        let mut untuned = to_params(&Tiles::untuned(tokens, experts, operands));
        untuned.insert("SPLIT_K".into(), 1.into());
        Ok(MoeConfigAnswer {
            file_name: Some(name.to_string()),
            tuned: Some(entry.is_some()),
            batch_key: entry.map(|entry| entry.0),
            config: Some(entry.map_or(untuned, |entry| entry.1.clone())),
            ..MoeConfigAnswer::default()
        })
    }

    fn check(&self, operands: Operands) -> Result<MoeConfigAnswer> {
        let tiles = Tiles::of(required("config", self.config.as_ref())?)
            .map_err(|cause| Error::new(format!("`config`: {cause}")))?;
        let sm = required("sm", self.sm)?;
        let limit = required("smem_limit", self.smem_limit.or(shared_limit(sm)))?;
        Ok(MoeConfigAnswer {
            effective_block_k: Some(tiles.effective_k(operands)),
            smem_bytes: Some(tiles.shared_bytes(operands, sm)),
            legal: Some(tiles.illegality(operands, sm, limit).is_none()),
            ..MoeConfigAnswer::default()
        })
    }
}
