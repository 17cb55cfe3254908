//! Keeps the tables of knobs in `docs/cases.md` in step with the recipes.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::path::Path;

use serde_json::{Value, json};

use crate::description::common_knobs;
use crate::knobs::{Knob, KnobSet, PARAMS};
use crate::ops;

const MARKER: &str =
    "<!-- `cargo test -p kernproof-cases knob_docs` writes the rest of this page. -->\n\n";

#[test]
fn the_documented_knobs_are_those_of_the_recipes() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/cases.md");
    let page = std::fs::read_to_string(&path).unwrap().replace('\r', "");
    let (written, generated) = page.split_once(MARKER).expect("the page has the marker");
    if generated != knob_tables() {
        std::fs::write(&path, [written, MARKER, &knob_tables()].concat()).unwrap();
        panic!("docs/cases.md was out of date, and has been rewritten");
    }
}

/// The common keys, and the knobs of every operation and pipeline, as Markdown.
fn knob_tables() -> String {
    let mut text = format!("### Common keys\n\n{}", table(&rows(common_knobs())));
    // Operations with the same knobs and designs share a section.
    let mut sections: Vec<(Vec<String>, String)> = Vec::new();
    for recipe in ops::recipes() {
        let mut body = rows(&recipe.knobs);
        let borrowed = recipe.knobs.keys().filter_map(|key| key.strip_prefix(PARAMS));
        let borrowed = borrowed.filter(|name| !recipe.param_defaults.contains_key(*name));
        body += &sentence("Parameters of other operations that it reads", borrowed);
        let designs = Vec::from_iter(recipe.designs.iter().map(|design| json!(design)));
        body += &sentence("Designs", designs.iter().filter_map(Value::as_str));
        let name = format!("`{}`", recipe.name());
        match sections.iter_mut().find(|(_, other)| *other == body) {
            Some((names, _)) => names.push(name),
            None => sections.push((vec![name], body)),
        }
    }
    for pipeline in ops::pipelines() {
        sections.push((vec![format!("The pipeline `{}`", pipeline.switch)], rows(&pipeline.knobs)));
    }
    // Many operations share knobs. Each row stands in the first section that has it.
    let mut homes: HashMap<&str, &str> = HashMap::new();
    for (names, body) in &sections {
        let (mut new, mut rest) = (String::new(), String::new());
        let mut repeated: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for line in body.split_inclusive('\n') {
            let key = line.strip_prefix("| `").and_then(|row| row.split('`').next());
            match (key, homes.get(line).copied()) {
                (None, _) => rest += line,
                (Some(key), Some(home)) => repeated.entry(home).or_default().push(key),
                (Some(_), None) => {
                    homes.insert(line, &names[0]);
                    new += line;
                }
            }
        }
        let refer =
            |(home, keys): (&str, Vec<&str>)| sentence(&format!("As for {home}"), keys.into_iter());
        let repeated = String::from_iter(repeated.into_iter().map(refer));
        let _ = write!(text, "### {}\n\n{}{repeated}{rest}", names.join(", "), table(&new));
    }
    text.trim_end().to_owned() + "\n"
}

fn sentence<'a>(label: &str, names: impl Iterator<Item = &'a str>) -> String {
    let names = Vec::from_iter(names.map(|name| format!("`{name}`")));
    if names.is_empty() { String::new() } else { format!("{label}: {}.\n\n", names.join(", ")) }
}

fn rows(knobs: &KnobSet) -> String {
    knobs.own().map(|(key, knob)| row(key, knob)).collect()
}

fn table(rows: &str) -> String {
    if rows.is_empty() {
        return String::new();
    }
    format!("| key | default | limits | meaning |\n| --- | --- | --- | --- |\n{rows}\n")
}

fn row(key: &str, knob: &Knob) -> String {
    let default = match &knob.default {
        Value::Null | Value::Array(_) | Value::Object(_) => String::new(),
        scalar => format!("`{scalar}`"),
    };
    let limits = knob.limits.map(|(least, most)| format!("{least} to {most}")).unwrap_or_default();
    let mut meaning = knob.schema["description"].as_str().unwrap_or_default().to_owned();
    // The values of an enum that have doc comments are listed with them.
    for value in knob.schema["oneOf"].as_array().into_iter().flatten() {
        if let Some(description) = value["description"].as_str().filter(|_| !key.ends_with("dtype"))
        {
            let _ = write!(meaning, " `{}`: {description}", value["const"]);
        }
    }
    format!("| `{key}` | {default} | {limits} | {} |\n", meaning.replace('\n', " "))
}
