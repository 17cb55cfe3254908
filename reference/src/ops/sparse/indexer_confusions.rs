//! Known misreadings of the indexer, which three operations share.

use ndarray::ArrayView1;

use super::indexer::{Indexer, IndexerLogits, IndexerLogitsPaged};
use super::logits::HeadTerms;
use super::topk::IndexerTopk;
use crate::confusion::Misread;
use crate::{Confusion, Expected, Op, Scope};

pub(super) const fn of<O: HasIndexer>() -> [Confusion; 6] {
    [
        Confusion::computed("relu-missing", "sums the heads without a ReLU", |call, scope| {
            with_terms::<O>(call, scope, without_relu)
        }),
        Confusion::computed(
            "relu-after-weight",
            "applies the ReLU after the weight, not before",
            |call, scope| with_terms::<O>(call, scope, relu_after_weight),
        ),
        Confusion::new("k-scale-ignored", "ignores k_scale", |call| call.ignore("k_scale")),
        Confusion::new("k-start-ignored", "ignores k_start", |call| call.ignore("k_start")),
        Confusion::new("scale-missing", "ignores the scale", |call| call.set("scale", 1.0)),
        Confusion::new(
            "logits-not-cleaned",
            "leaves invisible columns unwritten (if it always does, declare fixed clean_logits false)",
            |call| call.set("clean_logits", false),
        ),
    ]
}

fn without_relu(weights: &[f64], dots: ArrayView1<f64>, terms: &mut [f64]) {
    for ((term, weight), dot) in terms.iter_mut().zip(weights).zip(dots) {
        *term = weight * dot;
    }
}

fn relu_after_weight(weights: &[f64], dots: ArrayView1<f64>, terms: &mut [f64]) {
    without_relu(weights, dots, terms);
    terms.iter_mut().for_each(|term| *term = term.max(0.0));
}

fn with_terms<O: HasIndexer>(
    call: &Misread,
    scope: &Scope,
    terms: HeadTerms,
) -> Option<Vec<Expected>> {
    let mut problem = call.problem::<O>()?;
    O::indexer(&mut problem).queries.head_terms = terms;
    O::expect(&problem, scope).ok()
}

pub(super) trait HasIndexer: Op {
    fn indexer<'p, 'a>(problem: &'p mut Self::Problem<'a>) -> &'p mut Indexer<'a>;
}

impl HasIndexer for IndexerLogits {
    fn indexer<'p, 'a>(problem: &'p mut Self::Problem<'a>) -> &'p mut Indexer<'a> {
        &mut problem.indexer
    }
}

impl HasIndexer for IndexerLogitsPaged {
    fn indexer<'p, 'a>(problem: &'p mut Self::Problem<'a>) -> &'p mut Indexer<'a> {
        &mut problem.indexer
    }
}

impl HasIndexer for IndexerTopk {
    fn indexer<'p, 'a>(problem: &'p mut Self::Problem<'a>) -> &'p mut Indexer<'a> {
        &mut problem.indexer
    }
}
