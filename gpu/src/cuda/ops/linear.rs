//! Products with weights: wide W8A8 kernels, and one with free tiles for everything else.

use anyhow::Result;
use kernproof_reference::ops::fp8::gemm::{Fp8BlockGemm, Problem};
use kernproof_reference::ops::fp8::product::{Arithmetic, PROMOTED_TERMS, Weights};
use kernproof_reference::planners::moe::tiles::Tiles;
use kernproof_reference::{DType, Op, Selection};

use super::{Implementation, Launch, Planner, hopper, int, require_aligned};
use crate::cuda::args::{Tensor, c_struct};
use crate::cuda::tensor_map::{Axis, TensorMap};
use crate::cuda::{Kernel, Target, wgmma};
use crate::{strict_precision, unsupported};

const WIDE: &str = "wide W8A8";
pub const WIDE_TILE: usize = 128;
const WIDE_SHARED_BYTES: usize = 97 << 10;
/// The tiles of a cluster of two blocks.
const HOPPER_TILES: Tiles = Tiles { m: 256, n: 256, ..DENSE_TILES };
pub const DENSE_TILES: Tiles = Tiles { m: 64, n: 64, k: 64, group: 8, warps: 4, stages: 4 };
const MAX_STAGES: usize = 8;
/// Past this, a tile's sums and fragments would take minutes to compile.
const MAX_TILE: usize = 512;

c_struct!(Args {
    a: Tensor,
    a_scale: Tensor,
    /// By expert, row and column.
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor,
    /// By expert and row. It meets the sum before any rounding.
    expert_bias: Tensor,
    out: Tensor,
    /// Absent for a dense layer.
    sorted_ids: Tensor,
    expert_ids: Tensor,
    /// How many entries of `sorted_ids` are in tiles with an expert.
    num_padded: Tensor,
    topk_weights: Tensor,
    top_k: i32,
    /// The rows of `out`, and how many of them come from each row of `a`.
    slots: i32,
    slots_per_row: i32,
    rows: i32,
    depth: i32,
    block_rows: i32,
    block_depth: i32,
    tiles_m: i32,
    tiles_n: i32,
    group: i32,
    stages: i32,
    /// Whether this is the second product of a layer of experts.
    is_second: i32,
});

/// A build of the tiled kernel.
#[derive(Clone, Copy)]
pub struct Tiled {
    /// What the tensor cores multiply.
    dtype: DType,
    has_fp8_weights: bool,
    pub tiles: Tiles,
}

fn wide_kernel() -> Kernel {
    Kernel {
        name: "fp8_gemm",
        args: Args::declaration() + &wgmma::declarations(DType::E4M3, &[64]),
        defines: vec![("SHARED_BYTES", WIDE_SHARED_BYTES)],
    }
}

fn hopper_kernel(out: DType) -> Kernel {
    Kernel {
        name: "hopper_fp8_gemm",
        args: Args::declaration() + &wgmma::declarations(DType::E4M3, &[WIDE_TILE]),
        defines: vec![
            ("IS_BF16", usize::from(out == DType::BF16)),
            ("SHARED_BYTES", hopper::SHARED_BYTES),
        ],
    }
}

/// The tiled kernel is listed for each kind of operands, with the tiles of dense layers.
pub fn kernels(target: &Target) -> Vec<Kernel> {
    let kinds =
        [DType::BF16, DType::F16].into_iter().flat_map(|dtype| [(dtype, false), (dtype, true)]);
    let kinds = kinds.chain(target.has_fp8().then_some((DType::E4M3, true)));
    let tiled = kinds.map(|(dtype, has_fp8_weights)| {
        Tiled { dtype, has_fp8_weights, tiles: DENSE_TILES }.kernel()
    });
    let hopper =
        [DType::BF16, DType::F16].into_iter().filter(|_| target.is_hopper()).map(hopper_kernel);
    tiled.chain(target.has_fp8().then(wide_kernel)).chain(hopper).collect()
}

/// Whether tiles of this depth each lie within one scale.
fn fits_scales(weights: &Weights, depth: usize) -> bool {
    weights.scale.is_none()
        || weights.block[1] >= weights.depth()
        || weights.block[1].is_multiple_of(depth)
}

/// One scale must serve a whole tile of 128 x 128 weights.
pub fn needs_wide_blocks(weights: &Weights) -> (bool, &'static str) {
    let has_whole_rows =
        weights.block[0].is_multiple_of(WIDE_TILE) || weights.block[0] >= weights.rows();
    (has_whole_rows && fits_scales(weights, WIDE_TILE), "scale blocks in multiples of 128")
}

/// Adds the builds of the tiled kernel that could serve these weights.
pub fn consider_tiled(selection: Selection, weights: &Weights, target: &Target) -> Selection {
    let blocks = (fits_scales(weights, 32), "scale blocks whose depth is a multiple of 32");
    match weights.arithmetic {
        Arithmetic::W8a8 => selection.consider("tiled W8A8", &[needs_fp8(target), blocks]),
        Arithmetic::W8a16(_) => selection.consider("tiled W8A16", &[blocks]),
        Arithmetic::Unquantized => {
            selection.consider("tiled 16-bit", &[(weights.w.dtype() != DType::F32, "bf16 or f16")])
        }
    }
}

fn needs_fp8(target: &Target) -> (bool, &'static str) {
    (target.has_fp8(), "FP8 tensor cores (SM 8.9), without which W8A16 is the fallback")
}

pub const FP8_BLOCK_GEMM: Implementation =
    Implementation { op: Fp8BlockGemm::NAME, plan, precision: strict_precision, kernels };

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let Problem { a, weights, tokens, .. } = planner.problem::<Fp8BlockGemm>()?;
    require_aligned("a", a.view, 1)?;
    require_aligned("w", weights.w.view, 1)?;
    let mut selection = Selection::default();
    if weights.arithmetic == Arithmetic::W8a8 {
        let is_aligned =
            [a.view, weights.w.view].iter().all(|view| require_aligned("", view, 16).is_ok());
        selection = selection.consider(
            WIDE,
            &[
                needs_fp8(planner.target),
                needs_wide_blocks(&weights),
                (is_aligned && weights.depth() % 16 == 0, "rows in multiples of 16 bytes"),
            ],
        );
    }
    let args = Args {
        a: planner.input("a"),
        a_scale: planner.input("a_scale"),
        w: planner.input("w").broadcast(),
        w_scale: planner.input("w_scale").broadcast(),
        bias: planner.input("bias"),
        out: planner.output("y")?,
        slots: int(tokens)?,
        slots_per_row: 1,
        ..Args::default()
    };
    if planner.select(consider_tiled(selection, &weights, planner.target))? != WIDE {
        return Ok(vec![
            Tiled::new(&weights, DENSE_TILES, planner.target)?.launch(&weights, tokens, args)?,
        ]);
    }
    if let Some(launch) = hopper_launch(planner, &weights, tokens, args)? {
        return Ok(vec![launch]);
    }
    let (blocks, args) =
        gridded(&weights, tokens, Tiles { m: WIDE_TILE, n: WIDE_TILE, ..DENSE_TILES }, args)?;
    Ok(vec![Launch {
        shared_bytes: WIDE_SHARED_BYTES,
        ..Launch::simple(wide_kernel(), blocks, 256, &args)
    }])
}

/// For a call that the wide kernel takes too.
fn hopper_launch(
    planner: &Planner,
    weights: &Weights,
    tokens: usize,
    args: Args,
) -> Result<Option<Launch>> {
    let map = |tensor, index, size| {
        TensorMap::new(tensor, 1, weights.depth(), &[Axis { index, size, in_box: WIDE_TILE }])
    };
    let maps = map(args.a, 0, tokens).zip(map(args.w, 1, weights.rows()));
    let y = planner.call.output("y")?;
    let has_whole_pieces = weights.rows().is_multiple_of(8) && require_aligned("y", y, 8).is_ok();
    let out_axis = Axis { index: 0, size: tokens, in_box: 16 };
    let out = TensorMap::new(args.out, 2, weights.rows(), &[out_axis]).filter(|_| has_whole_pieces);
    let needs = [
        (tokens > WIDE_TILE && maps.is_some(), "more than 128 tokens"),
        (y.dtype.size() == 2 && out.is_some(), "a 16-bit output in multiples of 16 bytes"),
        (
            planner.call.inputs.get("bias").is_none_or(|bias| bias.dtype == y.dtype),
            "a bias of the output's type",
        ),
    ];
    let (true, Some(maps), Some(out)) = (planner.takes_hopper("W8A8", &needs)?, maps, out) else {
        return Ok(None);
    };
    let (tasks, args) = gridded(weights, tokens, HOPPER_TILES, args)?;
    int(tasks)?;
    Ok(Some(Launch::persistent(
        hopper_kernel(y.dtype),
        (tasks, 2),
        planner.target,
        &args,
        vec![maps.0, maps.1, out],
    )))
}

/// The number of blocks for this number of `places` of tokens, and the arguments with all sizes.
pub fn gridded(
    weights: &Weights,
    places: usize,
    tiles: Tiles,
    args: Args,
) -> Result<(usize, Args)> {
    let tiles_m = places.div_ceil(tiles.m);
    let tiles_n = weights.rows().div_ceil(tiles.n);
    let args = Args {
        rows: int(weights.rows())?,
        depth: int(weights.depth())?,
        block_rows: int(weights.block[0])?,
        block_depth: int(weights.block[1])?,
        tiles_m: int(tiles_m)?,
        tiles_n: int(tiles_n)?,
        group: int(tiles.group)?,
        stages: int(tiles.stages)?,
        ..args
    };
    Ok((tiles_m * tiles_n, args))
}

impl Tiled {
    /// The nearest tiles that the instructions, the scales and shared memory allow.
    pub fn new(weights: &Weights, asked: Tiles, target: &Target) -> Result<Self> {
        let dtype = if let Arithmetic::W8a16(dtype) = weights.arithmetic {
            dtype
        } else {
            weights.w.dtype()
        };
        let deepest = if dtype.is_fp8() { PROMOTED_TERMS } else { MAX_TILE };
        let depths =
            std::iter::successors(Some(asked.k.next_power_of_two().min(deepest)), |depth| {
                Some(depth / 2)
            });
        let k = depths
            .take_while(|depth| *depth >= 32)
            .find(|depth| fits_scales(weights, *depth))
            .unwrap_or(32);
        let [m, n, warps] = [(asked.m, 8, MAX_TILE), (asked.n, 16, MAX_TILE), (asked.warps, 1, 32)]
            .map(|(size, least, most)| size.next_power_of_two().clamp(least, most));
        let with_stages = |stages| Self {
            dtype,
            has_fp8_weights: weights.scale.is_some(),
            tiles: Tiles { m, n, k, warps, stages, ..asked },
        };
        let mut fitting = (1..=asked.stages.clamp(1, MAX_STAGES))
            .map(with_stages)
            .filter(|tiled| tiled.shared_bytes() <= target.shared_bytes);
        match fitting.next_back() {
            Some(tiled) => Ok(tiled),
            None => unsupported!(
                "tiles of {m} x {n} x {k} need more shared memory than {} has",
                target.name()
            ),
        }
    }

    fn shared_bytes(&self) -> usize {
        let Tiles { m, n, k, stages, .. } = self.tiles;
        let weight_bytes = if self.has_fp8_weights { 1 } else { 2 };
        8 * m + stages * (m * (k * self.dtype.size() + 16) + n * (k * weight_bytes + 16))
    }

    fn kernel(&self) -> Kernel {
        let defines = vec![
            ("IS_BF16", usize::from(self.dtype == DType::BF16)),
            ("FP8_TOKENS", usize::from(self.dtype.is_fp8())),
            ("FP8_WEIGHTS", usize::from(self.has_fp8_weights)),
            ("MAX_STAGES", MAX_STAGES),
            ("TILE_M", self.tiles.m),
            ("TILE_N", self.tiles.n),
            ("TILE_K", self.tiles.k),
            ("WARPS", self.tiles.warps),
        ];
        Kernel { name: "tiled_gemm", args: Args::declaration(), defines }
    }

    pub fn launch(&self, weights: &Weights, places: usize, args: Args) -> Result<Launch> {
        let (blocks, args) = gridded(weights, places, self.tiles, args)?;
        Ok(Launch {
            shared_bytes: self.shared_bytes(),
            ..Launch::simple(self.kernel(), blocks, 32 * self.tiles.warps, &args)
        })
    }
}
