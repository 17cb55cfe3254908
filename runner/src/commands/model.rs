//! Lists the kernels of a model, and the operation that judges each.

use std::path::PathBuf;

use anyhow::Result;
use kernproof_cases::{Kernel, Model};

use crate::cli::Exit;
use crate::hub;
use crate::report::{aligned, note, say, say_json};

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face config.json, the folder that holds it, or the model's name on the hub
    config: PathBuf,
    /// The tensor parallelism: sizes are those of one rank
    #[arg(long, value_name = "RANKS", default_value_t = 1)]
    tp: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let model = Model::read(&hub::locate(&args.config)?, args.tp)?;
    model.warning().into_iter().for_each(note);
    let list = &model.kernels;
    if args.json {
        say_json(list)?;
        return Ok(Exit::Success);
    }
    let row = |kernel: &Kernel| {
        let operation = kernel.operation.clone().unwrap_or("not covered".to_owned());
        vec![kernel.name.clone(), kernel.layers_in_short(), operation, kernel.details()]
    };
    let headings = ["kernel", "layers", "operation", "geometry"].map(String::from).into();
    aligned(headings, list.kernels.iter().map(row)).iter().for_each(|line| say(line));
    let judged = list.kernels.iter().filter(|kernel| kernel.operation.is_some()).count();
    say(&format!(
        "\n{} with --tp {}: {judged} kernels have cases, {} are not covered",
        list.model_type,
        list.tp,
        list.kernels.len() - judged
    ));
    Ok(Exit::Success)
}
