//! Finds the tiles for a layer of experts, in tuned configs or by vLLM's defaults.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};
use kernproof_reference::ops::moe::fused::{Problem, Quant};
use kernproof_reference::planners::moe::tiles::{FileType, Operands, Tiles};
use kernproof_reference::planners::moe::tuned::{FileName, TunedFile};
use kernproof_reference::tuned_files;

use crate::cuda::Target;

static SHIPPED: Dir = include_dir!("$CARGO_MANIFEST_DIR/configs");

fn own_folder() -> Option<PathBuf> {
    std::env::var_os("KERNPROOF_MOE_CONFIGS").filter(|folder| !folder.is_empty()).map(PathBuf::from)
}

/// A bad folder or file is the user's to mend, and must not show as a kernel's crash.
pub fn check_own_configs() -> Result<()> {
    own_folder().map_or(Ok(()), |folder| check_configs(&folder)).context("KERNPROOF_MOE_CONFIGS")
}

fn check_configs(folder: &Path) -> Result<()> {
    for entry in folder.read_dir().with_context(|| folder.display().to_string())? {
        let entry = entry?;
        if FileName::parse(&entry.file_name().to_string_lossy()).is_ok() {
            for (batch, tiles) in tuned_files::read(&entry.path())?.0 {
                Tiles::of(&tiles)
                    .with_context(|| format!("{}: batch size {batch}", entry.path().display()))?;
            }
        }
    }
    Ok(())
}

/// Whether the caller asks for the tiled kernel, by giving tiles or a folder of configs.
pub fn are_given(problem: &Problem) -> bool {
    problem.settings.tiles.is_some() || own_folder().is_some()
}

/// The call's own tiles; else those of a file in `KERNPROOF_MOE_CONFIGS`, a shipped one, or the defaults.
pub fn tiles(problem: &Problem, target: &Target) -> Result<Tiles> {
    if let Some(tiles) = problem.settings.tiles {
        return Ok(tiles);
    }
    let dtype = match problem.settings.quant {
        Quant::Fp8W8a8 => Some(FileType::Fp8W8a8),
        Quant::Fp8W8a16 => Some(FileType::Fp8W8a16),
        _ => None,
    };
    let operands = Operands::new(dtype, dtype.map(|_| problem.settings.block_shape));
    let name = FileName {
        experts: problem.experts,
        width: problem.w2.depth(),
        device: target.device.to_owned(),
        operands,
    };
    let own = own_folder().map(|folder| tuned_files::find(&folder, &name)).transpose()?;
    let shipped = SHIPPED
        .get_file(name.to_string())
        .and_then(|file| file.contents_utf8())
        .map(TunedFile::parse)
        .transpose()?;
    match own.flatten().or(shipped).unwrap_or_default().nearest(problem.tokens) {
        Some((batch, entry)) => {
            Tiles::of(entry).with_context(|| format!("{name}: batch size {batch}"))
        }
        None => Ok(Tiles::untuned(problem.tokens, problem.experts, operands)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_folder_of_configs_is_refused_by_name() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("notes.txt"), "no config").unwrap();
        check_configs(folder.path()).unwrap();
        assert!(check_configs(&folder.path().join("missing")).is_err());

        std::fs::write(folder.path().join("E=8,N=64,device_name=A.json"), r#"{"4": {}}"#).unwrap();
        let refusal = format!("{:#}", check_configs(folder.path()).unwrap_err());
        assert!(refusal.contains("device_name=A.json: batch size 4: missing field"), "{refusal}");
    }
}
