//! A recurrent layer whose two states lie in the pages of a hybrid model's pool.

use anyhow::{Result, bail, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::planners::kv_cache::layer::{State, StateType};
use kernproof_reference::{DType, View};
use serde_json::{Value, json};

use super::states::in_given_pool;
use crate::builder::InputBuilder;
use crate::description::Description;
use crate::paging::Paging;
use crate::random::Random;
use crate::step::Step;

pub const STEPS: [&str; 2] = ["causal_conv1d", "gated_delta_rule"];

/// The sizes of a Gated DeltaNet layer, which follow from the shapes of its states.
pub struct Layer {
    /// The type and the shape of the convolution's state, and of the recurrence's.
    states: [(DType, Vec<usize>); 2],
    /// The heads and the head size of q and k, and of v.
    keys: [usize; 2],
    values: [usize; 2],
}

impl Layer {
    pub fn new(states: &[State]) -> Result<Self> {
        let describe = |state: &State| {
            let dtype = match state.dtype {
                StateType::Float32 => DType::F32,
                StateType::Bfloat16 => DType::BF16,
                StateType::Float16 => DType::F16,
            };
            (dtype, Vec::from_iter(state.shape.iter().map(|size| *size as usize)))
        };
        let all = Vec::from_iter(states.iter().map(describe));
        let shapes = Vec::from_iter(all.iter().map(|(_, shape)| &shape[..]));
        let [&[_, channels], &[heads, key_size, value_size]] = shapes[..] else {
            bail!(
                "`states` must be those of a convolution, [W - 1, C], and of a recurrence, [Hv, Dk, Dv]"
            );
        };
        let of_keys = channels.saturating_sub(heads * value_size);
        ensure!(
            of_keys > 0 && key_size > 0 && of_keys.is_multiple_of(2 * key_size),
            "`states`: {channels} channels are not the q, k and v of {heads} states of {key_size} x {value_size}"
        );
        Ok(Self {
            states: [all[0].clone(), all[1].clone()],
            keys: [of_keys / (2 * key_size), key_size],
            values: [heads, value_size],
        })
    }

    /// The convolution and the recurrence, as Qwen3.5 has them.
    pub fn steps(&self, description: &Description) -> Result<Vec<Step>> {
        let [(conv_dtype, conv), (dtype, _)] = &self.states;
        let own: [Vec<(&str, Value)>; 2] = [
            vec![
                ("state_dtype", json!(conv_dtype)),
                ("conv_width", json!(conv[0] + 1)),
                ("in_features", json!(conv[1])),
                ("params.activation", json!("silu")),
            ],
            vec![
                ("state_dtype", json!(dtype)),
                ("key_heads", json!(self.keys[0])),
                ("key_size", json!(self.keys[1])),
                ("value_heads", json!(self.values[0])),
                ("value_size", json!(self.values[1])),
                ("params.gate", json!("softplus")),
                ("params.qk_l2norm", json!(true)),
                ("params.beta_sigmoid", json!(true)),
            ],
        ];
        let step = |(op, mut keys): (&str, Vec<(&str, Value)>)| {
            keys.push(("pooled", json!(true)));
            Step::new(op, &description.with(&keys)?)
        };
        STEPS.into_iter().zip(own).map(step).collect()
    }

    /// `pages` are the layer's, as bytes, and `slots` has the one block of each sequence.
    pub fn build(
        &self,
        builder: &mut InputBuilder,
        pages: &View,
        slots: &Paging,
        random: Random,
    ) -> Result<Vec<Call>> {
        let steps = self.steps(&builder.step.description)?;
        let (mut calls, mut offset) = (Vec::<Call>::new(), pages.offset);
        for (step, (dtype, shape)) in steps.into_iter().zip(&self.states) {
            let size = dtype.size();
            let fits = pages.strides[0].is_multiple_of(size) && offset.is_multiple_of(size);
            ensure!(fits, "the plan's pages are not aligned to states in {dtype}");
            let mut pool =
                View::packed(pages.buffer, offset, *dtype, &[&pages.shape[..1], shape].concat());
            offset += pool.strides[0] * size;
            pool.strides[0] = pages.strides[0] / size;

            let random = random.named(step.recipe.name());
            let rows = pool.rows() / pool.shape[0];
            builder.memory.write_rows(&pool, slots.tables.len() * rows, |at, values| {
                random.at(at).fill(0.3, values);
                slots.tables[at / rows][0] * rows + at % rows
            });
            let mut tensors = in_given_pool(pool, slots.clone());
            for (name, view) in
                calls.first().into_iter().flat_map(|conv| self.split(&conv.outputs["out"]))
            {
                tensors.insert(name, view);
            }
            calls.extend(builder.nested(random, tensors).add_step(step)?);
        }
        Ok(calls)
    }

    /// q, k and v, as views of the convolution's output.
    fn split(&self, out: &View) -> [(&'static str, View); 3] {
        let mut offset = out.offset;
        [("q", self.keys), ("k", self.keys), ("v", self.values)].map(|(name, [heads, size])| {
            let mut view =
                View::packed(out.buffer, offset, out.dtype, &[out.shape[0], heads, size]);
            view.strides[0] = out.strides[0];
            offset += heads * size * out.dtype.size();
            (name, view)
        })
    }
}
