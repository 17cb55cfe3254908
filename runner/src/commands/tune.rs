//! Searches the tiles of the fused MoE kernel on the GPU at hand.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kernproof_cases::{Catalog, ExpertLayer, Instance};
use kernproof_gpu::cuda::{Cuda, Target, check_support};
use kernproof_reference::Params;
use kernproof_reference::planners::moe::tiles::{FileType, Operands, Tiles};
use kernproof_reference::planners::moe::tuned::FileName;

use crate::case_runner::CaseRunner;
use crate::cli::Exit;
use crate::files::AtomicFile;
use crate::report::{Status, progress_bar, say};
use crate::worker::{BackendName, Builtin, Worker, interrupted};

#[derive(clap::Subcommand)]
pub enum Subject {
    /// Find the fastest right tiles of fused_moe for each batch size, and write them as vLLM does
    Moe(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// The experts on one GPU
    #[arg(long, value_name = "E", default_value_t = 256)]
    experts: usize,
    /// An expert's width on one GPU
    #[arg(long, value_name = "N", default_value_t = 512)]
    intermediate_size: usize,
    #[arg(long, value_name = "H", default_value_t = 2048)]
    hidden_size: usize,
    #[arg(long, value_name = "K", default_value_t = 8)]
    top_k: usize,
    /// FP8 weights have scales in blocks of 128 x 128
    #[arg(long, default_value = "fp8_w8a8", value_parser = ["fp8_w8a8", "fp8_w8a16", "bf16"])]
    dtype: String,
    #[arg(
        long,
        value_name = "TOKENS",
        value_delimiter = ',',
        default_value = "1,2,4,8,16,32,64,128,256,1024,4096"
    )]
    batch_sizes: Vec<usize>,
    /// The GPU, by cuda's number in `kernproof devices`
    #[arg(long, value_name = "NUMBER")]
    device: Option<usize>,
    /// Where to write the file
    #[arg(long, short, value_name = "FOLDER", default_value = ".")]
    output: PathBuf,
}

pub fn execute(Subject::Moe(args): &Subject) -> Result<Exit> {
    ensure!(args.output.is_dir(), "{} is not a folder", args.output.display());
    let dtype = match args.dtype.as_str() {
        "fp8_w8a8" => Some(FileType::Fp8W8a8),
        "fp8_w8a16" => Some(FileType::Fp8W8a16),
        _ => None,
    };
    let (mut gpu, catalog) =
        (Cuda::open(args.device, None).context("tuning needs a GPU")?, Catalog::load(&[])?);
    let (target, operands) = (gpu.target(), Operands::new(dtype, dtype.map(|_| [128, 128])));
    let file = FileName {
        experts: args.experts,
        width: args.intermediate_size,
        device: target.device.to_owned(),
        operands,
    };
    let (path, layer) = (
        args.output.join(file.to_string()),
        ExpertLayer { file, hidden: args.hidden_size, top_k: args.top_k },
    );
    let mut output = AtomicFile::create(&path)?;
    let mut runner = CaseRunner::new(
        Worker::start_on(
            Some(&BackendName::Builtin(Builtin::Cuda)),
            args.device,
            Duration::from_secs(60),
        )?,
        0,
    );

    let batches = std::collections::BTreeSet::from_iter(args.batch_sizes.iter().copied());
    let bar = progress_bar(
        batches.iter().map(|tokens| candidates(*tokens, &layer.file, &target).len()).sum(),
    );
    say(&format!("{:>6} {:>11} {:>11} {:>6}  tiles", "tokens", "default ms", "tuned ms", "gain"));
    let mut entries = Vec::new();
    for tokens in batches {
        bar.set_message(format!("{tokens} tokens"));
        let case = layer.case(&catalog, tokens, None)?;
        let Instance { mut memory, calls } = case.build(0)?;
        check_support(&calls[0], &memory, &target)?;
        // Our padded rows need a little more shared memory than Triton's.
        let fits = |tiles: &Tiles| {
            let mut call = calls[0].clone();
            call.params.extend(with(*tiles));
            check_support(&call, &memory, &target).is_ok()
        };
        let (candidates, unfit): (Vec<_>, Vec<_>) =
            candidates(tokens, &layer.file, &target).into_iter().partition(fits);
        bar.inc(unfit.len() as u64);
        let changes = Vec::from_iter(candidates.iter().copied().map(with));
        let times = gpu.time_variants(&calls[0], &mut memory, &changes, || {
            bar.inc(1);
            ensure!(!interrupted(), "interrupted");
            Ok(())
        })?;
        drop(memory);

        // Judged in a worker like any kernel, and timed afresh: the least of many times is too low.
        let mut judged = |tiles: Tiles| -> Result<Option<f64>> {
            let (record, _) = runner.attempt(&case.with_params(&with(tiles)), true)?;
            ensure!(!interrupted(), "interrupted");
            if record.status != Status::Pass {
                bar.suspend(|| say(&format!("discarded {tiles:?}: {}", record.status)));
            }
            Ok(record.ms.filter(|_| record.status == Status::Pass))
        };
        let untuned = Tiles::untuned(tokens, args.experts, operands);
        let default = judged(untuned)?.map(|ms| (untuned, ms));
        let best = fastest_right(candidates.iter().copied().zip(times).collect(), judged)
            .with_context(|| format!("{tokens} tokens"))?;
        let (tiles @ Tiles { m, n, k, group, warps, stages }, ms) =
            default.filter(|default| default.1 <= best.1).unwrap_or(best);
        let before = default.map_or(f64::NAN, |default| default.1);
        let row = format!(
            "{tokens:>6} {before:>11.4} {ms:>11.4} {:>6.2}  {m} x {n} x {k}, group {group}, {warps} warps, {stages} stages",
            before / ms
        );
        bar.suspend(|| say(&row));
        entries.push(format!("  \"{tokens}\": {}", serde_json::to_string(&tiles)?));
    }
    bar.finish_and_clear();
    output.write(format!("{{\n{}\n}}\n", entries.join(",\n")).as_bytes())?;
    output.finish()?;
    say(&format!("wrote {}; KERNPROOF_MOE_CONFIGS names a folder of such files", path.display()));
    Ok(Exit::Success)
}

fn with(tiles: Tiles) -> Params {
    Params::from_iter([("tiles".to_owned(), serde_json::json!(tiles))])
}

/// The default tiles, then the legal ones. No expert gets more tokens than there are.
fn candidates(tokens: usize, file: &FileName, target: &Target) -> Vec<Tiles> {
    let mut all = vec![Tiles::untuned(tokens, file.experts, file.operands)];
    for m in [8, 16, 32, 64, 128].into_iter().filter(|m| *m < 2 * tokens.max(8)) {
        for (n, k) in [16, 32, 64, 128, 256].into_iter().flat_map(|n| [(n, 64), (n, 128)]) {
            for (group, warps) in [(1, 4), (1, 8), (16, 4), (16, 8)] {
                let tiles = (2..=5).map(|stages| Tiles { m, n, k, group, warps, stages });
                all.extend(tiles.filter(|tiles| {
                    tiles
                        .illegality(file.operands, target.capability, target.shared_bytes)
                        .is_none()
                }));
            }
        }
    }
    all
}

/// The fastest candidate that `judge` accepts, with the time that `judge` gives it.
fn fastest_right<T: Copy>(
    mut timed: Vec<(T, f64)>,
    mut judge: impl FnMut(T) -> Result<Option<f64>>,
) -> Result<(T, f64)> {
    timed.sort_by(|a, b| a.1.total_cmp(&b.1));
    for (candidate, _) in timed {
        if let Some(ms) = judge(candidate)? {
            return Ok((candidate, ms));
        }
    }
    bail!("no tiles give a right result")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_faster_wrong_tile_is_discarded() {
        let timed = vec![("slow", 3.0), ("wrong", 1.0), ("right", 2.0)];
        let judge = |name| Ok((name != "wrong").then_some(2.5));
        assert_eq!(fastest_right(timed.clone(), judge).unwrap(), ("right", 2.5));
        assert!(fastest_right(timed, |_| Ok(None)).is_err());
    }
}
