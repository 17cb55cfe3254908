//! The cases that try the tiles of a tuned MoE config.

use anyhow::{Result, bail};
use kernproof_reference::planners::moe::tiles::{FileType, Tiles};
use kernproof_reference::planners::moe::tuned::FileName;

use crate::{Case, Catalog};

/// A layer of experts. A file's name says all but the last two sizes.
pub struct ExpertLayer {
    pub file: FileName,
    pub hidden: usize,
    pub top_k: usize,
}

impl ExpertLayer {
    pub fn case(&self, catalog: &Catalog, tokens: usize, tiles: Option<Tiles>) -> Result<Case> {
        self.case_of(catalog, tokens, tiles, "normal")
    }

    /// A layer in FP8 has wide budgets on normal values. This case catches an error of 2%.
    pub fn tight_case(&self, catalog: &Catalog, tokens: usize, tiles: Tiles) -> Result<Case> {
        self.case_of(catalog, tokens, Some(tiles), "tight")
    }

    fn case_of(
        &self,
        catalog: &Catalog,
        tokens: usize,
        tiles: Option<Tiles>,
        input: &str,
    ) -> Result<Case> {
        let Self { file: FileName { experts, width, operands, .. }, hidden, top_k } = self;
        let types = match (operands.dtype, operands.block_shape) {
            (None, _) => "bf16/unquantized".to_owned(),
            (Some(FileType::Float32), _) => "f32/unquantized".to_owned(),
            (Some(FileType::Fp8W8a8), Some([n, k])) => format!("bf16/fp8-w8a8/blocks{n}x{k}"),
            (Some(FileType::Fp8W8a16), Some([n, k])) => format!("bf16/fp8-w8a16/blocks{n}x{k}"),
            _ => bail!(
                "FP8 without a `block_shape` is not covered: `fused_moe` has block scales only"
            ),
        };
        let tiles = tiles.map(|Tiles { m, n, k, group, warps, stages }| {
            format!("/tiles{m}x{n}x{k}-g{group}-w{warps}-s{stages}")
        });
        let layer = format!("e{experts}-top{top_k}-h{hidden}-n{width}");
        let id = format!(
            "fused_moe/{layer}/tokens-{tokens}/{types}{}/judge16/{input}",
            tiles.unwrap_or_default()
        );
        catalog.case("the tuned config", &id)
    }
}
