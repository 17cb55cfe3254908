//! The cases that `bench` times, and their peers.

use anyhow::{Result, bail};
use kernproof_reference::typed;

use crate::filter::Filter;
use crate::suite::Bench;
use crate::{Case, Catalog};

/// At its other sizes, a workload may be this much of its peer's speed at the least.
const TARGET_AT_OTHER_SIZES: f64 = 0.85;
const SIZES: [&str; 2] = ["small", "large"];

/// A case that `bench` times beside a peer.
pub struct Workload {
    pub id: String,
    pub peer: String,
    pub adapters: Vec<String>,
    pub case: Case,
    pub target: Option<f64>,
    pub times_reference: bool,
}

/// All that one `[[bench]]` table stands for.
pub(crate) struct Workloads {
    own: Workload,
    with_more_peers: Vec<Workload>,
    at_other_sizes: Vec<Workload>,
}

impl Workloads {
    pub fn new(bench: &Bench, case_of: impl Fn(&str) -> Result<Case>) -> Result<Self> {
        let workload = |case: &str, peer: &String, adapters: &Vec<String>, target| {
            anyhow::Ok(Workload {
                id: bench.id.clone(),
                peer: peer.clone(),
                adapters: adapters.clone(),
                case: case_of(case)?,
                target,
                times_reference: bench.times_reference,
            })
        };
        let case = bench.case.get_ref();
        let own = workload(case, &bench.peer, &bench.adapters, bench.target)?;
        let more =
            bench.more_peers.iter().map(|it| workload(case, &it.peer, &it.adapters, it.target));
        let with_more_peers = more.collect::<Result<Vec<_>>>()?;

        let library = with_more_peers.iter().find(|it| !it.adapters.is_empty());
        let Workload { peer, adapters, .. } = library.unwrap_or(&own);
        let at_size = |(size, shape): (&&str, &String)| {
            let mut segments = Vec::from_iter(own.case.id.split('/'));
            segments[2] = shape;
            let sized = workload(&segments.join("/"), peer, adapters, Some(TARGET_AT_OTHER_SIZES))?;
            Ok(Workload { id: format!("{}/{size}", bench.id), ..sized })
        };
        let sizes = SIZES.iter().zip(bench.sizes.iter().flatten());
        let at_other_sizes = sizes.map(at_size).collect::<Result<_>>()?;
        Ok(Self { own, with_more_peers, at_other_sizes })
    }
}

impl Catalog {
    /// One for each id that the filters match.
    pub fn workloads(&self, filters: &[String]) -> Result<Vec<&Workload>> {
        Ok(self.matching_workloads(filters)?.into_iter().map(|all| &all.own).collect())
    }

    /// One for each line of `bench`. Those that share an id and a case follow one another.
    pub fn workloads_by_peer(
        &self,
        filters: &[String],
        with_sizes: bool,
    ) -> Result<Vec<&Workload>> {
        let lines = self.matching_workloads(filters)?.into_iter().flat_map(|all| {
            let sized = all.at_other_sizes.iter().filter(move |_| with_sizes);
            all.with_more_peers.iter().chain([&all.own]).chain(sized)
        });
        Ok(lines.collect())
    }

    fn matching_workloads(&self, filters: &[String]) -> Result<Vec<&Workloads>> {
        let ids = || self.workloads.iter().map(|all| all.own.id.as_str());
        let mut parsed = Vec::new();
        for text in filters {
            let filter = Filter::new(text)?;
            if !ids().any(|id| filter.matches(id)) {
                bail!(typed::unknown("workload", text, ids()));
            }
            parsed.push(filter);
        }
        let is_wanted =
            |all: &&Workloads| parsed.is_empty() || parsed.iter().any(|f| f.matches(&all.own.id));
        Ok(self.workloads.iter().filter(is_wanted).collect())
    }
}
