//! Tags mark the cases that ask for more than the maths.

use std::fmt;
use std::str::FromStr;

use kernproof_reference::typed;
use serde::{Deserialize, Serialize};

use crate::settings::{Settings, Strides, Unused};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tag {
    StaleMemory,
    OddStrides,
    HugeOffsets,
}

impl Tag {
    pub(crate) const ALL: [Self; 3] = [Self::StaleMemory, Self::OddStrides, Self::HugeOffsets];

    /// Completes "right, but ...", for a kernel that fails only with this demand.
    pub fn shortcoming(self) -> &'static str {
        match self {
            Self::StaleMemory => "reads stale memory: NaN in unused slots reaches the result",
            Self::OddStrides => "assumes packed tensors: it fails on strided views",
            Self::HugeOffsets => "fails on offsets past 2^31",
        }
    }

    /// The same settings without this demand.
    pub(crate) fn lifted(self, settings: &Settings) -> Settings {
        let settings = settings.clone();
        match self {
            Self::StaleMemory => Settings { unused: Unused::Stale, ..settings },
            Self::OddStrides => Settings { strides: Strides::Packed, ..settings },
            Self::HugeOffsets => Settings { pool_elements_log2: None, ..settings },
        }
    }
}

impl FromStr for Tag {
    type Err = kernproof_reference::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        typed::decode(serde_json::Value::from(name))
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
