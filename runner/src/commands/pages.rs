//! Plans a model's cache under each policy, and prints the plans side by side.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use kernproof_cases::Caches;
use kernproof_reference::planners::kv_cache::align::Align;
use kernproof_reference::planners::kv_cache::layer::{CacheType, Kind, Layer};
use kernproof_reference::planners::kv_cache::pool::PlanKvCache;
use kernproof_reference::planners::kv_cache::unify::Policy;
use kernproof_reference::typed;
use serde_json::{Value, json};

use super::compressed_pages;
use crate::cli::Exit;
use crate::hub;
use crate::report::say;

/// The request length for a config that names none.
const USUAL_LENGTH: usize = 32_768;
/// An LCM that raises the page by more than this share gets a warning.
const COSTLY_LCM: f64 = 0.01;
const ROWS: [&str; 8] = [
    "page bytes",
    "above largest page",
    "block sizes",
    "attention padding",
    "state padding",
    "waste",
    "blocks",
    "tokens that fit",
];

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face config.json, the folder that holds it, or the model's name on the hub
    config: PathBuf,
    /// The attention cache's type, such as bfloat16, fp8 or turboquant_k8v4
    #[arg(long, value_name = "TYPE", default_value = "bfloat16", value_parser = cache_type)]
    kv_cache: CacheType,
    /// The tensor parallelism: sizes are those of one rank
    #[arg(long, value_name = "RANKS", default_value_t = 1)]
    tp: usize,
    /// The cache's budget on one rank, such as 20GiB, "20 GB" or 20g (which is 20 GB)
    #[arg(long, value_name = "SIZE", default_value = "20GiB", value_parser = size)]
    memory: u64,
    /// The tokens of the longest request [default: the config's max_position_embeddings]
    #[arg(long, value_name = "TOKENS")]
    max_model_len: Option<u64>,
    /// The block size that is asked for [default: 16, or 256 for DeepSeek V4]
    #[arg(long, value_name = "TOKENS")]
    block_size: Option<u64>,
    /// The attention kernel takes multiples of this block size
    #[arg(long, value_name = "TOKENS", default_value_t = 16)]
    kernel_block_size: u64,
    /// The largest block that `tight` may choose
    #[arg(long, value_name = "TOKENS", default_value_t = 8192)]
    max_block_size: u64,
}

/// One policy's cells, as far as it got, and why it stopped.
struct Column {
    name: &'static str,
    cells: Vec<String>,
    refusal: Option<anyhow::Error>,
    /// How far the page lies above the largest one that was given.
    overhead: f64,
}

fn cache_type(text: &str) -> Result<CacheType> {
    let name = match text.trim().to_lowercase().replace('-', "_").as_str() {
        "auto" | "bf16" => "bfloat16".to_owned(),
        "fp16" | "f16" => "float16".to_owned(),
        "fp8_e4m3" | "fp8_e5m2" => "fp8".to_owned(),
        other => other.to_owned(),
    };
    Ok(typed::decode(Value::from(name))?)
}

fn size(text: &str) -> Result<u64> {
    let bytes = parse_size::parse_size(text.trim())
        .map_err(|cause| anyhow!("{cause}; expected a size such as 20GiB, 20 GB or 20g"))?;
    ensure!(bytes > 0, "it must be positive");
    Ok(bytes)
}

pub fn execute(args: &Args) -> Result<Exit> {
    let model = Caches::read(&hub::locate(&args.config)?, args.tp, args.kv_cache, args.block_size)?;
    model.warning.iter().for_each(|warning| crate::report::note(warning));
    let longest = args.max_model_len.unwrap_or(model.longest.unwrap_or(USUAL_LENGTH) as u64);
    ensure!(longest > 0, "--max-model-len is 0; it must be positive");
    let request = PlanKvCache {
        layers: Some(model.layers.clone()),
        max_block_size: Some(args.max_block_size),
        kernel_block_size: Some(args.kernel_block_size),
        memory_bytes: Some(args.memory),
        max_model_len: Some(longest),
        ..PlanKvCache::default()
    };
    if model.compressed.is_empty() {
        request.expanded().with_context(|| args.config.display().to_string())?;
    }
    say(&format!(
        "{} on one of {} ranks: {} bytes, requests of up to {} tokens",
        model.model_type,
        args.tp,
        grouped(args.memory),
        grouped(longest)
    ));
    if !model.compressed.is_empty() {
        let in_flight = request.max_in_flight_tokens;
        compressed_pages::print(&model.compressed, args.memory, longest, in_flight)?;
        return Ok(Exit::Success);
    }
    describe(&model.layers)?;
    if model.has_indexer {
        say("the indexer's keys are not counted");
    }

    let policies = [
        ("strict", Policy::Strict),
        ("lcm", Policy::Lcm),
        ("pad", Policy::Pad),
        ("tight", Policy::Tight),
    ];
    let mut columns = Vec::from(
        policies.map(|(name, policy)| column(name, &PlanKvCache { policy, ..request.clone() })),
    );
    if let Some(layers) = aligned(&model.layers, args.kernel_block_size)? {
        columns.insert(3, column("align, pad", &PlanKvCache { layers: Some(layers), ..request }));
    }
    print(&columns);
    if columns[1].overhead > COSTLY_LCM {
        say(&format!(
            "warning: the LCM makes every page {} larger than the largest that is needed",
            percent(columns[1].overhead)
        ));
    }
    ensure!(
        columns.iter().any(|column| column.refusal.is_none()),
        "no policy has a plan; raise --memory or lower --max-model-len"
    );
    Ok(Exit::Success)
}

fn describe(layers: &[Layer]) -> Result<()> {
    for (at, layer) in
        layers.iter().enumerate().filter(|(at, layer)| !layers[..*at].contains(layer))
    {
        let what = match &layer.states {
            Some(states) => {
                format!("states of {:?}", Vec::from_iter(states.iter().map(|state| &state.shape)))
            }
            None => format!(
                "{} x {} in {}",
                layer.num_kv_heads,
                json!(layer.head_size),
                json!(layer.cache_dtype)
            ),
        };
        let count = layers[at..].iter().filter(|other| *other == layer).count();
        say(&format!(
            "{count:>4} {} layers, {what}: pages of {} bytes",
            json!(layer.kind),
            grouped(layer.page()?)
        )
        .replace('"', ""));
    }
    Ok(())
}

/// What vLLM 0.35 does before it pads. `None` unless there are states and one kind of attention.
fn aligned(layers: &[Layer], kernel_block_size: u64) -> Result<Option<Vec<Layer>>> {
    let (states, attention): (Vec<&Layer>, Vec<&Layer>) =
        layers.iter().partition(|layer| layer.kind == Kind::Mamba);
    let (Some(&state), Some(&first)) = (states.first(), attention.first()) else { return Ok(None) };
    if first.kind == Kind::SlidingWindow || attention.iter().any(|layer| *layer != first) {
        return Ok(None);
    }
    let (attention, mamba) = (Some(first.clone()), Some(state.clone()));
    let block_size =
        Align { attention, mamba, kernel_block_size, skip_layers: false }.plan()?.block_size;
    Ok(Some(
        layers
            .iter()
            .map(
                |layer| {
                    if layer == first {
                        Layer { block_size, ..layer.clone() }
                    } else {
                        layer.clone()
                    }
                },
            )
            .collect(),
    ))
}

fn column(name: &'static str, request: &PlanKvCache) -> Column {
    let mut column = Column { name, cells: Vec::new(), refusal: None, overhead: 0.0 };
    column.refusal = fill(&mut column, request).err();
    column
}

fn fill(column: &mut Column, request: &PlanKvCache) -> Result<()> {
    let largest = |layers: &[Layer]| {
        layers.iter().try_fold(0, |largest, layer| layer.page().map(|page| page.max(largest)))
    };
    let layers = request.settled()?;
    let sizes = layers
        .iter()
        .map(|layer| Ok((layer, layer.page()?, layer.content()?)))
        .collect::<Result<Vec<_>>>()?;
    let distinct = |of_states: Option<bool>, number: fn(&Layer, u64, u64) -> u64| {
        let chosen = sizes
            .iter()
            .filter(|size| of_states.is_none_or(|wanted| wanted == (size.0.kind == Kind::Mamba)));
        let numbers: BTreeSet<u64> =
            chosen.map(|(layer, page, content)| number(layer, *page, *content)).collect();
        numbers.into_iter().map(grouped).reduce(|a, b| format!("{a}; {b}")).unwrap_or("-".into())
    };
    let (pages, contents) = sizes
        .iter()
        .fold((0.0, 0.0), |sums, size| (sums.0 + size.1 as f64, sums.1 + size.2 as f64));
    column.overhead = largest(&layers)? as f64 / largest(&request.expanded()?)? as f64 - 1.0;
    column.cells = vec![
        distinct(None, |_, page, _| page),
        percent(column.overhead),
        distinct(Some(false), |layer, _, _| layer.block_size),
        distinct(Some(false), |_, page, content| page - content),
        distinct(Some(true), |_, page, content| page - content),
        percent(1.0 - contents / pages),
    ];
    let plan = request.plan()?;
    column.cells.extend([plan.num_blocks, plan.capacity_tokens].map(grouped));
    Ok(())
}

fn print(columns: &[Column]) {
    let line = |title: &str, cell: &dyn Fn(&Column) -> &str| {
        let width = |column: &Column| column.cells.iter().map(String::len).fold(10, usize::max) + 3;
        let cells: String =
            columns.iter().map(|column| format!("{:>1$}", cell(column), width(column))).collect();
        say(format!("{title:<18}{cells}").trim_end());
    };
    say("");
    line("", &|column| column.name);
    for (row, title) in ROWS.into_iter().enumerate() {
        line(title, &|column| {
            column
                .cells
                .get(row)
                .map_or(if row == column.cells.len() { "refused" } else { "" }, String::as_str)
        });
    }
    say("");
    for Column { name, refusal, .. } in columns {
        refusal.iter().for_each(|refusal| say(&format!("{name} refuses: {refusal}")));
    }
}

fn grouped(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

fn percent(share: f64) -> String {
    format!("{:.*}%", if share > 0.0 && share < 0.01 { 3 } else { 1 }, 100.0 * share)
}
