use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use kernproof_judge::percent;

use crate::cli::Exit;
use crate::report::{Key, Loose, Record, Stored, Summary, say, warn};

const MOST_LISTED: usize = 20;
/// A case is judged less strictly if the smallest error that it catches grew by more than this factor.
const LOOSER_FACTOR: f64 = 2.0;

#[derive(clap::Args)]
pub struct Args {
    /// The earlier report: a JSONL file, or a folder from `qualify`
    a: PathBuf,
    /// The later report
    b: PathBuf,
    /// List a passing case if its error grew by this share of its budget
    #[arg(long, value_name = "SHARE", default_value = "0.1", value_parser = share)]
    threshold: f64,
    /// Fail if a case is no longer judged, or is judged less strictly
    #[arg(long)]
    deny_lost_coverage: bool,
    /// List every case, not only the first of each kind of change
    #[arg(long, short)]
    verbose: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    Broke,
    Mended,
    Moved,
    NewlyFailing,
    NoLongerJudged,
    LessStrict,
    NewlyPassing,
    StillFailing,
    Unchanged,
}

/// The results of one case in A and in B.
type Pair<'a> = [Option<&'a Record>; 2];

impl Change {
    const ALL: [(Self, &str); 9] = [
        (Self::Broke, "broke"),
        (Self::Mended, "mended"),
        (Self::Moved, "moved toward the limit"),
        (Self::NewlyFailing, "newly judged and failing"),
        (Self::NoLongerJudged, "no longer judged"),
        (Self::LessStrict, "judged less strictly"),
        (Self::NewlyPassing, "newly judged and passing"),
        (Self::StillFailing, "still failing"),
        (Self::Unchanged, "unchanged"),
    ];
}

pub fn execute(args: &Args) -> Result<Exit> {
    let reports = [Stored::read(&args.a)?, Stored::read(&args.b)?];
    for (label, report) in ["A", "B"].iter().zip(&reports) {
        for backend in Summary::of_run(None, &report.records).backends {
            say(&format!("{label}: {}: {backend}", report.path.display()));
        }
    }
    if let (Ok(a), Ok(b)) = (reports[0].plan(), reports[1].plan())
        && (&a.suite, &a.kernproof) != (&b.suite, &b.kernproof)
    {
        say("note: they differ in their cases or in the version of kernproof");
    }
    let pairs = pairs(&reports);
    let has_common = pairs.values().any(|pair| pair.iter().all(Option::is_some));
    ensure!(has_common, "the reports have no case on the same back end and seed in common");

    let judged_in_a = pairs.values().filter_map(|pair| pair[0]?.status.is_right()).count();

    let mut changes: BTreeMap<Change, Vec<(f64, String)>> = BTreeMap::new();
    for ((id, backend, seed), pair) in pairs {
        let (change, rank, what) = compare(pair, args.threshold);
        let backend = if backend.is_empty() { backend } else { format!(" on {backend}") };
        let seed = if seed == 0 { String::new() } else { format!(" (seed {seed})") };
        changes.entry(change).or_default().push((rank, format!("{id}{seed}{backend}: {what}")));
    }
    for (change, title) in Change::ALL.iter().filter(|(change, _)| *change != Change::Unchanged) {
        if let Some(lines) = changes.get_mut(change) {
            lines.sort_by(|a, b| b.0.total_cmp(&a.0));
            list(title, lines, args.verbose);
        }
    }
    let count = |(change, title)| format!("{} {title}", changes.get(&change).map_or(0, Vec::len));
    say(&format!("\n{}", Change::ALL.map(count).join(", ")));

    // What a cut-off report does hold has been shown, but its silence proves nothing.
    reports.iter().try_for_each(Stored::check_whole)?;
    let total = |kinds: [Change; 2]| -> usize {
        kinds.iter().filter_map(|change| changes.get(change)).map(Vec::len).sum()
    };
    let lost = total([Change::NoLongerJudged, Change::LessStrict]);
    if lost > 0 {
        let hint =
            if args.deny_lost_coverage { "" } else { "; --deny-lost-coverage makes that fail" };
        warn(&format!(
            "lost coverage: B judges {lost} of A's {judged_in_a} cases less strictly or not at all{hint}"
        ));
    }
    let is_worse =
        total([Change::Broke, Change::NewlyFailing]) > 0 || (args.deny_lost_coverage && lost > 0);
    Ok(if is_worse { Exit::Failed } else { Exit::Success })
}

/// Back ends must have the same name only if a report has several; likewise seeds.
fn pairs(reports: &[Stored; 2]) -> BTreeMap<Key, Pair<'_>> {
    fn has_several<'a, T: Ord>(reports: &'a [Stored], of: impl Fn(&'a Record) -> T) -> bool {
        reports.iter().any(|report| BTreeSet::from_iter(report.records.iter().map(&of)).len() > 1)
    }
    let by_backend = has_several(reports, Record::backend_name);
    let by_seed = has_several(reports, |record| record.seed);
    let mut pairs: BTreeMap<Key, Pair> = BTreeMap::new();
    for (side, report) in reports.iter().enumerate() {
        for record in &report.records {
            let (id, backend, seed) = record.key();
            let backend = if by_backend { backend } else { String::new() };
            let kept =
                &mut pairs.entry((id, backend, if by_seed { seed } else { 0 })).or_default()[side];
            // Of two results for one case, a failure counts.
            if kept.is_none_or(|kept| kept.status.is_right() != Some(false)) {
                *kept = Some(record);
            }
        }
    }
    pairs
}

/// The kind of change, its rank among its kind, and its description.
fn compare(pair: Pair, threshold: f64) -> (Change, f64, String) {
    let change = match pair.map(|record| record?.status.is_right()) {
        [Some(true), Some(false)] => Change::Broke,
        [Some(false), Some(true)] => Change::Mended,
        [Some(false), Some(false)] => Change::StillFailing,
        [None, Some(false)] => Change::NewlyFailing,
        [None, Some(true)] => Change::NewlyPassing,
        [Some(_), None] => Change::NoLongerJudged,
        [Some(true), Some(true)] | [None, None] => Change::Unchanged,
    };
    if let (Change::Unchanged, [Some(a), Some(b)]) = (change, pair)
        && let Some(what) = lost_strictness(a, b)
    {
        return (Change::LessStrict, 0.0, what);
    }
    if let (Change::Unchanged, [Some(a), Some(b)]) = (change, pair)
        && let Some((what, from, to)) =
            largest_rise(a, b).filter(|(_, from, to)| to - from >= threshold)
    {
        return (Change::Moved, to, format!("{what} {from:.2} -> {to:.2}"));
    }
    let [from, to] =
        pair.map(|record| record.map_or("absent".into(), |one| one.status.to_string()));
    let why = pair[1].filter(|b| b.status.is_right() != Some(true)).and_then(|b| {
        let cause = b.diagnosis.causes.first().map(|cause| cause.name.as_str());
        cause.or(b.reason.as_ref()?.lines().next())
    });
    (
        change,
        0.0,
        format!("{from} -> {to}{}", why.map(|why| format!(" ({why})")).unwrap_or_default()),
    )
}

/// What a pass in B no longer shows.
fn lost_strictness(a: &Record, b: &Record) -> Option<String> {
    let names =
        |record: &Record| BTreeSet::from_iter(record.outputs.iter().map(|one| one.name.clone()));
    if let Some(name) = names(a).difference(&names(b)).next() {
        return Some(format!("`{name}` is no longer returned"));
    }
    // A report of 0.1.0 has no such figure, and does not say what was left untested.
    let (before, now) = a.detectable_error().zip(b.detectable_error())?;
    if let Some(feature) = b.not_tested.difference(&a.not_tested).next() {
        return Some(format!("{feature} is no longer tested"));
    }
    let is_looser = a.precision != b.precision && now > LOOSER_FACTOR * before;
    (is_looser || (b.loose == Some(Loose::Declaration) && a.loose != b.loose))
        .then(|| format!("smallest error caught {} -> {}", percent(before), percent(now)))
}

/// Bounds and RMS limits are compared apart, since rounding ties keep the first near 1.
fn largest_rise(a: &Record, b: &Record) -> Option<(String, f64, f64)> {
    let shares = |record: &Record| {
        let mut shares: BTreeMap<String, f64> = BTreeMap::new();
        for output in &record.outputs {
            for (kind, used) in [("bound", output.bound_used), ("RMS limit", output.rms_used)] {
                let most = shares.entry(format!("{kind} of `{}` in {}", output.name, output.op));
                most.and_modify(|most| *most = most.max(used)).or_insert(used);
            }
        }
        shares
    };
    let before = shares(a);
    let both = shares(b).into_iter().filter_map(|(what, to)| {
        let from = *before.get(&what)?;
        Some((what, from, to))
    });
    both.max_by(|x, y| (x.2 - x.1).total_cmp(&(y.2 - y.1)))
}

fn list(title: &str, lines: &[(f64, String)], verbose: bool) {
    let shown = if verbose { lines.len() } else { lines.len().min(MOST_LISTED) };
    say(&format!("\n{title}:"));
    lines[..shown].iter().for_each(|(_, line)| say(&format!("    {line}")));
    if shown < lines.len() {
        say(&format!("    and {} more; --verbose lists them", lines.len() - shown));
    }
}

fn share(text: &str) -> Result<f64> {
    let share = text.parse()?;
    ensure!(share > 0.0 && share <= 1.0, "it must be above 0, and at most 1");
    Ok(share)
}
