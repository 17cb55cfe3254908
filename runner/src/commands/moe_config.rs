//! Turns each entry of a user's tuned MoE config into a case, or into the reason why it is illegal.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use kernproof_cases::{Case, Catalog, ExpertLayer};
use kernproof_reference::planners::moe::tiles::{Tiles, shared_limit};
use kernproof_reference::planners::moe::tuned::{FileName, TunedFile};

use crate::report::say;

/// A file's name does not say these. The hidden size is two of the deepest usual tiles.
const HIDDEN: usize = 512;
const TOP_K: usize = 8;
/// Each entry is tried on normal values and on a tight case.
const CASES_OF_ENTRY: usize = 2;
/// For a back end that names no capability, or one whose limit is unknown: the most shared memory.
const ROOMIEST_SM: u32 = 90;

pub struct Entries {
    file: FileName,
    tiles: Vec<Tiles>,
    pub cases: Vec<Case>,
}

impl Entries {
    pub fn read(path: &Path) -> Result<Self> {
        let TunedFile(entries) = kernproof_reference::tuned_files::read(path)?;
        let derive = || {
            ensure!(!entries.is_empty(), "it has no entries");
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            // Such a file tunes the second product of the same layer.
            let file = FileName::parse(&name.replace("_down.json", ".json"))?;
            let (layer, catalog) = (
                ExpertLayer { hidden: HIDDEN, top_k: TOP_K.min(file.experts), file },
                Catalog::load(&[])?,
            );
            let one = |(batch, entry): &(usize, _)| {
                let tiles = Tiles::of(entry).with_context(|| format!("batch size {batch}"))?;
                let tokens = (*batch).max(1);
                let normal = layer.case(&catalog, tokens, Some(tiles))?;
                Ok([(tiles, normal), (tiles, layer.tight_case(&catalog, tokens, tiles)?)])
            };
            let pairs: Vec<[_; CASES_OF_ENTRY]> = entries.iter().map(one).collect::<Result<_>>()?;
            let (tiles, cases) = pairs.into_iter().flatten().unzip();
            Ok(Self { file: layer.file, tiles, cases })
        };
        derive().with_context(|| path.display().to_string())
    }

    /// For each case, why its tiles are illegal, if they are.
    pub fn illegalities(&self, capability: Option<u32>) -> Vec<Option<String>> {
        let sm = capability.filter(|sm| shared_limit(*sm).is_some()).unwrap_or(ROOMIEST_SM);
        let (name, limit) =
            (format!("SM {}.{}", sm / 10, sm % 10), shared_limit(sm).unwrap_or_default());
        say(&format!(
            "{} entries; their legality is judged for {name}",
            self.tiles.len() / CASES_OF_ENTRY
        ));
        let why = |tiles: &Tiles| {
            Some(format!("illegal on {name}: {}", tiles.illegality(self.file.operands, sm, limit)?))
        };
        self.tiles.iter().map(why).collect()
    }
}
