//! The cases of `softmax_pool`. All the query tokens of the batch are one sequence.

use std::ops::Range;

use anyhow::{Result, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::ops::sparse::pool::{self, Rounding};
use kernproof_reference::{DType, Params, View};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Tag;
use crate::batch::MAX_TOKENS;
use crate::builder::{InputBuilder, Name};
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, output_type};
use crate::knobs::MAX_WIDTH;
use crate::recipe::{Link, Recipe};
use crate::released::elements_of_new_tokens;
use crate::shrink::{Change, fewer, narrower};
use crate::step::Step;
use crate::values::{NEGLIGIBLE_LOGIT, fill_with, unused_values};

const ROPE_THETA: f64 = 160_000.0;
const MAX_PIECES: usize = 4096;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SoftmaxPool {
    /// The channels of a pooled row.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    head_size: usize,
    /// Adds the input `bias`.
    pool_bias: bool,
    /// Adds the input `norm_weight`.
    pool_norm: bool,
    /// The number of channel pairs that `rope_cos` and `rope_sin` rotate.
    #[schemars(range(max = MAX_WIDTH))]
    rope_pairs: usize,
    /// The tokens arrive in pieces of 1 to this number, and the kernel carries a state between them.
    #[schemars(range(min = 1, max = MAX_TOKENS))]
    stream: Option<usize>,
    /// How far below zero the design `sunk` puts every gate.
    depth: f64,
    #[serde(rename = "params.ratio")]
    ratio: Option<usize>,
}

impl Default for SoftmaxPool {
    fn default() -> Self {
        Self {
            head_size: 128,
            pool_bias: false,
            pool_norm: false,
            rope_pairs: 0,
            stream: None,
            depth: 24.0,
            ratio: None,
        }
    }
}

impl Recipe for SoftmaxPool {
    type Op = pool::SoftmaxPool;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Sunk, Design::Tight];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[(Tag::Streamed, "stream")];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let params: pool::Params = builder.step.params()?;
        let inputs = self.add_inputs(builder, &params)?;
        match self.stream {
            None => builder.call(&inputs),
            Some(longest) => streamed(builder, &params, inputs, longest),
        }
    }

    fn cost(&self, step: &Step) -> Cost {
        Cost::of_elements(elements_of_new_tokens(step))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let dtype = step.common().dtype;
        let params: pool::Params = step.params()?;
        let tokens = step.common().queries();
        let ratio = params.ratio()?;
        let shape = [tokens, self.head_size * params.span()];
        let mut footprint = Footprint::new(step).input("values", dtype, &shape);
        if ratio * params.span() > 1 {
            footprint = footprint.input("gates", dtype, &shape);
        }
        // Each piece of a stream is judged on its own.
        if self.stream.is_none() {
            let out = [tokens / ratio, self.head_size];
            footprint =
                footprint.sampled_output("out", pooled_type(&params, output_type(dtype)), &out);
        }
        Ok(footprint)
    }

    fn smaller(&self) -> Vec<Change> {
        [
            narrower("head_size", self.head_size),
            fewer("params.ratio", self.ratio, 1),
            fewer("rope_pairs", self.rope_pairs, 1),
            fewer("stream", self.stream, 1),
        ]
        .concat()
    }

    fn can_be_tight(&self, _: &Step) -> Result<bool> {
        Ok(true)
    }
}

impl SoftmaxPool {
    fn add_inputs(&self, builder: &mut InputBuilder, params: &pool::Params) -> Result<Vec<Name>> {
        let Common { dtype, design, spread, .. } = *builder.common;
        let ratio = params.ratio()?;
        let shape @ [tokens, channels] = [builder.tokens()?, self.head_size * params.span()];
        let mut names = vec![builder.noise("values", &shape, spread.min(1.0))?];
        // A group of one token has nothing to weigh.
        if ratio * params.span() > 1 {
            let level = if design == Design::Sunk { -self.depth } else { 0.0 };
            names.push(builder.generate("gates", dtype, &shape, |random, token, gates| {
                if design == Design::Tight {
                    // In each channel, one token of a group has all the weight.
                    let is_chosen = |channel: usize| channel % ratio == token % ratio;
                    return fill_with(
                        gates,
                        |at| if is_chosen(at) { 0.0 } else { NEGLIGIBLE_LOGIT },
                    );
                }
                random.fill(2.0 * spread, gates);
                gates.iter_mut().for_each(|gate| *gate += level);
            })?);
        }
        if self.pool_bias {
            let bias_spread = if design == Design::Tight { 0.0 } else { 1.0 };
            names.push(builder.noise("bias", &[ratio, channels], bias_spread)?);
        }
        if self.pool_norm {
            names.push(builder.generate(
                "norm_weight",
                dtype,
                &[self.head_size],
                |random, _, weights| {
                    fill_with(weights, |at| 1.0 + 0.2 * random.normal(at));
                },
            )?);
        }
        let pairs = self.rope_pairs.min(self.head_size / 2);
        if pairs > 0 {
            let frequency = |pair: usize| libm::pow(ROPE_THETA, -(pair as f64) / pairs as f64);
            for (name, function) in
                [("rope_cos", libm::cos as fn(f64) -> f64), ("rope_sin", libm::sin)]
            {
                names.push(builder.generate(
                    name,
                    DType::F32,
                    &[tokens / ratio, pairs],
                    |_, group, row| {
                        fill_with(row, |pair| function((group * ratio) as f64 * frequency(pair)));
                    },
                )?);
            }
        }
        Ok(names)
    }
}

/// Pools the tokens in pieces of 1 to `longest`, with the state that the kernel itself carries.
fn streamed(
    builder: &mut InputBuilder,
    params: &pool::Params,
    mut inputs: Vec<Name>,
    longest: usize,
) -> Result<Vec<Call>> {
    let Common { dtype, unused, .. } = *builder.common;
    let ratio = params.ratio()?;
    let tokens = builder.tensors["values"].shape[0];
    let shape = [ratio * params.span(), builder.tensors["values"].width()];
    for (stream, state) in [("values", "state_values"), ("gates", "state_gates")] {
        if inputs.contains(&stream) {
            inputs.push(builder.generate(state, dtype, &shape, |random, _, row| {
                unused_values(unused, random, row)
            })?);
        }
    }

    let whole = builder.tensors.views(&inputs);
    let mut calls = Vec::new();
    let mut start = 0;
    while start < tokens {
        ensure!(calls.len() < MAX_PIECES, "`stream` makes more than {MAX_PIECES} pieces");
        let end = tokens.min(start + 1 + builder.random.named("cuts").below(start, longest));
        let mut piece = whole.clone();
        for (name, view) in &mut piece {
            match name.as_str() {
                "values" | "gates" => *view = rows_of(view, start..end),
                "rope_cos" | "rope_sin" => *view = rows_of(view, start / ratio..end / ratio),
                _ => {}
            }
        }
        calls
            .push(builder.call_on(piece, Params::from_iter([("start_pos".into(), start.into())]))?);
        start = end;
    }
    Ok(calls)
}

/// The type of the pooled rows, which is `unrounded` unless the definition rounds them.
pub(super) fn pooled_type(params: &pool::Params, unrounded: DType) -> DType {
    if params.rounding == Rounding::None { unrounded } else { DType::BF16 }
}

pub(super) fn rows_of(matrix: &View, rows: Range<usize>) -> View {
    let mut view = matrix.clone();
    view.offset += rows.start * view.strides[0] * view.dtype.size();
    view.shape[0] = rows.len();
    view
}
