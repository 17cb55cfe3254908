//! Fuzzes the readers. Whatever they are given, they answer or refuse: they never panic or hang.

use std::collections::BTreeSet;

use fastrand::Rng;
use kernproof_cases::{Catalog, Filter};
use kernproof_tests::garble::{self, seeds};
use kernproof_tests::{Finished, Run, kernproof, read_lines};
use serde_json::{Value, json};

use crate::{Scratch, model};

const SMALL: &str = "attention/2q1kv-d8/prefill-3/bf16/normal";

#[track_caller]
fn assert_no_panic(run: &Finished, input: impl std::fmt::Display) {
    let is_calm = (0..=2).contains(&run.code) && !run.stderr.contains("panicked");
    assert!(is_calm, "exit {} on {input}\n{}", run.code, run.stderr);
}

#[test]
fn case_ids() {
    let catalog = Catalog::load(&[]).unwrap();
    let ids = Vec::from_iter(catalog.ids());
    let mut accepted = 0;
    for seed in seeds(3000) {
        let rng = &mut Rng::with_seed(seed);
        let id = garbled_id(rng, &ids);
        let read = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let _ = Filter::new(&id).map(|filter| filter.matches(&id));
            let case = catalog.unlisted(&id).ok()?;
            let _ = (case.tags(), case.hash());
            // Only the cheap ones are built, for the test's sake.
            (case.cost() < 21_000).then(|| drop(case.build(0)));
            Some(case.id)
        }));
        let read = read.unwrap_or_else(|_| panic!("on {id:?}"));
        accepted += u64::from(read.inspect(|read| assert_eq!(*read, id)).is_some());
    }
    let all = seeds(3000).end;
    assert!((all / 20..all * 19 / 20).contains(&accepted), "{accepted} of {all}");
}

fn garbled_id(rng: &mut Rng, ids: &[&str]) -> String {
    let segments =
        |rng: &mut Rng| Vec::from_iter(rng.choice(ids).unwrap().split('/').map(str::to_owned));
    let mut own = segments(rng);
    for _ in 0..rng.u8(1..3) {
        let (at, other) = (rng.usize(..own.len()), segments(rng));
        match rng.u8(..6) {
            0 => own[at] = rng.choice(other).unwrap(),
            1 => own.insert(at, rng.choice(other).unwrap()),
            2 => drop(own.remove(at)),
            3 => {
                let mut bytes = own[at].clone().into_bytes();
                garble::bytes(rng, &mut bytes);
                own[at] = String::from_utf8_lossy(&bytes).into_owned();
            }
            _ => {
                let numbers = own[at].split(|c: char| !c.is_ascii_digit());
                if let Some(old) = rng.choice(Vec::from_iter(numbers.filter(|n| !n.is_empty()))) {
                    own[at] = own[at].replacen(old, &garble::number(rng).to_string(), 1);
                }
            }
        }
    }
    own.join("/")
}

#[test]
fn tensor_files() {
    let (good, scratch) = (Scratch::new(), Scratch::new());
    let ids = [
        "attention/2q1kv-d16/chunk-3of9/bf16/paged4/normal",
        "kv_cache_write/2q1kv-d16/prefill-3/bf16/paged4/normal",
        "merge_attention_states/2q1kv-d8/prefill-3/bf16/parts2/normal",
        "moe_route/e64-top6/tokens-2/f32/normal",
        "mla_cache_encode/v32-fp8/prefill-1/f32/paged1/normal",
        "topk/latent-1h/decode-2from40/top8/normal",
    ];
    let mut originals = Vec::new();
    kernproof!("export", "-o", good.path("in")).args(ids).finish().expect(0, &[]);
    for input in files_under(&good.path("in")) {
        let output = good.path("out.safetensors");
        kernproof!("eval", input, "-o", output, "--backend=cpu").finish().expect(0, &[]);
        originals.push(std::fs::read(output).unwrap());
    }
    for seed in seeds(400) {
        let rng = &mut Rng::with_seed(seed);
        let original = rng.choice(&originals).unwrap();
        scratch.file(&format!("{seed}.safetensors"), garbled_file(rng, original));
    }
    let run = kernproof!("verify", scratch.path("")).report();
    assert_no_panic(&run, "the file after the last that is named");
    let refused = run.stderr.lines().filter(|line| line.starts_with("error: ")).count();
    assert_eq!((run.records.len() + refused) as u64, seeds(400).end, "{}", run.stderr);
    assert!(refused > 0 && BTreeSet::from_iter(run.statuses()) == ["pass", "wrong"].into());
}

fn files_under(path: &std::path::Path) -> BTreeSet<std::path::PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => [path.into()].into(),
    }
}

fn garbled_file(rng: &mut Rng, original: &[u8]) -> Vec<u8> {
    let (length, rest) = original.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let (mut header, mut data) = (serde_json::from_slice::<Value>(header).unwrap(), data.to_vec());
    let kind = rng.u8(..4);
    match kind {
        0 => garble::json(rng, &mut header),
        1 => {
            let case = &mut header["__metadata__"]["case"];
            let mut parsed = serde_json::from_str(case.as_str().unwrap()).unwrap();
            garble::json(rng, &mut parsed);
            *case = parsed.to_string().into();
        }
        // Indices and lengths are a small part of the data, so each tensor is as likely to be hit.
        2 => {
            let tensors = header.as_object().unwrap().values();
            let spans = Vec::from_iter(tensors.filter_map(|tensor| tensor.get("data_offsets")));
            let [start, end]: [usize; 2] =
                serde_json::from_value(rng.choice(spans).unwrap().clone()).unwrap();
            let at = start + rng.usize(..=end - start) / 4 * 4;
            let bytes = garble::number(rng).to_le_bytes();
            data[at..end].iter_mut().zip(&bytes[..4]).for_each(|(old, new)| *old = *new);
        }
        _ => {}
    }
    let header = header.to_string().into_bytes();
    let mut file = [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat();
    if kind == 3 {
        garble::bytes(rng, &mut file);
    }
    file
}

fn garbled_line(rng: &mut Rng, mut message: Value) -> Vec<u8> {
    let stays_json = rng.u8(..4) > 0;
    if stays_json {
        garble::json(rng, &mut message);
    }
    let mut line = format!("{message}\n").into_bytes();
    if !stays_json {
        garble::bytes(rng, &mut line);
    }
    line
}

/// The Nth process prints the file `N` of the folder, and nothing more. After the last comes the first.
fn playback(scratch: &Scratch) -> String {
    let script = r#"cd "$0"; read -r n <next; [ -e $n ] || n=0; echo $((n + 1)) >next; cat $n; exec cat >/dev/null"#;
    scratch.file("next", "0\n");
    format!("exec:{}", shell_words::join(["sh", "-c", script, scratch.path("").to_str().unwrap()]))
}

#[test]
fn replies_of_a_worker() {
    let scratch = Scratch::new();
    let replies = [
        json!({"status": "done", "buffers": [3], "omitted": ["lse"], "ms": 1.5, "result": {"a": 1}}),
        json!({"status": "done", "retyped": [["out", "f32"], ["lse", "f32"]], "buffers": [],
               "precision": {"p": "bf16", "exp_error": 1e-6}}),
        json!({"status": "failed", "reason": "why", "healthy": false}),
        json!({"status": "unsupported", "reason": "why"}),
    ];
    let count = seeds(200).end.min(u16::MAX.into());
    for seed in 0..=count {
        let rng = &mut Rng::with_seed(seed);
        let reply = rng.choice(&replies).unwrap().clone();
        // Bytes after a refusal would make it a crash.
        let most_bytes = if reply["status"] == "unsupported" { 0 } else { 20_000 };
        let mut payload = vec![0; rng.usize(..=most_bytes)];
        rng.fill(&mut payload);
        let stream = [b"{\"protocol\": 1}\n".to_vec(), garbled_line(rng, reply), payload];
        scratch.file(&seed.to_string(), stream.concat());
    }
    let run = crate::run(&[SMALL], &playback(&scratch)).arg(format!("--seeds={count}")).report();
    assert_no_panic(&run, format!("the reply after {} results", run.records.len()));
    assert_eq!(run.records.len() as u64, count, "{}", run.stderr);
    assert_eq!(BTreeSet::from_iter(run.statuses()), ["crash", "unsupported", "wrong"].into());
}

#[test]
fn greetings_of_a_worker() {
    let greeting = json!({
        "protocol": 1, "device": "a", "capability": 90,
        "hardware": {"vendor": "b", "name": "c", "driver": "1.2", "software": true},
        "operations": {"attention": {
            "precision": {"p": "bf16"}, "fixed": {"causal": true, "window_left": 2, "scale": 0.5},
            "supports": {"head_size": [8]}, "source": ["a.py", "f"],
        }},
    });
    let mut codes = BTreeSet::new();
    for seed in seeds(12) {
        let (scratch, line) =
            (Scratch::new(), garbled_line(&mut Rng::with_seed(seed), greeting.clone()));
        scratch.file("0", [&line[..], b"{\"status\": \"done\"}\n"].concat());
        let run = crate::run(&[SMALL], &playback(&scratch)).finish();
        assert_no_panic(&run, String::from_utf8_lossy(&line));
        codes.insert(run.code);
    }
    assert_eq!(codes, [1, 2].into());
}

#[test]
fn reports() {
    let scratch = Scratch::new();
    let good = scratch.path("good.jsonl");
    crate::run(&[SMALL], &model("zeros", "{}")).arg("--jsonl").arg(&good).finish().expect(1, &[]);
    let (record, mut codes) = (read_lines(&good).remove(0), BTreeSet::new());
    for seed in seeds(60) {
        let line = garbled_line(&mut Rng::with_seed(seed), record.clone());
        let mut merge = kernproof!("report", "merge", scratch.file("bad.jsonl", &line));
        let run = merge.args(["html", "junit", "markdown"].map(|to| format!("--{to}=/dev/null")));
        let run = run.finish();
        assert_no_panic(&run, String::from_utf8_lossy(&line));
        codes.insert(run.code);
    }
    assert!(codes.is_superset(&[1, 2].into()));
}
