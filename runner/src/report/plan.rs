//! What a run sets out to do, and how it is split. Each line of its report says so, so that a part
//! can be told from the whole, and parts of different runs are never mixed.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::probing::PrecisionSource;
use crate::worker::Fingerprint;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RunPlan {
    /// The version of kernproof that made the run.
    pub kernproof: String,
    /// A hash of the chosen cases, in all shards together, and of the goldens.
    pub suite: String,
    pub backends: Vec<String>,
    /// What each back end was, in the order of `backends`. Reports of 0.1.0 lack this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fingerprints: Option<Vec<Fingerprint>>,
    pub seed: u64,
    pub seeds: u16,
    /// How often each call is made.
    pub repeat: u16,
    /// Where the precision of each call came from.
    #[serde(default, skip_serializing_if = "PrecisionSource::is_declared")]
    pub precision: PrecisionSource,
    /// Each case's first request is also run alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub batch_invariant: bool,
    /// A hash of the entries of the known failures.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub known_failures: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub shard: Option<Shard>,
    /// How many lines the finished report has.
    pub lines: usize,
}

/// One part of a run, written `2/4`. The first is number 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Shard {
    pub number: u16,
    pub count: u16,
}

impl RunPlan {
    /// Fails unless the two are the same run, or shards of one.
    pub fn check_same_run(&self, other: &Self) -> Result<()> {
        self.check_same_work(other)?;
        let pairs = self.fingerprints.iter().flatten().zip(other.fingerprints.iter().flatten());
        for (name, (own, other)) in self.backends.iter().zip(pairs) {
            if let Some(change) = own.difference(other) {
                bail!("it is from another state of {name}: {change}");
            }
        }
        Ok(())
    }

    fn check_same_work(&self, other: &Self) -> Result<()> {
        let whole = |plan: &Self| {
            serde_json::to_value(Self { shard: None, lines: 0, fingerprints: None, ..plan.clone() })
        };
        let (own, other) = (whole(self)?, whole(other)?);
        let keys = [&own, &other].into_iter().filter_map(Value::as_object).flatten();
        let Some((key, _)) = keys.into_iter().find(|(key, _)| own[*key] != other[*key]) else {
            return Ok(());
        };
        let show = |value: &Value| if value.is_null() { "none".into() } else { value.to_string() };
        let what = match key.as_str() {
            "suite" => "another suite, or another choice of its cases",
            _ => "another run",
        };
        bail!("it is from {what}: `{key}` is {}, not {}", show(&other[key]), show(&own[key]))
    }
}

impl Shard {
    pub const WHOLE: Self = Self { number: 1, count: 1 };

    /// The positions of this shard's cases. From the dearest down, each goes to the cheapest shard.
    pub fn pick(self, costs: &[u64]) -> Result<Vec<usize>> {
        let count = usize::from(self.count);
        let cases = costs.len();
        ensure!(count <= cases, "--shard {self}: there are only {cases} cases to share out");
        let mut order = Vec::from_iter(0..cases);
        order.sort_by_key(|at| std::cmp::Reverse(costs[*at]));
        let mut loads = vec![0_u64; count];
        let mut own = Vec::new();
        for at in order {
            let cheapest = (0..count).min_by_key(|shard| loads[*shard]).unwrap_or_default();
            loads[cheapest] = loads[cheapest].saturating_add(costs[at].max(1));
            own.extend((cheapest + 1 == usize::from(self.number)).then_some(at));
        }
        own.sort();
        Ok(own)
    }
}

impl FromStr for Shard {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |(number, count): (&str, &str)| number.parse().ok().zip(count.parse().ok());
        let (number, count) =
            text.split_once('/').and_then(parse).context("a shard is written I/N, such as 2/4")?;
        ensure!((1..=count).contains(&number), "of N shards, the first is 1/N and the last N/N");
        Ok(Self { number, count })
    }
}

impl TryFrom<String> for Shard {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Shard> for String {
    fn from(shard: Shard) -> Self {
        shard.to_string()
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_split_the_cost_not_the_count() {
        let pick = |number| Shard { number, count: 3 }.pick(&[1, 2, 6, 1, 3, 2, 3]).unwrap();
        assert_eq!([1, 2, 3].map(pick), [vec![2], vec![0, 1, 4], vec![3, 5, 6]]);
    }
}
