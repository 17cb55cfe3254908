//! `indexer_schedule`: deals the segments of paged logits out to the multiprocessors.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::bind::MAX_WIDTH;
use crate::params::{required, within};
use crate::planners::Planner;

const SEGMENT_PAGES: usize = 4;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct IndexerSchedule {
    /// Required. The keys of each request.
    lengths: Option<Vec<i32>>,
    /// Keys in a page. A segment is four pages.
    page_size: usize,
    /// Required. The multiprocessors that share the segments.
    num_sms: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Starts {
    /// For each worker and the end: a request, and a segment of it.
    schedule: Vec<[usize; 2]>,
}

impl Default for IndexerSchedule {
    fn default() -> Self {
        Self { lengths: None, page_size: 64, num_sms: None }
    }
}

impl Planner for IndexerSchedule {
    const NAME: &str = "indexer_schedule";

    type Answer = Starts;

    fn answer(&self) -> Result<Starts> {
        let workers = within("num_sms", required("num_sms", self.num_sms)?, 1..=MAX_WIDTH)?;
        let segment = SEGMENT_PAGES * within("page_size", self.page_size, 1..=MAX_WIDTH)?;
        let mut firsts = vec![0];
        for length in required("lengths", self.lengths.as_ref())? {
            firsts.push(firsts[firsts.len() - 1] + (*length.max(&0) as usize).div_ceil(segment));
        }
        let total = firsts[firsts.len() - 1];
        let start = |worker: usize| {
            let segment = worker * (total / workers) + worker.min(total % workers);
            let request = firsts.partition_point(|first| *first <= segment) - 1;
            [request, segment - firsts[request]]
        };
        Ok(Starts { schedule: (0..=workers).map(start).collect() })
    }
}
