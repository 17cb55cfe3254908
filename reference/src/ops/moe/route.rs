//! `moe_route`: each token's best experts, and their weights.
//!
//! ```text
//! score        = softmax(logits), sigmoid(logits), or sqrt(softplus(logits))
//! topk_ids     = the top_k experts by score + bias, among those of the best groups
//! topk_weights = routed_scale · score[topk_ids], divided by their sum with `renormalize`
//! ```
//!
//! A hash table may name the experts in place of the scores. Shared experts join every token's choice.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::groups::Groups;
use super::scores::Scores;
use crate::bind::{Binder, FLOAT, INT, finite_values};
use crate::confusion::Misread;
use crate::error::{refuse, require};
use crate::params::{require_finite, required, within};
use crate::precision::U32;
use crate::probe::Probe;
use crate::ranking::Ranking;
use crate::{
    Addition, Approximation, Confusion, DType, Element, Expected, Fault, Op, Output, Result, Rule,
    Scope, Tensor, Work,
};

pub struct MoeRoute;

impl Op for MoeRoute {
    const NAME: &str = "moe_route";
    const INPUTS: &[&str] = &["logits", "bias", "expert_scale", "hash_table", "token_ids"];
    const OUTPUTS: &[&str] = &["topk_ids", "topk_weights"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = Some(super::route_probe::probe);
    const ADDITIONS: &[Addition] = &[
        Addition::of_values("scoring", &["softmax", "sigmoid"]),
        Addition::of_inputs("expert_scale", &["expert_scale"]),
        Addition::of_inputs("hash_table", &["hash_table", "token_ids"]),
        Addition::of_params(&["num_shared"]),
    ];

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        problem.expect(Scores::new(problem, &scope.precision)?)
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        problem.outputs().into()
    }

    fn work(_: &Problem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        require_finite("routed_scale", settings.routed_scale)?;
        let Params { num_shared, .. } = settings;
        let logits =
            binder.required("logits", FLOAT, &["M", if num_shared > 0 { "E+S" } else { "E" }])?;
        if num_shared > 0 {
            within("num_shared", num_shared, 0..=binder.width("E+S")? - 1)?;
            binder.define("E", binder.size("E+S") - num_shared, "`logits` and `num_shared`");
        }
        let bias = binder.optional("bias", FLOAT, &["E"])?;
        let expert_scale = binder.optional("expert_scale", FLOAT, &["E"])?;
        let tokens = binder.size("M");
        let experts = binder.width("E")?;
        let top_k = within("top_k", required("top_k", settings.top_k)?, 1..=experts)?;
        let groups = Groups::new(&settings, experts, top_k, bias.is_some())?;
        binder.define("top_k", top_k, "`top_k`");
        let hashing = Hashing::bind(binder, experts)?;
        let problem = Problem {
            settings,
            logits,
            bias,
            expert_scale,
            hashing,
            tokens,
            experts,
            top_k,
            groups,
        };
        problem.require_compatible().map(|()| problem)
    }

    fn params(problem: &Problem) -> Params {
        problem.settings
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Experts for each token. Required.
    pub top_k: Option<usize>,
    /// What turns logits into weights.
    pub scoring: Scoring,
    /// The chosen weights are divided by their sum, unless that is 0.
    pub renormalize: bool,
    /// Multiplies the chosen weights, after any renormalization.
    pub routed_scale: f64,
    /// The experts form this number of equal groups of neighbours.
    pub num_groups: usize,
    /// The number of best groups whose experts may be chosen. Null is all groups.
    pub topk_groups: Option<usize>,
    /// This number of last logits belong to experts that every token takes, after its `top_k`. All are
    /// renormalized together. It needs `sigmoid` and `renormalize`.
    pub num_shared: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scoring {
    Softmax,
    Sigmoid,
    Sqrtsoftplus,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            top_k: None,
            scoring: Scoring::Softmax,
            renormalize: false,
            routed_scale: 1.0,
            num_groups: 1,
            topk_groups: None,
            num_shared: 0,
        }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub logits: Tensor<'a>,
    pub bias: Option<Tensor<'a>>,
    pub expert_scale: Option<Tensor<'a>>,
    pub hashing: Option<Hashing<'a>>,
    pub tokens: usize,
    /// Without the shared ones.
    pub experts: usize,
    pub top_k: usize,
    pub groups: Groups,
}

/// The experts of each word of the vocabulary, and the word of each token.
#[derive(Clone, Copy)]
pub struct Hashing<'a> {
    pub table: Tensor<'a>,
    pub token_ids: Tensor<'a>,
}

impl<'a> Hashing<'a> {
    fn bind(binder: &mut Binder<'a, '_>, experts: usize) -> Result<Option<Self>> {
        if binder.get("hash_table").is_none() && binder.get("token_ids").is_none() {
            return Ok(None);
        }
        let table = binder.required("hash_table", INT, &["V", "top_k"])?;
        let token_ids = binder.required("token_ids", INT, &["M"])?;
        let words = binder.size("V");
        for (token, word) in token_ids.to_vec().into_iter().enumerate() {
            require!(
                (0.0..words as f64).contains(&word),
                "`token_ids`[{token}] is {word}; `hash_table` has {words} rows"
            );
            let row = table.row(word as usize);
            if let Some(at) = row.iter().position(|id| !(0.0..experts as f64).contains(id)) {
                refuse!("`hash_table`[{word}, {at}] is {}; there are {experts} experts", row[at]);
            }
        }
        Ok(Some(Self { table, token_ids }))
    }

    fn experts(&self, token: usize) -> Vec<usize> {
        self.table
            .row(self.token_ids.get(token) as usize)
            .into_iter()
            .map(|id| id as usize)
            .collect()
    }
}

impl<'a> Problem<'a> {
    fn require_compatible(&self) -> Result<()> {
        let Params { scoring, renormalize, num_shared, num_groups, .. } = self.settings;
        let (has_groups, has_table) = (num_groups > 1, self.hashing.is_some());
        require!(!has_table || self.bias.is_none(), "`hash_table` cannot be used with `bias`");
        require!(!has_table || !has_groups, "`hash_table` cannot be used with `num_groups`");
        if num_shared == 0 {
            return Ok(());
        }
        require!(scoring == Scoring::Sigmoid, "`num_shared` needs the `scoring` sigmoid");
        require!(renormalize, "`num_shared` needs `renormalize`");
        let others = [
            ("num_groups", has_groups),
            ("hash_table", has_table),
            ("expert_scale", self.expert_scale.is_some()),
        ];
        match others.iter().find(|(_, is_used)| *is_used) {
            Some((name, _)) => refuse!("`num_shared` cannot be used with `{name}`"),
            None => Ok(()),
        }
    }

    fn outputs(&self) -> [Output; 2] {
        let shape = [self.tokens, self.top_k + self.settings.num_shared];
        [
            Output::indices("topk_ids", &shape),
            Output::float("topk_weights", DType::F32, &shape).along(&["row", "column"]),
        ]
    }

    /// What the experts of each token compete with.
    fn keys(&self, scores: &Scores) -> Result<Vec<Ranking>> {
        let bias =
            self.bias.map_or(Ok(vec![0.0; self.experts]), |bias| finite_values("bias", bias))?;
        let key = |(score, bias): (&Element, &f64)| {
            let value = DType::F32.round(score.value + bias);
            // Narrow scores are rounded with their bias, and again in the merit of a group.
            let narrowed = scores.narrowing(*bias) + 2.0 * scores.narrowing(value);
            let bound = score.bound + (2.0 * U32 * value.abs() + narrowed) as f32;
            Element { value, bound, sigma: 0.0 }
        };
        Ok(scores
            .rounded
            .iter()
            .map(|row| Ranking(row.iter().zip(&bias).map(key).collect()))
            .collect())
    }

    /// Any choice among equal keys is right, so the weights are judged on the kernel's own choice.
    fn expect(&self, scores: Scores) -> Result<Vec<Expected>> {
        let Self { top_k, groups, experts, .. } = *self;
        let [ids, weights] = self.outputs();
        let keys = self.keys(&scores)?;
        let shared = experts..experts + self.settings.num_shared;
        let best = Vec::from_iter(keys.iter().enumerate().map(|(token, keys)| {
            let own =
                self.hashing.map_or_else(|| groups.best(keys, top_k), |table| table.experts(token));
            Vec::from_iter(own.into_iter().chain(shared.clone()))
        }));

        let scores = Arc::new(scores);
        let weights = Expected::all_rows(&weights, Rule::Values, |token, row| {
            row.copy_from_slice(&scores.weights(token, &best[token]));
            Ok(())
        })?;
        let weights = weights.judged_by(move |token, got, returned| {
            let chosen = returned.get("topk_ids")?.row(token);
            let is_known =
                |expert: &f64| (0.0..scores.rounded[token].len() as f64).contains(expert);
            chosen.iter().all(is_known).then_some(())?;
            let due = scores.weights(token, &Vec::from_iter(chosen.iter().map(|id| *id as usize)));
            let is_near = |at: &usize| (got[*at] - due[*at].value).abs() <= due[*at].bound.into();
            let column = (0..due.len()).find(|at| !is_near(at))?;
            let Element { value, bound, .. } = due[column];
            Some(Fault {
                column,
                what: format!(
                    "weighs expert {} with {:e}; expected {:e} ± {bound:.1e}",
                    chosen[column], got[column] as f32, value as f32
                ),
            })
        });
        let ids = Expected::whole(&ids, Rule::Values, best.iter().flatten().map(|id| *id as f64))?;
        if self.hashing.is_some() {
            return Ok(vec![ids, weights]);
        }
        let ids = ids.judged_by(move |token, got, _| {
            let mut last = (top_k..).zip(shared.clone());
            let misplaced = last.find(|(column, expert)| got[*column] != *expert as f64);
            let misplaced = misplaced.map(|(column, expert)| Fault {
                column,
                what: format!("holds {} in the place of the shared expert {expert}", got[column]),
            });
            groups.fault(&keys[token], &got[..top_k]).or(misplaced)
        });
        Ok(vec![ids, weights])
    }
}

const CONFUSIONS: &[Confusion] = &[
    Confusion::new("renormalize-ignored", "does not divide the weights by their sum", |call| {
        call.set("renormalize", false)
    }),
    Confusion::new("routed-scale-ignored", "does not multiply by `routed_scale`", |call| {
        call.ignore_scales(&["routed_scale"])
    }),
    Confusion::new("groups-ignored", "chooses among the experts of all groups", |call| {
        call.set("topk_groups", ())
    }),
    Confusion::new("expert-bias-ignored", "selects without the bias", |call| call.ignore("bias")),
    Confusion::new("scoring-softmax", "takes the softmax for the score", |call| {
        call.set("scoring", "softmax")
    }),
    Confusion::new("scoring-sigmoid", "takes the sigmoid for the score", |call| {
        call.set("scoring", "sigmoid")
    }),
    Confusion::computed(
        "softplus-without-root",
        "does not take the root of the softplus",
        |call, scope| {
            (call.params["scoring"] == "sqrtsoftplus").then_some(())?;
            with_scores(call, scope, |scores| {
                for score in scores.rounded.iter_mut().flatten() {
                    *score = Element {
                        value: score.value.powi(2),
                        bound: 3.0 * score.bound * score.value as f32,
                        sigma: 0.0,
                    };
                }
            })
        },
    ),
    Confusion::new("expert-scale-ignored", "ignores `expert_scale`", |call| {
        call.ignore("expert_scale")
    }),
    Confusion::computed(
        "expert-scale-too-early",
        "applies `expert_scale` before it renormalizes",
        |call, scope| {
            call.inputs.get("expert_scale").filter(|_| call.params["renormalize"] == true)?;
            with_scores(call, scope, |scores| scores.share_of_sum = scores.factors.clone())
        },
    ),
    Confusion::new(
        "hash-table-ignored",
        "chooses by score although `hash_table` is given",
        |call| call.ignore("hash_table").and(call.ignore("token_ids")),
    ),
    Confusion::computed(
        "shared-experts-not-summed",
        "renormalizes by the sum of the routed experts alone",
        |call, scope| {
            let shared = call.params["num_shared"].as_u64().filter(|count| *count > 0)? as usize;
            with_scores(call, scope, |scores| {
                scores.share_of_sum.iter_mut().rev().take(shared).for_each(|share| *share = 0.0)
            })
        },
    ),
];

fn with_scores(
    call: &Misread,
    scope: &Scope,
    change: impl Fn(&mut Scores),
) -> Option<Vec<Expected>> {
    let problem = call.problem::<MoeRoute>()?;
    let mut scores = Scores::new(&problem, &scope.precision).ok()?;
    change(&mut scores);
    problem.expect(scores).ok()
}
