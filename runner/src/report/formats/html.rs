//! One self-contained HTML page. It is complete without its script, which only filters and sorts.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kernproof_judge::{describe_sensitivity, percent};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{failures, plot, refusals};
use crate::report::summary::{Cell, Standing};
use crate::report::{BackEnd, Groups, Record, Status, Summary, counts, printable};

/// The page loads nothing, wherever it is served from.
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";
const OPEN_FAILURES: usize = 3;

pub fn render(summary: &Summary, records: &[Record]) -> Result<String> {
    let title = printable(&summary.title());
    let (failures, sweeps) = failures_to_show(records);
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
                        @for backend in &summary.backends { (card(summary, backend, records)) }
                    }
                }
                (filters(summary, failures.len()))
                main {
                    (kernels(summary))
                    (matrix(summary))
                    @if !failures.is_empty() {
                        section #failures {
                            h2 { "Failures " span.shown {} }
                            (sweep_failures(sweeps))
                            @for (at, record) in failures.iter().enumerate() { (failure(at, record)) }
                        }
                    }
                    (unsupported(records))
                    (cases(records, &failures))
                }
                script { (PreEscaped(include_str!("page.js"))) }
            }
        }
    };
    Ok(page.into_string())
}

/// One fault can fail thousands of a sweep's cases, so only the first of each kind is shown in full.
fn failures_to_show(records: &[Record]) -> (Vec<&Record>, BTreeMap<&str, Groups>) {
    let mut sweeps: BTreeMap<&str, Groups> = BTreeMap::new();
    let mut shown = failures(records);
    shown.retain(|record| {
        !record.sweep || sweeps.entry(record.backend_name()).or_default().add(record)
    });
    (shown, sweeps)
}

fn sweep_failures(sweeps: BTreeMap<&str, Groups>) -> Markup {
    html! {
        @if !sweeps.is_empty() {
            p.hint { "The failures of the sweep, by cause. The first of each is shown below." }
            table #causes {
                thead { tr { th.number { "cases" } th { "back end" } th { "cause" } th { "all have" } } }
                tbody { @for (backend, groups) in sweeps { @for group in groups.gathered() { tr {
                    td.number { (group.count) } td { (printable(backend)) }
                    td { (printable(&group.what)) } td { (printable(&group.shared)) }
                } } } }
            }
        }
    }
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

fn card(summary: &Summary, backend: &BackEnd, records: &[Record]) -> Markup {
    html! {
        section.card {
            h2 { (printable(&backend.name)) }
            p.hint { "Geometries:" }
            div.totals {
                @for standing in Standing::ALL {
                    @let count = backend.count(standing);
                    div.(class(standing)).none[count == 0] { b { (count) } (summary.word(standing)) }
                }
            }
            (facts(backend.facts()))
            p.hint { "Cases: " (counts(backend.own(records))) }
            @for (label, text) in backend.conditions.lines() {
                p.condition { b { (label) ": " } (printable(&text)) }
            }
        }
    }
}

fn filters(summary: &Summary, failures: usize) -> Markup {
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
            a href="#matrix" { "Matrix" }
            @if failures > 0 { a.bad href="#failures" { "Failures" } }
            a href="#cases" { "Cases" }
        }
    }
}

fn kernels(summary: &Summary) -> Markup {
    let Some(model) = &summary.model else { return html! {} };
    html! {
        details #kernels open {
            summary { h2 { "Kernels of " (printable(&model.title())) } }
            @for backend in &summary.backends {
                p.hint { (printable(&backend.name)) ": " (model.standings(summary, backend)) }
            }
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
    let operations =
        BTreeSet::from_iter(summary.backends.iter().flat_map(|backend| backend.operations.keys()));
    html! {
        section #matrix {
            h2 { "Operations and geometries " span.shown {} }
            p.hint {
                @if let Some(tier) = summary.tier {
                    "A geometry is qualified only if all of its cases in the tier " (tier) " ran and passed. "
                }
                "Choose a geometry to see its cases. \"Error caught\" is the smallest relative error of "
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
                            @for (name, cell) in backend.operations.get(op).into_iter().flatten() {
                                (chip(summary, op, name, cell))
                            }
                            @let caught = backend.conditions.error_caught(op);
                            @if !caught.is_empty() { div.hint { "error caught: " (caught) } }
                        }
                    }
                } } }
            }
        }
    }
}

fn chip(summary: &Summary, op: &str, geometry: &str, cell: &Cell) -> Markup {
    let word = summary.word(cell.verdict);
    let used = cell.budget_used;
    let counted = cell.passed.saturating_sub(cell.loose);
    html! {
        button.item.(class(cell.verdict)) data-cell=(printable(&format!("{op}/{geometry}/")))
            title=(format!("{word}: {}; budget used {used:.2}", cell.describe())) {
            (printable(geometry))
            @if cell.verdict != Standing::Qualified { small { (counted) "/" (cell.cases) } }
        }
    }
}

fn cell_of(record: &Record) -> String {
    printable(&format!("{}/{}/", record.op, record.cell_name()))
}

fn failure(at: usize, record: &Record) -> Markup {
    let diagnosis = &record.diagnosis;
    let backend = printable(record.backend_name());
    html! {
        details.item.bad id={ "failure-" (at) } open[at < OPEN_FAILURES]
            data-backend=(backend) data-cell=(cell_of(record)) {
            summary {
                span.status { (record.status) }
                span.id { (printable(&record.title())) }
                span.hint {
                    (backend)
                    @if let Some(cause) = diagnosis.causes.first() { " · " (printable(&cause.name)) }
                }
            }
            div.finding {
                dl {
                    @if let Some(known) = &record.known { dt { "known" } dd { (printable(known)) } }
                    @if let Some(step) = &record.failed_step { dt { "step" } dd { (printable(step)) } }
                    @if let Some(reason) = &record.reason { dt { "what" } dd { (printable(reason)) } }
                    @if !diagnosis.pattern.is_empty() {
                        dt { "where" } dd { (printable(&diagnosis.pattern.join("; "))) }
                    }
                    @for (at, cause) in diagnosis.causes.iter().enumerate() {
                        dt { @if at == 0 { "why" } @else { "or" } }
                        dd { b { (printable(&cause.name)) } ": " (printable(&cause.explanation)) }
                    }
                    @if let Some(line) = describe_sensitivity(&record.outputs) {
                        dt { "budget" } dd { (printable(&line)) }
                    }
                    @if !record.log.is_empty() { dt { "printed" } dd { (printable(&record.log)) } }
                    @if let Some(rerun) = &record.rerun {
                        dt { "rerun" } dd { code.rerun { (printable(rerun)) } }
                    }
                }
                @if let Some(map) = &diagnosis.heat_map { (plot::heat_map(map)) }
            }
        }
    }
}

fn unsupported(records: &[Record]) -> Markup {
    let refusals = refusals(records);
    html! {
        @if !refusals.is_empty() {
            details #unsupported {
                summary { h2 { "Why cases are unsupported" } }
                table {
                    thead { tr { th.number { "cases" } th { "back end" } th { "reason" } } }
                    tbody { @for ((backend, reason), count) in refusals { tr {
                        td.number { (count) } td { (printable(backend)) } td { (printable(reason)) }
                    } } }
                }
            }
        }
    }
}

fn cases(records: &[Record], failures: &[&Record]) -> Markup {
    let is_shown_above = |record: &&Record| class_of(record.status) == class(Standing::Failed);
    let others = records.iter().filter(|record| !record.sweep && !is_shown_above(record));
    let swept = records.iter().filter(|record| record.sweep).count();
    html! {
        section #cases {
            h2 { "Cases " span.shown {} }
            p.hint {
                "The largest error as a share of its bound, and the RMS error as a share of its limit. "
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
                    @for (at, record) in failures.iter().enumerate() { (case(record, Some(at))) }
                    @for record in others { (case(record, None)) }
                }
            }
        }
    }
}

fn case(record: &Record, failure: Option<usize>) -> Markup {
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
                @if let Some(at) = failure { a.status href={ "#failure-" (at) } { (record.status) } }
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
