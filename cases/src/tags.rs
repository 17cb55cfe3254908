//! Tags mark the cases that ask for more than the maths.

use std::fmt;
use std::str::FromStr;

use kernproof_reference::{Approximation, Params, typed};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Case;
use crate::common::Common;
use crate::knobs::PARAMS;
use crate::recipe::AnyRecipe;
use crate::special::{Place, Special, Values};
use crate::step::Step;

/// The common keys that bring a tag when they leave their default. Recipes list their own.
const COMMON: [(Tag, &str); 5] = [
    (Tag::StaleMemory, "unused"),
    (Tag::OddStrides, "strides"),
    (Tag::OddStrides, "place"),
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
    GarbageParts,
    MaskedLogits,
    WildLists,
    NanLogits,
    EmptyRows,
    Unaligned,
    NanRequest,
    NoTokens,
    HugeScores,
}

impl Tag {
    /// A demand comes before a wider one that includes it, since a failure is blamed on the first that fits.
    #[doc(hidden)]
    pub const ALL: [Self; 16] = [
        Self::NanRequest,
        Self::StaleMemory,
        Self::Unaligned,
        Self::HugeOffsets,
        Self::OddStrides,
        Self::Lossy,
        Self::Streamed,
        Self::Graph,
        Self::Fenced,
        Self::GarbageParts,
        Self::MaskedLogits,
        Self::WildLists,
        Self::NanLogits,
        Self::EmptyRows,
        Self::NoTokens,
        Self::HugeScores,
    ];

    /// Completes "the kernel ...", for one that fails only with this demand.
    pub fn shortcoming(self) -> &'static str {
        match self {
            Self::StaleMemory => "reads stale memory, so NaN in unused slots reaches the result",
            Self::OddStrides => "fails on strided views, but passes the same values when packed",
            Self::Streamed => {
                "fails when the tokens arrive in pieces (if it keeps no state, put `stream: None` in `supports`)"
            }
            Self::Graph => "fails when it is replayed from a CUDA graph with other lengths",
            Self::Fenced => {
                "reads past the end of a tensor, which crashes where an unmapped page follows"
            }
            Self::HugeOffsets => "fails on offsets past 2^31",
            Self::Lossy => {
                "fails when it should quantize or sparsify (if it cannot, put `lossy: False` in `supports`)"
            }
            Self::GarbageParts => "needs an empty part of a merge to hold zeros and an LSE of -inf",
            Self::MaskedLogits => "fails when a row has logits of -inf, which it must not choose",
            Self::WildLists => {
                "fails on lists of keys with repeats, or with entries or lengths out of range"
            }
            Self::NanLogits => "fails when a router's logit is NaN or +inf",
            Self::EmptyRows => "fails when a query sees no key",
            Self::NoTokens => "fails when a call has no tokens at all",
            Self::Unaligned => "fails on rows that are aligned only to the size of an element",
            Self::HugeScores => {
                "fails on scores past 2^24, where a fused multiply-add in the softmax can overflow"
            }
            Self::NanRequest => "lets a NaN in one request spoil the results of others",
        }
    }

    /// Whether an inference engine makes this demand in ordinary use. A kernel that fails it can garble
    /// a served model, so a report does not suggest skipping it.
    pub fn is_routine(self) -> bool {
        matches!(
            self,
            Self::StaleMemory | Self::OddStrides | Self::HugeOffsets | Self::Graph | Self::Fenced
        )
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
        let mut changes = Vec::from_iter(knobs.map(|(_, key)| (*key, Value::Null)));
        changes.extend(self.lift_special(case.description.common()));
        if self == Self::NoTokens && case.description.common().no_tokens {
            changes.extend([("no_tokens", Value::Null), ("batch", json!([{"q": 1, "k": 1}]))]);
        }
        for recipe in &recipes {
            // Knobs that cannot be read are reported when the case is built.
            let step = Step::of(recipe, &case.description);
            changes.extend((recipe.lift)(self, &step).unwrap_or_default());
        }
        let without_knobs = case.with_table(case.description.table_with(&changes));

        let Common { params, steps, .. } = case.description.common();
        let mut off = Params::from_iter(recipes.iter().flat_map(|recipe| self.params_off(recipe)));
        off.retain(|name, off| {
            let is_set = params.get(name).is_some_and(|value| value != off);
            is_set || steps.iter().any(|step| step.params.contains_key(name))
        });
        if off.is_empty() { without_knobs } else { without_knobs.with_params(&off) }
    }

    /// The key that takes this demand out of `values` or `place`. A moved tensor stays strided.
    fn lift_special(self, common: &Common) -> Option<(&'static str, Value)> {
        let place = common.place.as_ref();
        let padded = |place: &Special<Place>| {
            ("place", Special { kind: Place::Padded, ..place.clone() }.to_string().into())
        };
        match self {
            Self::HugeOffsets => place.filter(|place| place.kind.is_far()).map(padded),
            Self::Unaligned => place.filter(|place| place.kind == Place::Unaligned).map(padded),
            Self::NanRequest if common.values.as_ref()?.kind == Values::Nan => {
                Some(("values", Value::Null))
            }
            Self::HugeScores => {
                let Special { tensors, kind } = common.values.as_ref()?;
                (*kind == Values::Large && *tensors == ["q", "k"])
                    .then_some(("values", Value::Null))
            }
            _ => None,
        }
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

    pub fn has_tag(&self, tag: Tag) -> bool {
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

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::Catalog;

    #[rstest]
    #[case(
        Tag::GarbageParts,
        "merge_attention_states/4q2kv-d64/prefill-9/bf16/_/normal",
        "holes",
        "holes/clean"
    )]
    #[case(Tag::MaskedLogits, "topk/latent-1h/around-100/top64/_", "holes/normal", "normal")]
    #[case(
        Tag::WildLists,
        "sparse_attention/latent-16h/around-100/bf16/top200/_/normal",
        "wild",
        "gaps"
    )]
    #[case(
        Tag::WildLists,
        "index_to_slot/latent-1h/around-100/top64/paged16/_/normal",
        "wild",
        "counted"
    )]
    #[case(Tag::NanLogits, "moe_route/e5-top2-h256-n128/tokens-9/f32/_", "edges", "tied")]
    #[case(
        Tag::HugeScores,
        "attention/4q2kv-d64/prefill-9/bf16/_/normal",
        "values=q+k.large",
        "values=v.large"
    )]
    #[case(Tag::EmptyRows, "attention/4q2kv-d64/_/bf16/normal", "empty-rows", "mixed-short")]
    #[case(Tag::EmptyRows, "attention/4q2kv-d64/chunk-9of4/bf16/_/normal", "left3", "non-causal")]
    fn a_tag_marks_only_its_demand_and_can_be_lifted(
        #[case] tag: Tag,
        #[case] id: &str,
        #[case] with: &str,
        #[case] without: &str,
    ) {
        let catalog = Catalog::load(&[]).unwrap();
        let case = |part: &str| catalog.unlisted(&id.replace("/_", &format!("/{part}"))).unwrap();
        assert_eq!(case(with).tags(), [tag]);
        assert_eq!(case(without).tags(), []);
        let lifted = tag.lifted(&case(with));
        assert_eq!(lifted.tags(), []);
        lifted.build(0).unwrap();
    }
}
