//! Tags mark the cases that ask for more than the maths.

use std::fmt;
use std::str::FromStr;

use kernproof_reference::{Operation, typed};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Case;
use crate::settings::{Settings, Strides, Unused};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Tag {
    StaleMemory,
    OddStrides,
    HugeOffsets,
    Lossy,
    Streamed,
    Graph,
    Fenced,
}

impl Tag {
    pub(crate) const ALL: [Self; 7] = [
        Self::StaleMemory,
        Self::OddStrides,
        Self::HugeOffsets,
        Self::Lossy,
        Self::Streamed,
        Self::Graph,
        Self::Fenced,
    ];

    /// Completes "right, but ...", for a kernel that fails only with this demand.
    pub fn shortcoming(self) -> &'static str {
        match self {
            Self::StaleMemory => "reads stale memory: NaN in unused slots reaches the result",
            Self::OddStrides => "assumes packed tensors: it fails on strided views",
            Self::Streamed => {
                "not when the tokens arrive in pieces (if it keeps no state, declare supports stream None)"
            }
            Self::Graph => "not when it is replayed from a CUDA graph with other lengths",
            Self::Fenced => {
                "reads past the end of a tensor, which faults where an unmapped page follows"
            }
            Self::HugeOffsets => "fails on offsets past 2^31",
            Self::Lossy => {
                "not when it should quantize or sparsify (if it cannot, declare supports lossy false)"
            }
        }
    }

    /// The same case without this demand.
    pub fn lifted(self, case: &Case) -> Case {
        let settings = case.settings.clone();
        match self {
            Self::StaleMemory => case.changed(Settings { unused: Unused::Stale, ..settings }),
            Self::OddStrides => case.changed(Settings { strides: Strides::Packed, ..settings }),
            Self::HugeOffsets => case.changed(Settings { pool_elements_log2: None, ..settings }),
            Self::Streamed => case.changed(Settings { stream: None, ..settings }),
            Self::Fenced => case.changed(Settings { fenced: false, ..settings }),
            Self::Graph => case.changed(Settings { replays: 0, ..settings }),
            Self::Lossy => {
                let steps: Vec<_> = case.steps().into_iter().flat_map(Operation::named).collect();
                let all = Operation::all().iter().flat_map(Operation::approximations);
                let is_on = |(key, off): &(String, Value)| {
                    let is_set = settings.params.get(key).is_some_and(|value| value != off);
                    let in_a_step = settings.steps.iter().any(|step| step.params.contains_key(key));
                    (is_set || in_a_step) && steps.iter().any(|op| op.defaults().contains_key(key))
                };
                case.with_params(
                    &all.flat_map(|approximation| approximation.off()).filter(is_on).collect(),
                )
            }
        }
    }
}

impl FromStr for Tag {
    type Err = kernproof_reference::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        typed::decode(Value::from(name))
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
