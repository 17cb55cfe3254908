//! The pass rules of the peers. All compare with our f64 reference, which is at least as exact as theirs.

use anyhow::{Context, Result, bail};
use kernproof_judge::KernelResult;
use kernproof_reference::call::Call;
use kernproof_reference::{Expected, Params, Scope};
use serde::Deserialize;

use crate::Mutant;
use crate::step::{Attempt, Step};

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    /// An absolute and a relative tolerance; then the same for FP8 inputs.
    Close([f64; 2], [f64; 2]),
    /// At most twice the error of eager attention in the input's type, or three times with a soft cap.
    TwiceEager,
    /// An element fails if both errors are past 0.01. This share of the elements may.
    Elements(f64),
    /// The squared error over the squared output. Guard memory must be unchanged.
    Nmse(f64),
    /// The mean error over the mean magnitude.
    MeanError(f64),
    /// Codes within this share, and scales within 1e-5.
    Codes(f64),
    /// Distinct indices whose sorted scores are within this absolute or relative error of the best.
    Scores(f64),
}

pub struct Judge {
    rule: Rule,
    /// Of `TwiceEager`: the largest error that is allowed, and in a paged call the mean one.
    allowed: [f64; 2],
    /// Of `Scores`: each row's.
    scores: Vec<Vec<f64>>,
}

/// What the kernel left and what the reference has, element by element.
type Pairs = Vec<(f64, f64)>;

impl Rule {
    /// `None` if the rule fails the kernel without edits. It could then not tell a mutant from it.
    pub fn judge(self, step: &mut Step, eager: &Mutant) -> Result<Option<Judge>> {
        let mut judge = Judge { rule: self, allowed: [0.0; 2], scores: Vec::new() };
        match self {
            Self::TwiceEager => {
                let errors = match &step.attempt(eager)? {
                    Attempt::Left(after) => errors(step, after)?,
                    _ => errors(step, &step.baseline)?,
                };
                let call = step.call;
                let is_paged = call.inputs.contains_key("k_cache");
                let factors =
                    match (is_paged && has_fp8(call), call.params["softcap"] != 0.0 && !is_paged) {
                        (true, _) => [4.0, 3.0],
                        (_, true) => [3.0, f64::INFINITY],
                        _ => [2.0, if is_paged { 1.5 } else { f64::INFINITY }],
                    };
                judge.allowed =
                    [factors[0] * errors[0] + 1e-5, factors[1] * errors[1].max(f64::MIN_POSITIVE)];
            }
            Self::Scores(_) => judge.scores = scores(step)?,
            _ => {}
        }
        Ok(judge.passes(step, &step.baseline)?.then_some(judge))
    }
}

impl Judge {
    pub fn rejects(&self, step: &Step, attempt: &Attempt) -> Result<bool> {
        match attempt {
            Attempt::Crashed => Ok(true),
            Attempt::Left(after) => Ok(!self.passes(step, after)?),
            _ => Ok(false),
        }
    }

    /// Every comparison is written so that NaN fails it.
    fn passes(&self, step: &Step, after: &KernelResult) -> Result<bool> {
        let expected = step.expected()?;
        let output = |at: usize| pairs(step, after, &expected[at]);
        let close = |pairs: Pairs, [absolute, relative]: [f64; 2]| {
            pairs.iter().all(|(x, r)| (x - r).abs() <= absolute + relative * r.abs())
        };
        Ok(match self.rule {
            Rule::Close(usual, fp8) => {
                close(output(0)?, if has_fp8(step.call) { fp8 } else { usual })
            }
            Rule::TwiceEager => errors(step, after)?
                .iter()
                .zip(self.allowed)
                .all(|(error, allowed)| *error <= allowed),
            Rule::Elements(share) => {
                (0..expected.len()).map(output).collect::<Result<Vec<_>>>()?.iter().all(|pairs| {
                    let is_off = |(x, r): &&(f64, f64)| {
                        (x - r).abs() > 0.01 && (x - r).abs() / (r.abs() + 1e-8) > 0.01
                    };
                    pairs.iter().all(|(x, _)| x.is_finite())
                        && pairs.iter().filter(is_off).count() as f64 <= share * pairs.len() as f64
                })
            }
            Rule::Nmse(limit) => {
                let [error, size] = output(0)?
                    .iter()
                    .fold([0.0; 2], |sums, (x, r)| [sums[0] + (x - r).powi(2), sums[1] + x * x]);
                let strays = || {
                    Ok::<_, anyhow::Error>(step.evidence(after)?.stray_writes(expected).is_empty())
                };
                error <= limit * size && size.is_finite() && strays()?
            }
            Rule::MeanError(limit) => {
                let dtype = step.call.output(expected[0].name)?.dtype;
                let sum = |sums: [f64; 2], (x, r): &(f64, f64)| {
                    [sums[0] + (x - dtype.round(*r)).abs(), sums[1] + r.abs()]
                };
                let [error, size] = output(0)?.iter().fold([0.0; 2], sum);
                error < limit * size
            }
            Rule::Codes(share) => {
                close(output(0)?, [1e-8, share]) && close(output(1)?, [1e-8, 1e-5])
            }
            Rule::Scores(limit) => {
                let (pairs, width) = (output(0)?, expected[0].elements.ncols());
                pairs
                    .chunks(width)
                    .zip(&self.scores)
                    .all(|(row, scores)| is_near_best(row, scores, limit))
            }
        })
    }
}

fn has_fp8(call: &Call) -> bool {
    call.inputs.values().any(|view| view.dtype.is_fp8())
}

fn pairs(step: &Step, after: &KernelResult, expected: &Expected) -> Result<Pairs> {
    let evidence = step.evidence(after)?;
    let got = evidence.returned[expected.name];
    let mut row = vec![0.0; expected.elements.ncols()];
    let mut pairs = Vec::new();
    for (start, elements) in expected.starts.iter().zip(expected.elements.rows()) {
        got.read(*start, &mut row);
        pairs.extend(row.iter().zip(elements).map(|(x, element)| (*x, element.value)));
    }
    Ok(pairs)
}

/// The largest and the mean distance of `out` from the rounded reference.
fn errors(step: &Step, after: &KernelResult) -> Result<[f64; 2]> {
    let (pairs, dtype) =
        (pairs(step, after, &step.expected()?[0])?, step.call.output("out")?.dtype);
    let errors = pairs
        .iter()
        .map(|(x, r)| (x - dtype.round(*r)).abs())
        .map(|error| if error.is_nan() { f64::INFINITY } else { error });
    Ok(errors
        .fold([0.0; 2], |[most, mean], error| [most.max(error), mean + error / pairs.len() as f64]))
}

fn scores(step: &Step) -> Result<Vec<Vec<f64>>> {
    match step.call.op.as_str() {
        "topk" => {
            let inputs = step.call.inputs(step.before)?;
            let logits = inputs.get("logits").context("there are no logits")?;
            let end = |name: &str, row: usize| inputs.get(name).map(|ends| ends.get(row) as usize);
            let visible = |row: usize| {
                let range =
                    end("k_start", row).unwrap_or(0)..end("k_end", row).unwrap_or(usize::MAX);
                let scores = logits.row(row).into_iter().enumerate();
                scores
                    .map(
                        |(column, score)| {
                            if range.contains(&column) { score } else { f64::NEG_INFINITY }
                        },
                    )
                    .collect()
            };
            Ok((0..logits.view.rows()).map(visible).collect())
        }
        "indexer_topk" => {
            let params = Params::from_iter([("scale".into(), step.call.params["scale"].clone())]);
            let logits = Call { op: "indexer_logits".into(), params, ..step.call.clone() }
                .expect(step.before, &Scope::default())?;
            Ok(logits[0]
                .elements
                .rows()
                .into_iter()
                .map(|row| row.iter().map(|logit| logit.value).collect())
                .collect())
        }
        op => bail!("{op} has no scores"),
    }
}

fn is_near_best(row: &[(f64, f64)], scores: &[f64], limit: f64) -> bool {
    let sorted = |mut values: Vec<f64>| {
        values.sort_by(f64::total_cmp);
        values
    };
    let score = |index: f64| {
        if index == -1.0 {
            f64::NEG_INFINITY
        } else {
            scores.get(index as usize).copied().unwrap_or(f64::NAN)
        }
    };
    let indices = sorted(row.iter().map(|pair| pair.0).filter(|index| *index != -1.0).collect());
    let (got, best) = (
        sorted(row.iter().map(|pair| score(pair.0)).collect()),
        sorted(row.iter().map(|pair| score(pair.1)).collect()),
    );
    indices.windows(2).all(|pair| pair[0] != pair[1])
        && got
            .iter()
            .zip(best)
            .all(|(x, r)| *x == r || (r.is_finite() && (x - r).abs() <= limit * r.abs().max(1.0)))
}
