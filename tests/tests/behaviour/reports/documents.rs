//! JUnit, Markdown and the HTML page.

use std::process::Command;

use kernproof_tests::{Run, kernproof, read_lines};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use serde_json::{Value, json};

use super::Machine;
use crate::Scratch;

const MARKUP: &str =
    "<img src=x onerror=\"document.title='hacked'\">]]></script>&amp; `a` ``` | [b](c) @d";
const SAYING: &str = "exec:sh -c 'cat said; exec cat >/dev/null'";
const CONTROLS: &str = "\u{0}\u{1b}[31m\u{7f}\u{ffff}\n```\n# e";

#[test]
fn names_and_messages_stay_text() {
    let scratch = Scratch::new();
    let text = format!("{MARKUP}{CONTROLS}");
    let run = run_saying(&scratch, &text);
    assert_eq!(read_lines(&scratch.path("jsonl"))[0]["reason"], text);
    for document in [run, scratch.text("junit"), scratch.text("markdown"), scratch.text("html")] {
        assert!(!document.contains(['\0', '\u{1b}', '\u{7f}', '\u{ffff}']), "{document}");
    }
    assert!(!scratch.text("html").contains("<img"));

    let junit = scratch.text("junit");
    let junit = roxmltree::Document::parse(&junit).unwrap();
    let error = junit.descendants().find(|node| node.has_tag_name("error")).unwrap();
    assert!(error.text().unwrap().contains(MARKUP));
    assert!(junit.descendants().all(|node| !node.has_tag_name("img")));

    let markdown = scratch.text("markdown");
    let mut in_block = false;
    let mut as_code = 0;
    for event in Parser::new_ext(&markdown, Options::all()) {
        match event {
            Event::Start(Tag::CodeBlock(_)) => in_block = true,
            Event::End(TagEnd::CodeBlock) => in_block = false,
            Event::Code(text) => as_code += usize::from(text.contains(MARKUP)),
            Event::Text(text) if in_block => as_code += usize::from(text.contains(MARKUP)),
            other => {
                let other = format!("{other:?}");
                assert!(!["img", "@d", "Link"].iter().any(|mark| other.contains(mark)), "{other}");
            }
        }
    }
    assert!(as_code >= 6, "{markdown}");
}

/// Writes each format, of a back end that calls its GPU `text` and fails with that message.
fn run_saying(scratch: &Scratch, text: &str) -> String {
    let hardware = json!({"vendor": text, "name": text, "driver": text, "compiler": text});
    let greeting = json!({"protocol": 1, "device": text, "hardware": hardware});
    scratch.file("said", format!("{greeting}\n{}\n", json!({"status": "failed", "reason": text})));
    let backend = format!("--backend={SAYING}");
    let mut command = kernproof!("run", "attention/3q1kv-d8/prefill-3/bf16/normal", backend);
    command.args(["jsonl", "junit", "markdown", "html"].map(|name| format!("--{name}={name}")));
    command.current_dir(scratch.path("")).finish().expect(1, &[]).stdout
}

#[test]
fn printed_json_stays_json() {
    let scratch = Scratch::new();
    let op = "a\u{7f}\u{85}\u{ffff}";
    let run = kernproof!("eval", scratch.file("a.jsonl", json!({"op": op}).to_string())).finish();
    let answer: Value = serde_json::from_str(&run.stdout).unwrap();
    assert!(answer["error"].as_str().unwrap().contains(op) && run.stdout.is_ascii());
}

#[test]
fn junit_counts_each_status() {
    let scratch = Scratch::new();
    scratch.run("--junit junit").quirks("one-nan@1,refuse@2,fail-f16@7").finish().expect(1, &[]);
    let text = scratch.text("junit");
    let junit = roxmltree::Document::parse(&text).unwrap();
    let count = |tag| junit.descendants().filter(|node| node.has_tag_name(tag)).count();
    assert_eq!(["testcase", "failure", "skipped", "error"].map(count), [7, 1, 1, 1]);
}

#[test]
fn a_document_that_cannot_be_written_is_refused_before_the_run() {
    let run = Scratch::new().run("--html absent/page").finish().expect(2, &["absent/page"]);
    assert_eq!(run.stdout, "");
}

/// What the expression gives, once the page has run its own script.
fn in_page(scratch: &Scratch, page: &str, expression: &str) -> Value {
    let probe = format!(
        "<script>const seen = JSON.stringify({expression});
         document.body.textContent = 'SEEN' + new TextEncoder().encode(seen) + 'SEEN';</script>"
    );
    let probed = scratch.file("probed.html", scratch.text(page) + &probe);
    let mut chromium =
        Command::new(std::env::var("KERNPROOF_CHROMIUM").unwrap_or("chromium".into()));
    chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--dump-dom"]);
    chromium.args(["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]);
    chromium.arg(format!("--user-data-dir={}", scratch.path("profile").display()));
    let dom = chromium.arg(probed).finish().expect(0, &[]).stdout;
    let bytes = dom.split("SEEN").nth(1).unwrap().split(',').map(|byte| byte.parse().expect(&dom));
    serde_json::from_slice(&bytes.collect::<Vec<u8>>()).unwrap()
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_filters_sorts_and_explains() {
    let scratch = Scratch::new();
    let mut command = scratch.qualify("-o q --repeat 1 --backend cpu");
    command.quirks("no-scale@5,refuse@1").finish().expect(1, &["1 wrong"]);
    let seen = in_page(&scratch, "q/index.html", include_str!("probe.js"));
    let wrong = "attention/5q1kv-d8/prefill-3/f16/normal";
    let expected = json!({
        "loaded": 0,
        "by_text": {"matrix": ["open", "good"], "cases": 6, "failures": 0},
        "by_verdict": {"matrix": ["bad"], "cases": 1, "failures": 1},
        "by_backend": {"matrix": ["good"], "cases": 4, "failures": 0},
        "by_click": {"matrix": ["bad"], "cases": 4, "failures": 1},
        "dearest": wrong,
        "labels": ["what", "where", "why", "budget", "rerun"],
        "heat_is_drawn": true,
    });
    assert_eq!(seen["page"], expected);

    let words = shell_words::split(seen["rerun"].as_str().unwrap()).unwrap();
    let mut rerun = Command::new(&words[0]);
    rerun.args(&words[1..]).current_dir(scratch.path("")).quirks("no-scale");
    rerun.finish().expect(1, &[wrong]);
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_shows_markup_as_text() {
    let scratch = Scratch::new();
    run_saying(&scratch, MARKUP);
    let expression = "[document.title, document.querySelector('.finding dd').textContent,
                       document.images.length, document.scripts.length]";
    let expected = json!([format!("kernproof run: {SAYING} on {MARKUP}"), MARKUP, 0, 2]);
    assert_eq!(in_page(&scratch, "html", expression), expected);
}
