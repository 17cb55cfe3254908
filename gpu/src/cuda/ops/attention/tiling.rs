//! Tile sizes of the attention kernel.

use anyhow::{Context, Result};
use kernproof_reference::Selection;

use crate::cuda::Target;
use crate::cuda::ops::Planner;

/// The head sizes (K, V) that are compiled. A call takes the first that holds it.
pub const HEAD_SIZES: [(usize, usize); 6] =
    [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512), (576, 512)];

/// Those of the build that takes masks, spans, chunks and descales.
pub const EXTENDED_HEAD_SIZES: [(usize, usize); 4] = [(64, 64), (128, 128), (256, 256), (576, 512)];

const MAX_SPLITS: usize = 64;
/// A shorter split costs more to merge than it saves.
const LEAST_SPLIT_KEYS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Prefill {
        is_extended: bool,
    },
    Decode {
        is_extended: bool,
    },
    /// Quantized or sparse, with this number of keys in a tile.
    Lossy(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub head_sizes: (usize, usize),
    /// Warps that divide the rows, and warps that divide the dims.
    pub warps: (usize, usize),
    /// Tiles of 16 rows in one warp.
    pub m_tiles: usize,
    pub keys: usize,
    pub lossy: bool,
    pub is_extended: bool,
}

impl Tiling {
    /// The fastest tiling that fits the target's shared memory.
    pub fn choose(head_sizes: (usize, usize), phase: Phase, target: &Target) -> Option<Self> {
        Self::candidates(head_sizes, phase).into_iter().find(|tiling| tiling.fits(target))
    }

    /// Like [`Self::choose`], and keeps why larger tiles were refused.
    pub(super) fn select(
        head_sizes: (usize, usize),
        phase: Phase,
        planner: &Planner,
    ) -> Result<Self> {
        let candidates = Self::candidates(head_sizes, phase);
        let name = |tiling: &Self| {
            format!("head size {} in tiles of {} x {}", head_sizes.0, tiling.rows(), tiling.keys)
        };
        let selected =
            planner.select(candidates.iter().fold(Selection::default(), |selection, tiling| {
                let room = format!("{} KiB of shared memory", tiling.shared_bytes().div_ceil(1024));
                selection.consider(&name(tiling), &[(tiling.fits(planner.target), &room)])
            }))?;
        candidates
            .into_iter()
            .find(|tiling| name(tiling) == selected)
            .context("one of the candidates was selected")
    }

    fn fits(&self, target: &Target) -> bool {
        self.shared_bytes() <= target.shared_bytes
    }

    fn candidates(head_sizes: (usize, usize), phase: Phase) -> Vec<Self> {
        // A warp's accumulator has at most 128 registers a lane: m_tiles * dims / 2.
        let candidates: &[((usize, usize), usize, usize)] = match (phase, head_sizes.1) {
            (Phase::Prefill { .. }, ..=128) => &[((4, 1), 2, 64), ((4, 1), 2, 32)],
            (Phase::Prefill { .. }, ..=256) => &[((8, 1), 1, 64), ((4, 1), 1, 32)],
            (Phase::Prefill { .. }, _) => &[((4, 2), 1, 64), ((4, 2), 1, 32), ((2, 2), 1, 16)],
            (Phase::Decode { .. }, ..=128) => &[((1, 1), 1, 32)],
            (Phase::Decode { .. }, ..=256) => &[((1, 2), 1, 32)],
            (Phase::Decode { .. }, _) => &[((1, 4), 1, 32)],
            (Phase::Lossy(32), ..=256) => &[((8, 1), 1, 32), ((4, 1), 1, 32)],
            (Phase::Lossy(32), _) if head_sizes.0 <= 512 => &[((4, 2), 1, 32), ((1, 2), 1, 32)],
            (Phase::Lossy(128), ..=128) if head_sizes.0 <= 128 => {
                &[((8, 1), 1, 128), ((4, 1), 1, 128)]
            }
            (Phase::Lossy(_), _) => &[],
        };
        let tiling = |&(warps, m_tiles, keys)| Self {
            head_sizes,
            warps,
            m_tiles,
            keys,
            lossy: matches!(phase, Phase::Lossy(_)),
            is_extended: matches!(
                phase,
                Phase::Prefill { is_extended: true } | Phase::Decode { is_extended: true }
            ),
        };
        candidates.iter().map(tiling).collect()
    }

    pub fn rows(&self) -> usize {
        self.warps.0 * self.m_tiles * 16
    }

    pub fn threads(&self) -> usize {
        32 * self.warps.0 * self.warps.1
    }

    /// The size of the kernel's `Shared`, which asserts it.
    pub fn shared_bytes(&self) -> usize {
        let rows = self.rows();
        let keys = self.keys;
        let (dk, dv) = self.head_sizes;
        let tiles = 2 * ((rows + keys) * (dk + 8) + keys * (dv + 8));
        let partial_scores = if self.warps.1 > 1 { 4 * self.warps.1 * rows * keys } else { 0 };
        let masks_and_scales = if self.is_extended { 32 * (rows + keys) } else { 0 };
        tiles + partial_scores + 24 * rows + 16 * keys + masks_and_scales
    }

    /// As many KV splits as let all blocks be resident at once.
    pub fn splits(&self, blocks: usize, keys: usize, target: &Target) -> usize {
        let by_registers = (65536 / (160 * self.threads())).max(1);
        let resident = (target.shared_bytes / (self.shared_bytes() + 1024)).clamp(1, by_registers);
        splits_to_fill(target.multiprocessors * resident, blocks, keys)
    }
}

pub fn splits_to_fill(room: usize, blocks: usize, keys: usize) -> usize {
    (room / blocks.max(1)).min(keys / LEAST_SPLIT_KEYS).clamp(1, MAX_SPLITS)
}
