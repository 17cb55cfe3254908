//! A report opens with the answer: the faults by cause, the worst first, and then what was not judged.

use serde_json::{Value, json};

use crate::Scratch;
use kernproof_tests::{Run, kernproof};

fn wrong(id: &str, cause: &str, times: f64) -> Value {
    let output = json!({
        "op": "attention", "name": "out", "elements": 9, "outside": 1, "bound_used": times, "rms_used": 0.5
    });
    json!({
        "id": format!("attention/{id}"), "op": "attention", "status": "wrong", "reason": "it is off",
        "outputs": [output], "causes": [{"name": cause, "explanation": "why"}]
    })
}

fn with(mut line: Value, more: Value) -> Value {
    line.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    line
}

/// The terminal, the Markdown and the page of a report with these lines.
fn documents(lines: &[Value]) -> [String; 3] {
    let scratch = Scratch::new();
    scratch.file("r.jsonl", String::from_iter(lines.iter().map(|line| format!("{line}\n"))));
    let run = scratch.report("merge r.jsonl --markdown md --html html").finish().expect(1, &[]);
    let summary = run.stdout.split_once("failures by cause").unwrap().1.to_owned();
    [summary, scratch.text("md"), scratch.text("html")]
}

#[test]
fn the_worst_fault_comes_first_however_rare_it_is() {
    let rounding = json!({
        "measured": {"p": "e4m3"},
        "causes": [{"name": "p-in-fp8", "explanation": "why", "passes_with": {"p": "e4m3"}}]
    });
    let lines = [
        json!({"id": "cast/a", "op": "cast", "status": "unsupported", "reason": "no odd sizes"}),
        with(wrong("known", "old", 500.0), json!({"status": "known-failure", "known": "bug 7"})),
        with(wrong("rounding", "p-in-fp8", 900.0), rounding),
        with(wrong("unusual", "no-tokens", 1e6), json!({"tags": ["no-tokens"]})),
        wrong("slight-1", "sink-ignored", 1.2),
        wrong("slight-2", "sink-ignored", 1.3),
        json!({"id": "attention/c", "op": "attention", "status": "crash", "reason": "illegal address"}),
        wrong("large", "keys-added", 20.0),
        with(wrong("largest", "odd-strides", 209.0), json!({"tags": ["odd-strides"]})),
    ];
    let order = [
        "odd-strides",
        "209 times the budget",
        "keys-added",
        "illegal address",
        "sink-ignored",
        "no-tokens",
        "p-in-fp8",
        "bug 7",
        "no odd sizes",
    ];
    for text in documents(&lines) {
        let place = |phrase| text.find(phrase).unwrap_or_else(|| panic!("no {phrase} in {text}"));
        assert!(order.iter().skip(1).map(|phrase| place(*phrase)).is_sorted(), "{text}");
        assert!(place(order[0]) < place(order[2]), "{text}");
    }
}

#[test]
fn operations_with_nothing_to_report_share_a_line() {
    let absent = (0..20).map(|at| {
        let reason = format!("there is no kernel for absent{at}");
        json!({"id": format!("absent{at}/a"), "op": format!("absent{at}"), "status": "unsupported", "reason": reason})
    });
    let right = (0..20).map(
        |at| json!({"id": format!("right{at}/a"), "op": format!("right{at}"), "status": "pass"}),
    );
    let failed = [wrong("a", "keys-added", 20.0), wrong("b", "keys-added", 30.0)];
    let [summary, _, page] = documents(&Vec::from_iter(absent.chain(right).chain(failed)));
    assert!(summary.lines().count() < 18, "{summary}");
    assert!(summary.contains("20 x there is no kernel for absent0, absent1, absent10 and 17 more"));
    assert!(summary.contains("no failure in 20 operations: right0, "), "{summary}");
    assert!(page.contains("1 kind of fault, in 2 cases") && page.contains("<b>20</b>cases passed"));
    assert_eq!(page.matches("absent7").count(), 1);
}

#[cfg(unix)]
#[test]
fn what_a_worker_prints_loses_its_colours() {
    let script =
        r#"echo '{"protocol": 1}'; read -r x; printf '\033[1;31mKeyError\033[0m: k' >&2; exit 1"#;
    let scratch = Scratch::new();
    scratch.file("w.sh", script);
    let mut command = kernproof!("run", "mla_page_bytes/v4-fp8/page2/valid");
    command.arg("--backend=exec:sh w.sh").current_dir(scratch.path(""));
    command.finish().expect(1, &["KeyError: k"]);
}

#[test]
fn listing_adapters_needs_no_desktop() {
    let mut command = kernproof!("devices");
    let output =
        command.env_remove("XDG_RUNTIME_DIR").env_remove("WAYLAND_DISPLAY").output().unwrap();
    assert!(output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("XDG"));
}
