//! Damages good input, for fuzzing its readers. The damage follows from the seed.

use fastrand::Rng;
use serde_json::{Value, json};

/// `KERNPROOF_FUZZ=100` makes each fuzz test a hundred times as long.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..usual * std::env::var("KERNPROOF_FUZZ").map_or(1, |factor| factor.parse().unwrap())
}

const NUMBERS: [i64; 14] =
    [0, 1, -1, 2, 3, 7, 16, 255, 65_537, 1 << 24, 1 << 31, 1 << 40, i64::MAX, i64::MIN];

pub fn number(rng: &mut Rng) -> i64 {
    NUMBERS[rng.usize(..NUMBERS.len())]
}

/// Flips, overwrites, drops, repeats or cuts off some bytes.
pub fn bytes(rng: &mut Rng, bytes: &mut Vec<u8>) {
    let at = rng.usize(..=bytes.len());
    let end = bytes.len().min(at + rng.usize(1..=8));
    match rng.u8(..8) {
        0 | 1 => bytes[at..end].iter_mut().take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
        2 | 3 => rng.fill(&mut bytes[at..end]),
        4 => bytes[at..end].fill(0xFF),
        5 => drop(bytes.drain(at..end)),
        6 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
        _ => bytes.truncate(at),
    }
}

/// Replaces, drops or repeats one value at any depth, so that the result is still JSON.
pub fn json(rng: &mut Rng, value: &mut Value) {
    let goes_deeper = rng.u8(..8) > 0;
    match value {
        Value::Object(map) if !map.is_empty() => {
            let key = map.keys().nth(rng.usize(..map.len())).unwrap().clone();
            if goes_deeper { json(rng, &mut map[&key]) } else { drop(map.remove(&key)) }
        }
        Value::Array(items) if !items.is_empty() => {
            let at = rng.usize(..items.len());
            match rng.u8(..6) {
                0 => drop(items.remove(at)),
                1 => items.push(items[at].clone()),
                _ => json(rng, &mut items[at]),
            }
        }
        Value::Number(_) if goes_deeper => *value = number(rng).into(),
        Value::Bool(flag) if goes_deeper => *flag = !*flag,
        _ => {
            let others = json!([
                null,
                true,
                -0.5,
                1e308,
                u64::MAX,
                [],
                [0],
                {},
                "",
                "é\u{0}\u{1b}",
                "out",
                "lse",
                "f64",
                "u8",
                "e4m3",
                "i64",
                "F32",
                "U8",
                "I32",
                "done",
                "wrong",
                "pass"
            ]);
            *value = rng.choice(others.as_array().unwrap()).unwrap().clone();
        }
    }
}
