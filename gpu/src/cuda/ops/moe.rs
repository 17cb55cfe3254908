//! The fused layer: sort the slots, multiply, activate, multiply, and sum.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};
use kernproof_reference::call::Call;
use kernproof_reference::ops::moe::align::room_for;
use kernproof_reference::ops::moe::fused::{FusedMoe, Problem, Quant};
use kernproof_reference::planners::moe::tiles::{FileType, Operands, Tiles};
use kernproof_reference::planners::moe::tuned::{FileName, TunedFile};
use kernproof_reference::{DType, Op, Precision, Selection, tuned_files};

use super::linear::{self, Tiled};
use super::{Implementation, Launch, Planner, fp8_quantize, int, require_aligned, routing};
use crate::cuda::args::{Tensor, c_struct};
use crate::cuda::{Kernel, Target};
use crate::strict_precision;

static SHIPPED: Dir = include_dir!("$CARGO_MANIFEST_DIR/configs");

c_struct!(Args {
    from: Tensor,
    to: Tensor,
    topk_ids: Tensor,
    /// The shape of `to`.
    rows: i32,
    width: i32,
    top_k: i32,
    rounds: i32,
});

pub fn kernels() -> Vec<Kernel> {
    ["moe_activate", "moe_sum"].map(|name| Kernel::new(name, Args::declaration())).into()
}

fn per_element(name: &'static str, args: &Args) -> Launch {
    Launch::per_element(
        Kernel::new(name, Args::declaration()),
        args.rows as usize * args.width as usize,
        args,
    )
}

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

/// The call's own tiles; else those of a file in `KERNPROOF_MOE_CONFIGS`, a shipped one, or the defaults.
fn tiles(problem: &Problem, target: &Target) -> Result<Tiles> {
    if let Some(tiles) = problem.settings.tiles {
        return Ok(tiles);
    }
    let dtype = match problem.settings.quant {
        Quant::None => None,
        Quant::Fp8W8a8 => Some(FileType::Fp8W8a8),
        Quant::Fp8W8a16 => Some(FileType::Fp8W8a16),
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

pub const FUSED_MOE: Implementation =
    Implementation { op: FusedMoe::NAME, plan, precision: fused_precision, kernels: |_| kernels() };

/// A 16-bit second product rounds an activation that the definition leaves in f32.
fn fused_precision(call: &Call) -> Precision {
    let mut precision = strict_precision(call);
    let stays_in_f32 = call.params.get("round_activation").is_some_and(|rounds| rounds == false);
    if stays_in_f32 && call.params.get("quant").is_none_or(|quant| quant != "fp8_w8a8") {
        precision.intermediates = None;
    }
    precision
}

fn plan(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = &planner.problem::<FusedMoe>()?;
    let Problem { tokens, top_k, experts, w1, w2, x, .. } = *problem;
    let asked = tiles(problem, planner.target)?;
    for (name, weights) in [("w1", &w1), ("w2", &w2)] {
        planner.select(linear::consider_tiled(Selection::default(), weights, planner.target))?;
        require_aligned(name, weights.w.view, 1)?;
    }
    require_aligned("x", x.view, 1)?;
    let first = Tiled::new(&w1, asked, planner.target)?;
    let second = Tiled::new(&w2, asked, planner.target)?;

    let slots = tokens * top_k;
    let dtype = x.dtype();
    let width = w2.depth();
    let hidden = w2.rows();
    let block_size = first.tiles.m;
    let topk_ids = planner.input("topk_ids");
    let room = room_for(slots, experts, block_size, true);
    let sorted_ids = planner.temporary(DType::I32, &[room])?;
    let expert_ids = planner.temporary(DType::I32, &[room / block_size])?;
    let slot_count = int(slots)?;
    let top_k = int(top_k)?;
    let mut launches = vec![routing::align_launch(&routing::Args {
        topk_ids,
        sorted_ids,
        expert_ids,
        experts: int(experts)?,
        top_k,
        slots: slot_count,
        block_size: int(block_size)?,
        room: int(room)?,
        ..routing::Args::default()
    })?];
    let sorted = linear::Args {
        sorted_ids,
        expert_ids,
        top_k,
        slots: slot_count,
        ..linear::Args::default()
    };

    let (a, a_scale) =
        operand(planner, problem, planner.input("x"), [tokens, hidden], &mut launches)?;
    let projected = planner.temporary(dtype, &[slots, 2 * width])?;
    let w = planner.input("w1");
    let w_scale = planner.input("w1_scale");
    launches.push(first.launch(
        &w1,
        room,
        linear::Args {
            a,
            a_scale,
            w,
            w_scale,
            expert_bias: planner.input("w1_bias"),
            out: projected,
            slots_per_row: top_k,
            ..sorted
        },
    )?);

    let rounds = problem.settings.round_activation;
    let stays_wide = !rounds && problem.settings.quant == Quant::Fp8W8a8;
    let gated = planner.temporary(if stays_wide { DType::F32 } else { dtype }, &[slots, width])?;
    let step = Args {
        from: projected,
        to: gated,
        topk_ids,
        rows: slot_count,
        width: int(width)?,
        top_k,
        rounds: rounds.into(),
    };
    launches.push(per_element("moe_activate", &step));

    let (a, a_scale) = operand(planner, problem, gated, [slots, width], &mut launches)?;
    let out = planner.temporary(dtype, &[slots, hidden])?;
    let w = planner.input("w2");
    let w_scale = planner.input("w2_scale");
    let topk_weights = planner.input("topk_weights");
    launches.push(second.launch(
        &w2,
        room,
        linear::Args {
            a,
            a_scale,
            w,
            w_scale,
            expert_bias: planner.input("w2_bias"),
            out,
            topk_weights,
            slots_per_row: 1,
            ..sorted
        },
    )?);
    launches.push(per_element(
        "moe_sum",
        &Args {
            from: out,
            to: planner.output("y")?,
            rows: int(tokens)?,
            width: int(hidden)?,
            ..step
        },
    ));
    Ok(launches)
}

/// What a product reads in place of `x`, and its scales.
fn operand(
    planner: &mut Planner,
    problem: &Problem,
    x: Tensor,
    shape: [usize; 2],
    launches: &mut Vec<Launch>,
) -> Result<(Tensor, Tensor)> {
    let Some(quantizer) = problem.settings.quantizer() else { return Ok((x, Tensor::default())) };
    let q = planner.temporary(DType::E4M3, &shape)?;
    let scale = planner.temporary(DType::F32, &quantizer.cells(shape)?.1)?;
    launches.push(fp8_quantize::launch(
        &quantizer,
        shape,
        fp8_quantize::Args { x, q, scale, ..Default::default() },
    )?);
    Ok((q, scale))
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
