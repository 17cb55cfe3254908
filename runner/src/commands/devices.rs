//! Lists the GPUs, with the kernels that each operation gets on them.

use std::collections::BTreeSet;

use anyhow::Result;
use kernproof_cases::{Catalog, Instance, Tier};
use kernproof_gpu::Hardware;
use kernproof_gpu::cuda::{Capability, Target, choose, gpus};
use kernproof_reference::Operation;

use crate::cli::Exit;
use crate::report::say;

#[derive(clap::Args)]
pub struct Args {
    /// Show what a GPU of this compute capability would get, such as 8.6; no GPU is needed
    #[arg(long, value_name = "MAJOR.MINOR")]
    capability: Option<Capability>,
}

pub fn execute(args: &Args) -> Result<Exit> {
    list_cuda(args)?;
    if args.capability.is_none() {
        list_wgpu();
    }
    Ok(Exit::Success)
}

fn list_wgpu() {
    let adapters = kernproof_gpu::wgpu::adapters();
    say(&match adapters.is_empty() {
        true => format!("\nwgpu has no adapter: it needs {}", kernproof_gpu::wgpu::NEEDS),
        false => "\nwgpu numbers its adapters apart from cuda:".into(),
    });
    for (number, Hardware { vendor, name, driver, software, .. }) in adapters.iter().enumerate() {
        let label = if *software { "; software, used only with --backend wgpu" } else { "" };
        say(&format!("adapter {number}: {name}, vendor {vendor}, driver {driver}{label}"));
    }
}

fn list_cuda(args: &Args) -> Result<()> {
    let targets =
        match args.capability.map_or_else(gpus, |Capability(sm)| Ok(vec![Target::typical(sm)])) {
            Ok(targets) => targets,
            Err(cause) => {
                say(&format!(
                    "no GPU for cuda: {cause:#}\n--capability 8.6 shows what such a GPU would get"
                ));
                return Ok(());
            }
        };
    let (catalog, mut shown) = (Catalog::load(&[])?, BTreeSet::new());
    for (number, target) in targets.iter().enumerate() {
        let (name, shared) = (target.name(), target.shared_bytes >> 10);
        say(&match args.capability {
            Some(_) => format!("a typical GPU of {name}, {shared} KiB of shared memory a block"),
            None => format!(
                "GPU {number}: {}, {name}, {} multiprocessors, {shared} KiB of shared memory a block",
                target.device, target.multiprocessors
            ),
        });
        if shown.insert(target.capability) {
            Operation::all()
                .iter()
                .filter(|op| op.has_tensors())
                .try_for_each(|op| show(&catalog, op.name(), target))?;
        }
    }
    Ok(())
}

/// What the operation's smoke cases would launch.
fn show(catalog: &Catalog, op: &str, target: &Target) -> Result<()> {
    let [mut kernels, mut chosen, mut refused] = [(); 3].map(|()| BTreeSet::new());
    for case in catalog.select(&[op.to_owned()], Tier::Smoke)? {
        let Instance { memory, calls } = case.build(0)?;
        for call in calls.iter().filter(|call| call.op == op) {
            let (launched, selections) = choose(call, &memory, target);
            chosen.extend(
                selections
                    .iter()
                    .filter_map(|selection| Some(selection.selected().ok()?.to_owned())),
            );
            refused.extend(selections.iter().flat_map(|selection| selection.refusals()));
            match launched {
                Ok(launched) => {
                    kernels.extend(launched.iter().map(|kernel| kernel.name().to_owned()))
                }
                Err(why) if selections.iter().all(|selection| selection.selected().is_ok()) => {
                    refused.insert(why.to_string());
                }
                Err(_) => {}
            }
        }
    }
    let list = |names: BTreeSet<String>, gap| {
        if names.is_empty() { "none".into() } else { Vec::from_iter(names).join(gap) }
    };
    say(&format!("  {op}: {}", list(kernels, ", ")));
    chosen.iter().for_each(|name| say(&format!("      chosen: {name}")));
    refused.iter().for_each(|why| say(&format!("      refused: {why}")));
    Ok(())
}
