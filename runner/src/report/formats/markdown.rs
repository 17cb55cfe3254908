//! Markdown for a pull request. Text from outside is set as code, where no markup, link or
//! mention takes effect.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::report::groups::{Failures, Gathered};
use crate::report::kernels::ModelVerdicts;
use crate::report::print::counted;
use crate::report::refusals::refusals;
use crate::report::summary::{Cell, Standing};
use crate::report::{BackEnd, Record, Summary, counts, printable};

/// GitHub takes 65,536 characters in a comment.
const MAX_BYTES: usize = 60_000;
const MAX_SPAN_CHARS: usize = 500;
const MAX_BLOCK_CHARS: usize = 3000;
const MAX_LISTED: usize = 30;

pub fn render(summary: &Summary, records: &[Record]) -> Result<String> {
    let title = summary.title();
    let (kind, device) = title.split_once(": ").unwrap_or((&title, ""));
    let mut parts = vec![format!("## {kind} {}\n\n", code(device))];
    parts.extend(
        summary.caveats(records).iter().map(|text| format!("> **Note:** {}\n\n", code(text))),
    );
    parts.push(format!("**{}**\n\n{}\n\n", counts(records), facts(summary.facts())));
    // The failures may take half of the room, so that they cannot crowd out the verdicts.
    let failures = summary.backends.iter().flat_map(|backend| failures(backend, records));
    parts.push(fit(&Vec::from_iter(failures), MAX_BYTES / 2));
    parts.extend(summary.backends.iter().map(|backend| back_end(summary, backend)));
    parts.extend(summary.model.iter().map(|model| kernels(summary, model)));

    parts.extend(summary.backends.iter().map(|backend| unsupported(backend, records)));
    parts.extend(summary.backends.iter().map(|backend| geometries(summary, backend)));
    Ok(fit(&parts, MAX_BYTES))
}

/// The worst case of each cause, in full.
fn failures(backend: &BackEnd, records: &[Record]) -> Vec<String> {
    let failures = Failures::of(backend.own(records));
    let show = |group: &Gathered| {
        let cases = counted(group.records.len(), "case");
        format!(
            "**{cases}: {}.** For example:\n\n{}",
            group.harm(),
            block(&group.worst().describe())
        )
    };
    let mut parts = Vec::from_iter(failures.all().map(show));
    if !parts.is_empty() {
        parts.insert(0, format!("### Failures of {}, by cause\n\n", code(&backend.name)));
    }
    parts
}

fn unsupported(backend: &BackEnd, records: &[Record]) -> String {
    let refusals = refusals(backend.own(records));
    let line = |(count, reason): &(usize, String)| format!("- {count} x {}\n", code(reason));
    let mut list = String::from_iter(refusals.iter().take(MAX_LISTED).map(line));
    if refusals.len() > MAX_LISTED {
        list += &format!("- {} more reasons\n", refusals.len() - MAX_LISTED);
    }
    match list.is_empty() {
        true => list,
        false => format!("### Unsupported on {}\n\n{list}\n", code(&backend.name)),
    }
}

/// As many whole parts as fit in this many bytes.
fn fit(parts: &[String], room: usize) -> String {
    let mut text = String::new();
    for part in parts {
        if text.len() + part.len() > room {
            return text + "\nThe rest does not fit in a comment. The HTML page has more.\n\n";
        }
        text += part;
    }
    text
}

fn facts(facts: Vec<(&str, String)>) -> String {
    Vec::from_iter(facts.iter().map(|(label, value)| format!("{label} {}", code(value)))).join(", ")
}

fn back_end(summary: &Summary, backend: &BackEnd) -> String {
    let row = |(op, cells): (&String, &BTreeMap<String, Cell>)| {
        let count = |standing| cells.values().filter(|cell| cell.verdict == standing).count();
        let [qualified, failed, not_covered] = Standing::ALL.map(count);
        let failed = if failed > 0 { format!("**{failed}**") } else { failed.to_string() };
        let sum = |of: fn(&Cell) -> usize| cells.values().map(of).fold(0, usize::saturating_add);
        let passed = sum(|cell| cell.passed);
        let cases = sum(|cell| cell.cases);
        let caught = backend.conditions.error_caught(op);
        let used = cells.values().map(|cell| cell.budget_used).fold(0.0, f64::max);
        // A bar ends a table's cell even inside code.
        let op = code(&op.replace('|', "¦"));
        format!(
            "| {op} | {qualified} | {failed} | {not_covered} | {passed} of {cases} | {used:.2} | {caught} |\n"
        )
    };
    let conditions = backend.conditions.lines().into_iter().take(MAX_LISTED);
    let conditions = conditions.map(|(label, text)| format!("**{label}:** {}\n\n", code(&text)));
    format!(
        "### {}: {}\n\n{}\n\n{}\
         | operation | geometries {} | failed | not covered | cases passed | budget used | error caught |\n\
         | --- | --: | --: | --: | --: | --: | --: |\n{}\n",
        code(&backend.name),
        summary.standings(backend),
        facts(backend.facts()),
        String::from_iter(conditions),
        summary.word(Standing::Qualified),
        String::from_iter(backend.operations.iter().map(row)),
    )
}

fn kernels(summary: &Summary, model: &ModelVerdicts) -> String {
    let cell = |text: &str| code(&text.replace('|', "¦"));
    let backends = &summary.backends;
    let mut text = format!("### Kernels of {}\n\n", code(&model.title()));
    for backend in backends {
        text += &format!("- {}: {}\n", code(&backend.name), model.standings(summary, backend));
    }
    let names = String::from_iter(backends.iter().map(|one| format!(" {} |", cell(&one.name))));
    let rule = " --- |".repeat(3 + backends.len());
    text += &format!("\n| kernel | layers |{names} geometry |\n|{rule}\n");
    for one in &model.kernels {
        let verdict = |backend| format!(" {} |", summary.word(one.on(backend)));
        let verdicts = String::from_iter(backends.iter().map(verdict));
        let [name, details] = [&one.kernel.name, &one.kernel.details()].map(|text| cell(text));
        text += &format!("| {name} | {} |{verdicts} {details} |\n", one.kernel.layers_in_short());
    }
    text + "\n"
}

/// The verdict of each geometry, folded away.
fn geometries(summary: &Summary, backend: &BackEnd) -> String {
    let mut list = String::new();
    for standing in [Standing::Failed, Standing::NotCovered, Standing::Qualified] {
        for (op, cells) in &backend.operations {
            let names = cells.iter().filter(|(_, cell)| cell.verdict == standing);
            let names = Vec::from_iter(names.map(|(name, _)| code(name))).join(", ");
            if !names.is_empty() {
                list += &format!("- {}, {}: {names}\n", summary.word(standing), code(op));
            }
        }
    }
    let name = code(&backend.name);
    format!("\n<details><summary>Each geometry</summary>\n\nOn {name}:\n\n{list}\n</details>\n")
}

fn code(text: &str) -> String {
    let text = shortened(&printable(text).replace(['\n', '\t'], " "), MAX_SPAN_CHARS);
    match longest_backticks(&text) {
        _ if text.trim().is_empty() => String::new(),
        0 => format!("`{text}`"),
        longest => format!("{fence} {text} {fence}", fence = "`".repeat(longest + 1)),
    }
}

/// The last line is kept, since it is the command that reruns the case.
fn block(text: &str) -> String {
    let text = printable(text);
    let (body, last) = text.rsplit_once('\n').unwrap_or((&text, ""));
    let text =
        format!("{}\n{}", shortened(body, MAX_BLOCK_CHARS), shortened(last, MAX_BLOCK_CHARS));
    let fence = "`".repeat(longest_backticks(&text).max(2) + 1);
    format!("{fence}text\n{text}\n{fence}\n\n")
}

fn shortened(text: &str, limit: usize) -> String {
    text.char_indices().nth(limit).map_or(text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

fn longest_backticks(text: &str) -> usize {
    text.split(|c| c != '`').map(str::len).max().unwrap_or_default()
}
