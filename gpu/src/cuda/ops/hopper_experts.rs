//! The product of experts in W8A8 on SM 9.0.

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::ops::fp8::product::{Arithmetic, Weights};
use kernproof_reference::ops::moe::fused::{ExpertWeights, Problem};
use kernproof_reference::planners::moe::tiles::Tiles;

use super::linear::{Args, DENSE_TILES, WIDE_TILE, gridded, needs_wide_blocks};
use super::{Launch, Planner, hopper, int, moe_tiles};
use crate::cuda::args::Tensor;
use crate::cuda::tensor_map::{Axis, TensorMap};
use crate::cuda::{Kernel, Target, wgmma};

/// The tokens of a tile, and the most that an expert may have on average for it to be chosen.
/// The margin lets nearly every expert fit in one tile, so that its weights are read once.
const TILES: [(usize, usize); 3] = [(16, 8), (64, 48), (160, usize::MAX)];

/// One product of a layer.
pub struct HopperExperts<'a> {
    pub tile_tokens: usize,
    weights: Weights<'a>,
    map: TensorMap,
}

/// A block of the smallest tile leaves room for the launches beside it, but not for a second block.
/// Two on one multiprocessor would finish after all the others.
fn shared_bytes(tile_tokens: usize) -> usize {
    if tile_tokens == TILES[0].0 { 120 << 10 } else { hopper::SHARED_BYTES }
}

fn kernel(tile_tokens: usize) -> Kernel {
    Kernel {
        name: "hopper_experts",
        args: Args::declaration() + &wgmma::declarations(DType::E4M3, &[tile_tokens]),
        defines: vec![("TILE_M", tile_tokens), ("SHARED_BYTES", shared_bytes(tile_tokens))],
    }
}

pub fn kernels(target: &Target) -> impl Iterator<Item = Kernel> {
    TILES.into_iter().filter(|_| target.is_hopper()).map(|(tokens, _)| kernel(tokens))
}

/// By column, row and expert. `None` if TMA cannot read them, or the results would be unaligned.
fn weights_map(w: Tensor, weights: &Weights, experts: usize) -> Option<TensorMap> {
    let rows = Axis { index: 1, size: weights.rows(), in_box: WIDE_TILE };
    let axes = [rows, Axis { index: 0, size: experts, in_box: 1 }];
    let is_aligned = w.byte_strides[2] == 1
        && weights.depth().is_multiple_of(16)
        && weights.rows().is_multiple_of(8);
    TensorMap::new(w, 1, weights.depth(), &axes).filter(|_| is_aligned)
}

impl<'a> HopperExperts<'a> {
    /// Both products of the layer, if this kernel serves them.
    pub fn choose(planner: &Planner, problem: &Problem<'a>) -> Result<Option<[Self; 2]>> {
        let (ExpertWeights::Floats(w1), ExpertWeights::Floats(w2)) = (problem.w1, problem.w2)
        else {
            return Ok(None);
        };
        if w1.arithmetic != Arithmetic::W8a8 {
            return Ok(None);
        }
        let maps = [("w1", &w1), ("w2", &w2)]
            .map(|(name, weights)| weights_map(planner.input(name), weights, problem.experts));
        let type_of = |name: &str| planner.call.inputs.get(name).map(|view| view.dtype);
        let needs = [
            (!moe_tiles::are_given(problem), "no tiles of the caller's own"),
            needs_wide_blocks(&w1),
            needs_wide_blocks(&w2),
            (maps.iter().all(Option::is_some), "rows in multiples of 16 bytes"),
            (problem.x.dtype().size() == 2, "a 16-bit `x`"),
            (type_of("topk_weights") == Some(DType::F32), "routing weights in f32"),
            (type_of("w1_bias").or(type_of("w2_bias")).is_none(), "no biases"),
        ];
        let (true, [Some(first), Some(second)]) = (planner.takes_hopper("experts", &needs)?, maps)
        else {
            return Ok(None);
        };
        let mean = (problem.tokens * problem.top_k).div_ceil(problem.experts);
        let (tile_tokens, _) = TILES[TILES.partition_point(|(_, most)| *most < mean)];
        Ok(Some([(w1, first), (w2, second)].map(|(weights, map)| Self {
            tile_tokens,
            weights,
            map,
        })))
    }

    pub fn launch(&self, target: &Target, places: usize, args: Args) -> Result<Launch> {
        let tiles = Tiles { m: self.tile_tokens, n: WIDE_TILE, ..DENSE_TILES };
        let (tasks, args) = gridded(&self.weights, places, tiles, args)?;
        int(tasks)?;
        let kernel = kernel(self.tile_tokens);
        let launch = Launch::persistent(kernel, (tasks, 1), target, &args, vec![self.map]);
        Ok(Launch { shared_bytes: shared_bytes(self.tile_tokens), ..launch.overlapping() })
    }
}
