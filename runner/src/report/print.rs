//! Everything that the command prints. Text from outside is escaped, and no write panics.

use std::io::{ErrorKind, Write};
use std::sync::OnceLock;

use anyhow::{Result, bail};

const NOT_IN_XML: [char; 2] = ['\u{fffe}', '\u{ffff}'];

/// The first error in writing to stdout.
static WRITE_ERROR: OnceLock<std::io::Error> = OnceLock::new();

/// Prints a line. A reader that has gone away, as `head` does, is no reason to stop. Any other
/// error is kept for [`check_printed`], so that a run still writes its reports.
pub fn say(text: &str) {
    match writeln!(std::io::stdout(), "{}", printable(text)) {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => drop(WRITE_ERROR.set(cause)),
        _ => {}
    }
}

/// Fails if something that was printed did not arrive.
pub fn check_printed() -> Result<()> {
    match WRITE_ERROR.get() {
        Some(cause) => bail!("cannot write to stdout: {cause}"),
        None => Ok(()),
    }
}

/// Prints a line of JSON, with the escapes that JSON has for what [`say`] would escape.
pub fn say_json(value: &impl serde::Serialize) -> serde_json::Result<()> {
    say(&escaped(&serde_json::to_string(value)?, |c| format!("\\u{:04x}", u32::from(c))));
    Ok(())
}

/// Prints a line to stderr. If that fails, there is nowhere left to say so.
pub fn note(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(text));
}

pub fn warn(text: &str) {
    note(&format!("warning: {text}"));
}

/// The lines of a table, each of whose columns is as wide as its longest cell.
pub fn aligned(headings: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> Vec<String> {
    let rows = Vec::from_iter(std::iter::once(headings).chain(rows));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = Vec::from_iter((0..rows[0].len()).filter_map(width));
    let padded = |(cell, width): (&String, &usize)| {
        cell.replace(['\n', '\t'], " ") + &" ".repeat(width + 2 - cell.chars().count())
    };
    let line = |row: &Vec<String>| String::from_iter(row.iter().zip(&widths).map(padded));
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
}

/// A number with its noun, as in "1 case" and "2 cases".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Escapes control characters, so that a file name or a worker's message cannot steer the terminal.
pub fn printable(text: &str) -> String {
    escaped(text, |c| c.escape_default().to_string())
}

fn escaped(text: &str, escape: fn(char) -> String) -> String {
    let is_safe = |c: char| !(c.is_control() || NOT_IN_XML.contains(&c)) || c == '\n' || c == '\t';
    text.chars().map(|c| if is_safe(c) { c.to_string() } else { escape(c) }).collect()
}
