//! The figures of `docs/detection.md`, made from the record.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use kernproof_cases::Tier;
use serde::Deserialize;

use crate::record::{self, HonestRow, Row, Score};
use crate::{Kind, chart, proofs, root};

const PEERS: [(&str, &str); 4] = [
    ("vllm", "vLLM"),
    ("flash-attention", "FlashAttention"),
    ("flashinfer-bench", "FlashInfer-Bench"),
    ("llama-cpp", "llama.cpp"),
];

/// A line of the summary, and which mutants it counts.
type Line<'a> = (&'a str, &'a dyn Fn(&Row) -> bool);
type Catches = fn(&Row, &Score) -> bool;

const WAYS: [(&str, Catches); 4] = [
    ("their rule, their inputs", |_, score| score.their_rule),
    ("our rule, their inputs", |_, score| score.our_rule_their_inputs),
    ("their rule, our smoke", |_, score| score.their_rule_our_inputs),
    ("our rule, our smoke", |row, _| row.tier() == Some(Tier::Smoke)),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Report {
    url: String,
    state: String,
}

/// By the fault's number, such as `F7`.
pub fn reports() -> Result<BTreeMap<String, Report>> {
    toml::from_str(include_str!("../reports.toml")).context("reports.toml")
}

/// Each file, and what it should hold.
pub fn files() -> Result<Vec<(PathBuf, String)>> {
    let rows = [record::read::<Row>("cpu")?, record::read("cuda")?].concat();
    let (path, peers) = (root().join("docs/detection.md"), peer_counts(&rows)?);
    let mut page = std::fs::read_to_string(&path).with_context(|| path.display().to_string())?;
    let blocks = [
        ("unseen", unseen(&rows)?),
        ("summary", summary(&rows)?),
        ("peers", peer_table(&peers)),
        ("honest", honest()?),
        ("reported", reported(&rows)?),
    ];
    for (name, text) in blocks {
        let (start, end) = (format!("<!-- {name} -->\n"), "<!-- end -->");
        let parts =
            page.split_once(&start).and_then(|(head, rest)| Some((head, rest.split_once(end)?.1)));
        let (head, tail) =
            parts.with_context(|| format!("docs/detection.md has no block `{name}`"))?;
        page = format!("{head}{start}{text}{end}{tail}");
    }
    let chart = chart::bars("Share of mutants caught", WAYS.map(|way| way.0), &peers);
    Ok(vec![(path, page), (root().join("docs/detection.svg"), chart)])
}

fn summary(rows: &[Row]) -> Result<String> {
    let (reports, proofs) = (reports()?, proofs()?);
    let is_merged = |row: &Row| {
        row.fault()
            .and_then(|fault| reports.get(fault))
            .is_some_and(|report| report.state == "merged")
    };
    let groups: [Line; 6] = [
        ("reported, with a merged fix", &is_merged),
        ("reported, unconfirmed", &|row| row.kind == Kind::Reported && !is_merged(row)),
        ("systematic", &|row| row.kind == Kind::Systematic),
        ("misread calls", &|row| row.kind == Kind::Misread),
        ("patched CUDA, on Hopper", &|row| row.kind == Kind::Cuda),
        ("all", &|_| true),
    ];
    let line = |(name, has): Line| {
        let (right, wrong): (Vec<&Row>, Vec<&Row>) =
            rows.iter().filter(|row| has(row)).partition(|row| proofs.contains_key(&row.mutant));
        let caught = caught_by_tier(&wrong);
        [vec![name.to_owned(), right.len().to_string(), wrong.len().to_string()], caught.into()]
            .concat()
    };
    Ok(table(
        &["mutants", "equivalent", "wrong", "`smoke` catches", "`full`", "`stress`"],
        groups.map(line),
    ))
}

fn peer_counts(rows: &[Row]) -> Result<[chart::Group; 4]> {
    let proofs = proofs()?;
    Ok(PEERS.map(|(key, name)| {
        let wrong = rows.iter().filter(|row| !proofs.contains_key(&row.mutant));
        let scored = Vec::from_iter(wrong.filter_map(|row| Some((row, row.peers.get(key)?))));
        let counts = WAYS
            .map(|(_, catches)| scored.iter().filter(|(row, score)| catches(row, score)).count());
        chart::Group { name, total: scored.len(), counts }
    }))
}

fn peer_table(peers: &[chart::Group]) -> String {
    let line = |peer: &chart::Group| {
        let shares = peer.counts.map(|count| share(count, peer.total));
        [vec![peer.name.to_owned(), peer.total.to_string()], shares.into()].concat()
    };
    table(&[&["peer", "mutants"][..], &WAYS.map(|way| way.0)].concat(), peers.iter().map(line))
}

fn honest() -> Result<String> {
    let line = |(cases, file): (&str, &str)| {
        let rows: Vec<HonestRow> = record::read(file)?;
        let sum = |count: fn(&HonestRow) -> usize| rows.iter().map(count).sum::<usize>();
        let seeds = rows.iter().map(|row| row.seeds as usize).min().unwrap_or(0);
        let counts = [
            rows.len(),
            seeds,
            sum(|row| row.calls),
            sum(|row| row.changed),
            sum(|row| row.accusations.len()),
        ];
        Ok([vec![cases.to_owned()], counts.map(|count| count.to_string()).into()].concat())
    };
    let lines = [("listed", "honest"), ("sweep", "honest-sweep")].map(line);
    let header =
        ["cases", "variants", "seeds", "calls", "results that differ from `cpu`'s", "accused"];
    Ok(table(&header, lines.into_iter().collect::<Result<Vec<_>>>()?))
}

/// The faults that the cases were chosen with.
fn reported(rows: &[Row]) -> Result<String> {
    let line = |row: &Row| Ok([describe(row)?, vec![tier_of(row)]].concat());
    let lines = numbered(rows, 'F').map(line).collect::<Result<Vec<_>>>()?;
    Ok(table(&["report", "state", "our model", "caught in"], lines))
}

/// The faults that were found after the cases were fixed: their first run, and today's.
fn unseen(rows: &[Row]) -> Result<String> {
    let first_run = record::read::<Row>("unseen")?;
    let line = |first: &Row| {
        let today = rows.iter().find(|row| row.mutant == first.mutant);
        let today = today.with_context(|| format!("`{}` is no mutant", first.mutant))?;
        Ok([describe(first)?, vec![tier_of(first), tier_of(today)]].concat())
    };
    let lines = numbered(&first_run, 'U').map(line).collect::<Result<Vec<_>>>()?;
    let [smoke, full, stress] = caught_by_tier(&Vec::from_iter(&first_run));
    Ok(format!(
        "Of {} faults, `smoke` caught {smoke}, `full` {full} and `stress` {stress}.\n\n{}",
        first_run.len(),
        table(&["report", "state", "our model", "first run", "today"], lines)
    ))
}

/// The models of the reports whose numbers start with `letter`, in order.
fn numbered(rows: &[Row], letter: char) -> impl Iterator<Item = &Row> {
    let mut rows = Vec::from_iter(rows);
    rows.retain(|row| row.fault().is_some_and(|fault| fault.starts_with(letter)));
    rows.sort_by_key(|row| row.fault().map(|fault| (fault.len(), fault)));
    rows.into_iter()
}

/// The cells that name a report and our model of it.
fn describe(row: &Row) -> Result<Vec<String>> {
    let (reports, fault) = (reports()?, row.fault().unwrap_or_default());
    let Report { url, state } =
        reports.get(fault).with_context(|| format!("{fault} has no report"))?;
    let (op, what) = row.mutant.split_once(&format!(": {fault} ")).unwrap_or_default();
    Ok(vec![format!("[{fault}]({url})"), state.clone(), format!("`{op}` {what}")])
}

fn tier_of(row: &Row) -> String {
    row.tier().map_or("missed".into(), |tier| format!("`{tier}`"))
}

fn caught_by_tier(wrong: &[&Row]) -> [String; 3] {
    let up_to = |tier| wrong.iter().filter(|row| row.tier().is_some_and(|own| own <= tier)).count();
    [Tier::Smoke, Tier::Full, Tier::Stress].map(|tier| share(up_to(tier), wrong.len()))
}

/// Rounded down, so that 100% means all.
fn share(count: usize, total: usize) -> String {
    format!("{count} ({}%)", 100 * count / total.max(1))
}

fn table(header: &[&str], lines: impl IntoIterator<Item = Vec<String>>) -> String {
    let top = [header.join(" | "), vec!["---"; header.len()].join(" | ")];
    let lines = top.into_iter().chain(lines.into_iter().map(|cells| cells.join(" | ")));
    lines.map(|line| format!("| {line} |\n")).collect()
}
