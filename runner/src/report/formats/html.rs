//! One self-contained HTML page. It is complete without its script, which only filters and sorts.

use std::collections::BTreeSet;

use anyhow::Result;
use kernproof_judge::percent;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::failures;
use crate::report::groups::{Failures, cases_in};
use crate::report::print::counted;
use crate::report::refusals::{missing_kernel, refusals};
use crate::report::summary::{Cell, Standing};
use crate::report::{BackEnd, Record, Status, Summary, counts, printable};

/// The page loads nothing, wherever it is served from.
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";

pub fn render(summary: &Summary, records: &[Record]) -> Result<String> {
    let title = printable(&summary.title());
    let failed =
        Vec::from_iter(summary.backends.iter().map(|own| (own, Failures::of(own.own(records)))));
    let groups = failed.iter().flat_map(|(_, own)| own.all());
    let shown = Vec::from_iter(groups.flat_map(failures::shown));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header {
                    h1 { (title) }
                    (facts(summary.facts()))
                    @for caveat in summary.caveats(records) { p.caveat { (printable(&caveat)) } }
                    div.cards {
                        @for (backend, own) in &failed { (card(summary, backend, own, records)) }
                    }
                }
                (filters(summary, failed.iter().any(|(_, own)| !own.faults.is_empty())))
                main {
                    (failures::sections(&failed))
                    (kernels(summary))
                    (unsupported(summary, records))
                    (terms(summary))
                    (matrix(summary))
                    (cases(records, &shown))
                }
                script { (PreEscaped(include_str!("page.js"))) }
            }
        }
    };
    Ok(page.into_string())
}

/// The class that gives a verdict its colour and sign, and that the script filters by.
fn class(standing: Standing) -> &'static str {
    match standing {
        Standing::Qualified => "good",
        Standing::Failed => "bad",
        Standing::NotCovered => "open",
    }
}

fn class_of(status: Status) -> &'static str {
    class(match status {
        Status::Pass => Standing::Qualified,
        Status::Unsupported => Standing::NotCovered,
        _ => Standing::Failed,
    })
}

fn facts(facts: Vec<(&str, String)>) -> Markup {
    html! {
        dl.facts { @for (label, value) in facts { div { dt { (label) } dd { (printable(&value)) } } } }
    }
}

fn card(summary: &Summary, backend: &BackEnd, failed: &Failures, records: &[Record]) -> Markup {
    let cases = |wanted| backend.own(records).filter(|own| class_of(own.status) == wanted).count();
    // A qualification gives its verdicts to geometries, and a plain run to cases.
    let tiles = Standing::ALL.map(|standing| match (summary.tier, standing) {
        (Some(_), _) => (backend.count(standing), format!("geometries {}", summary.word(standing))),
        (None, Standing::NotCovered) => (cases(class(standing)), "cases not judged".to_owned()),
        (None, _) => (cases(class(standing)), format!("cases {}", summary.word(standing))),
    });
    html! {
        section.card {
            h2 { (printable(&backend.name)) ": " (answer(failed, cases(class(Standing::Qualified)))) }
            div.totals {
                @for (standing, (count, label)) in Standing::ALL.into_iter().zip(tiles) {
                    div.(class(standing)).none[count == 0] { b { (count) } (label) }
                }
            }
            @if let Some(model) = &summary.model {
                p.condition { b { "The model's kernels: " } (model.standings(summary, backend)) }
            }
            (facts(backend.facts()))
            p.hint { "Cases: " (counts(backend.own(records))) }
        }
    }
}

/// The result of one back end, in a sentence.
fn answer(failed: &Failures, passed: usize) -> String {
    let [faults, arithmetic, known] =
        [&failed.faults, &failed.arithmetic, &failed.known].map(|groups| cases_in(groups));
    let mut parts = vec![match (faults, passed + arithmetic + known) {
        (0, 0) => "no case was judged".to_owned(),
        (0, _) if known > 0 => "no new fault was found".to_owned(),
        (0, _) => "no fault was found".to_owned(),
        _ => format!(
            "{} of fault, in {}",
            counted(failed.faults.len(), "kind"),
            counted(faults, "case")
        ),
    }];
    parts.extend(
        (arithmetic > 0).then(|| format!("coarse arithmetic in {}", counted(arithmetic, "case"))),
    );
    parts.extend((known > 0).then(|| counted(known, "known failure")));
    parts.join("; ")
}

fn filters(summary: &Summary, has_faults: bool) -> Markup {
    html! {
        form #filters hidden {
            input name="text" type="search" aria-label="Filter"
                placeholder="Filter by operation, geometry or case";
            select name="verdict" aria-label="Verdict" {
                option value="" { "every verdict" }
                @for standing in Standing::ALL {
                    option value=(class(standing)) { (summary.word(standing)) }
                }
            }
            select name="backend" aria-label="Back end" {
                option value="" { "every back end" }
                @for backend in &summary.backends {
                    option value=(printable(&backend.name)) { (printable(&backend.name)) }
                }
            }
            button type="reset" { "Clear" }
            @if has_faults { a.bad href="#failures" { "Faults" } }
            a href="#matrix" { "Operations" }
            a href="#cases" { "Cases" }
        }
    }
}

fn kernels(summary: &Summary) -> Markup {
    let Some(model) = &summary.model else { return html! {} };
    html! {
        div #kernels {
            h2 { "Kernels of " (printable(&model.title())) }
            table {
                thead { tr {
                    th { "kernel" } th { "layers" }
                    @for backend in &summary.backends { th { (printable(&backend.name)) } }
                    th { "operation" } th { "geometry" }
                } }
                tbody { @for one in &model.kernels { tr {
                    td { (printable(&one.kernel.name)) }
                    td { (one.kernel.layers_in_short()) }
                    @for backend in &summary.backends {
                        td.(class(one.on(backend))) { span.status { (summary.word(one.on(backend))) } }
                    }
                    td { (printable(one.kernel.operation.as_deref().unwrap_or_default())) }
                    td { (printable(&one.kernel.details())) }
                } } }
            }
        }
    }
}

fn matrix(summary: &Summary) -> Markup {
    let with = |has: fn(&Cell) -> bool| {
        let all = summary.backends.iter().flat_map(|backend| &backend.operations);
        BTreeSet::from_iter(all.filter(|(_, cells)| cells.values().any(has)).map(|(op, _)| op))
    };
    let failed = with(|cell| cell.verdict == Standing::Failed);
    let judged = with(|cell| cell.passed > 0 || cell.failed > 0);
    let operations = failed.iter().chain(judged.difference(&failed)).copied();
    let unjudged = Vec::from_iter(with(|_| true).difference(&judged).map(|op| op.as_str()));
    html! {
        section #matrix {
            h2 { "Operations and geometries " span.shown {} }
            p.hint {
                @if let Some(tier) = summary.tier {
                    "A geometry is qualified only if all of its cases in the tier " (tier) " ran and passed. "
                }
                "A geometry is a set of sizes, often those of a published model. Choose one to see its cases. \"Error caught\" is the smallest relative error of "
                "the main output that would fail a case: the median over the passing cases, and the worst."
            }
            table {
                thead { tr {
                    th { "operation" }
                    @for backend in &summary.backends {
                        th data-backend=(printable(&backend.name)) { (printable(&backend.name)) }
                    }
                } }
                tbody { @for op in operations { tr {
                    th scope="row" { (printable(op)) }
                    @for backend in &summary.backends {
                        td data-backend=(printable(&backend.name)) {
                            @for (name, cell) in failed_first(backend, op) {
                                (chip(summary, op, name, cell))
                            }
                            @let caught = backend.conditions.error_caught(op);
                            @if !caught.is_empty() { div.hint { "error caught: " (caught) } }
                        }
                    }
                } } }
            }
            @if !unjudged.is_empty() {
                p.hint { b { "Not covered, since no case was judged: " } (printable(&unjudged.join(", "))) }
            }
        }
    }
}

fn failed_first<'a>(backend: &'a BackEnd, op: &str) -> Vec<(&'a String, &'a Cell)> {
    let mut cells = Vec::from_iter(backend.operations.get(op).into_iter().flatten());
    cells.sort_by_key(|(_, cell)| cell.verdict != Standing::Failed);
    cells
}

fn chip(summary: &Summary, op: &str, geometry: &str, cell: &Cell) -> Markup {
    let word = summary.word(cell.verdict);
    let used = cell.budget_used;
    let passed = cell.passed.saturating_sub(cell.loose);
    html! {
        button.item.(class(cell.verdict)) data-cell=(printable(&format!("{op}/{geometry}/")))
            title=(format!("{word}: {}; budget used {used:.2}", cell.describe())) {
            (printable(geometry))
            @if cell.verdict != Standing::Qualified { small { (passed) "/" (cell.cases) } }
        }
    }
}

pub fn cell_of(record: &Record) -> String {
    printable(&format!("{}/{}/", record.op, record.cell_name()))
}

fn unsupported(summary: &Summary, records: &[Record]) -> Markup {
    let cases = records.iter().filter(|record| record.status == Status::Unsupported).count();
    html! {
        @if cases > 0 {
            details #unsupported {
                summary { h2 { "Not judged: " (counted(cases, "unsupported case")) } }
                table {
                    thead { tr { th.number { "cases" } th { "back end" } th { "reason" } } }
                    tbody { @for backend in &summary.backends {
                        @for (count, reason) in refusals(backend.own(records)) { tr {
                            td.number { (count) } td { (printable(&backend.name)) } td { (printable(&reason)) }
                        } }
                    } }
                }
            }
        }
    }
}

fn terms(summary: &Summary) -> Markup {
    html! {
        @for backend in &summary.backends {
            @let terms = backend.conditions.terms();
            @if !terms.is_empty() {
                h2 { "What the verdicts of " (printable(&backend.name)) " rest on" }
                @for (label, text) in terms { p.condition { b { (label) ": " } (printable(&text)) } }
            }
        }
    }
}

fn cases(records: &[Record], failures: &[&Record]) -> Markup {
    let is_shown_above = |record: &&Record| class_of(record.status) == class(Standing::Failed);
    let is_listed = |record: &&Record| !record.sweep && missing_kernel(record).is_none();
    let others = records.iter().filter(|record| is_listed(record) && !is_shown_above(record));
    let swept = records.iter().filter(|record| record.sweep).count();
    html! {
        section #cases {
            h2 { "Cases " span.shown {} }
            p.hint {
                "The columns give the largest error as a share of its bound, and the RMS error as a share of its limit. "
                "Either fails above 1. A correctly rounded tie uses nearly all of its bound, and an "
                "exact output none. Choose a heading to sort."
                @if swept > 0 {
                    " Of the sweep's " (swept) " cases, only the failures above are listed; the JSONL report has all."
                }
            }
            table {
                thead { tr {
                    @for heading in ["case", "back end", "status", "bound used", "RMS used"] {
                        th { button { (heading) } }
                    }
                } }
                tbody {
                    @for record in failures { (case(record, true)) }
                    @for record in others { (case(record, false)) }
                }
            }
        }
    }
}

fn case(record: &Record, is_failure: bool) -> Markup {
    let outputs = &record.outputs;
    let backend = printable(record.backend_name());
    html! {
        tr.item.(class_of(record.status)) data-backend=(backend) data-cell=(cell_of(record)) {
            td {
                span.id { (printable(&record.title())) }
                @if record.status == Status::Unsupported {
                    div.hint { (printable(record.reason.as_deref().unwrap_or_default())) }
                }
                @if let Some(error) = record.detectable_error().filter(|_| record.loose.is_some()) {
                    div.hint { "too loose to count: the smallest error caught is " (percent(error)) }
                }
                @if record.varies { div.hint { "the bits differ from run to run" } }
            }
            td { (backend) }
            td {
                @if is_failure { a.status href={ "#" (failures::anchor(record)) } { (record.status) } }
                @else { span.status { (record.status) } }
            }
            (share(outputs.iter().map(|output| output.bound_used).reduce(f64::max)))
            (share(outputs.iter().map(|output| output.rms_used).reduce(f64::max)))
        }
    }
}

/// A number and its bar.
fn share(used: Option<f64>) -> Markup {
    let Some(used) = used else { return html! { td.share {} } };
    let text = match used {
        ..100.0 => format!("{used:.2}"),
        f64::INFINITY => "∞".to_owned(),
        _ => format!("{used:.0e}"),
    };
    html! { td.share.over[used > 1.0] style=(format!("--used:{:.2}", used.min(1.0))) { (text) } }
}
