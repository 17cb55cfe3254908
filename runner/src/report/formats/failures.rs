//! The part of the HTML page that says what is wrong: faults, coarse arithmetic and known failures.

use kernproof_judge::describe_sensitivity;
use maud::{Markup, html};
use xxhash_rust::xxh3::xxh3_64;

use super::html::cell_of;
use super::plot;
use crate::report::groups::{Failures, Gathered};
use crate::report::print::counted;
use crate::report::{BackEnd, Record, printable};

/// The worst faults are shown open.
const OPEN_FAULTS: usize = 3;
/// One fault can fail thousands of the sweep's cases, so only this many of a group are shown.
const MAX_SWEPT: usize = 3;

pub fn sections(all: &[(&BackEnd, Failures)]) -> Markup {
    let faults = Vec::from_iter(all.iter().flat_map(|(_, own)| &own.faults));
    let arithmetic = Vec::from_iter(all.iter().flat_map(|(_, own)| &own.arithmetic));
    let known = Vec::from_iter(all.iter().flat_map(|(_, own)| &own.known));
    html! {
        @if !faults.is_empty() {
            section #failures {
                h2 { "Faults, the worst first " span.shown {} }
                @for (at, one) in faults.iter().enumerate() { (group(one, "bad", at < OPEN_FAULTS)) }
            }
        }
        @if !arithmetic.is_empty() {
            section #arithmetic {
                h2 { "Coarse arithmetic " span.shown {} }
                @for (backend, _) in all { @for text in backend.conditions.arithmetic() {
                    p.caveat { (printable(&backend.name)) ": " (printable(&text)) }
                } }
                @for one in arithmetic { (group(one, "open", false)) }
            }
        }
        @if !known.is_empty() {
            section #known {
                h2 { "Known failures " span.shown {} }
                p.hint { "They are on a list of known failures, so they do not fail the run." }
                @for one in known { (group(one, "open", false)) }
            }
        }
    }
}

/// The members of a group that the page shows.
pub fn shown<'a>(group: &Gathered<'a>) -> impl Iterator<Item = &'a Record> {
    let is_shown = |(at, record): &(usize, &Record)| *at < MAX_SWEPT || !record.sweep;
    group.records.iter().copied().enumerate().filter(is_shown).map(|(_, record)| record)
}

/// The id of a failure's element. It is a hash, since a case's id may hold any text.
pub fn anchor(record: &Record) -> String {
    format!("failure-{:x}", xxh3_64(format!("{:?}", record.key()).as_bytes()))
}

fn group(group: &Gathered, class: &str, is_open: bool) -> Markup {
    let others = Vec::from_iter(shown(group).skip(1));
    let left_out = group.records.len() - 1 - others.len();
    html! {
        div.group.(class) {
            h3 { (printable(&group.what)) }
            p.hint {
                b { (group.harm()) } " · " (counted(group.records.len(), "case"))
                @if !group.shared.is_empty() { " · all have " (printable(&group.shared)) }
            }
            (failure(group.worst(), is_open))
            @if !others.is_empty() {
                details.more {
                    summary { (counted(group.records.len() - 1, "more case")) }
                    @for record in &others { (failure(record, false)) }
                    @if left_out > 0 {
                        p.hint { "The JSONL report has the other " (left_out) ", from the sweep." }
                    }
                }
            }
        }
    }
}

fn failure(record: &Record, is_open: bool) -> Markup {
    let diagnosis = &record.diagnosis;
    let backend = printable(record.backend_name());
    html! {
        details.item.bad id=(anchor(record)) open[is_open]
            data-backend=(backend) data-cell=(cell_of(record)) {
            summary {
                span.status { (record.status) }
                span.id { (printable(&record.title())) }
                span.hint { (backend) }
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
