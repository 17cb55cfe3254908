//! Tags mark the cases that ask for more than the maths.

use std::fmt;
use std::str::FromStr;

use kernproof_reference::{Approximation, Params, typed};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Case;
use crate::common::Common;
use crate::knobs::PARAMS;
use crate::recipe::AnyRecipe;

/// The common keys that bring a tag when they leave their default. Recipes list their own.
const COMMON: [(Tag, &str); 4] = [
    (Tag::StaleMemory, "unused"),
    (Tag::OddStrides, "strides"),
    (Tag::Graph, "replays"),
    (Tag::Fenced, "fenced"),
];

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
    #[doc(hidden)]
    pub const ALL: [Self; 7] = [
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

    fn marks_any(self, variants: &[Case]) -> bool {
        variants.iter().any(|variant| self.lifted(variant).description != variant.description)
    }

    /// The same case without this demand.
    pub fn lifted(self, case: &Case) -> Case {
        let common = COMMON.iter();
        let recipes = case.description.recipes(case.op);
        let own = recipes.iter().flat_map(|recipe| recipe.tags);
        let knobs = common.chain(own).filter(|(tag, key)| *tag == self && !key.starts_with(PARAMS));
        let defaults = Vec::from_iter(knobs.map(|(_, key)| (*key, Value::Null)));
        let without_knobs = case.with_table(case.description.table_with(&defaults));

        let Common { params, steps, .. } = case.description.common();
        let mut off = Params::from_iter(recipes.iter().flat_map(|recipe| self.params_off(recipe)));
        off.retain(|name, off| {
            let is_set = params.get(name).is_some_and(|value| value != off);
            is_set || steps.iter().any(|step| step.params.contains_key(name))
        });
        if off.is_empty() { without_knobs } else { without_knobs.with_params(&off) }
    }

    /// The parameters of an operation that make this demand, with the values that turn it off.
    fn params_off(self, recipe: &AnyRecipe) -> Params {
        let mut off = Params::new();
        if self == Self::Lossy {
            off.extend(recipe.operation.approximations().iter().flat_map(Approximation::off));
        }
        for (_, key) in recipe.tags.iter().filter(|(tag, _)| *tag == self) {
            if let Some((name, default)) = key.strip_prefix(PARAMS).zip(recipe.default_of(key)) {
                off.insert(name.to_owned(), default.clone());
            }
        }
        off
    }
}

impl Case {
    pub fn tags(&self) -> Vec<Tag> {
        let variants = self.variants();
        Tag::ALL.into_iter().filter(|tag| tag.marks_any(&variants)).collect()
    }

    pub(crate) fn has_tag(&self, tag: Tag) -> bool {
        tag.marks_any(&self.variants())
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
