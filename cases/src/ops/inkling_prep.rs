//! The cases of `inkling_qkv_prep`. Each sequence continues from position `k - q`.

use anyhow::{Result, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::ops::inkling_prep;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::attention_layer::{check_groups, fewer_heads};
use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, output_type, product};
use crate::knobs::MAX_WIDTH;
use crate::recipe::{Link, Recipe};
use crate::shrink::{Change, fewer, narrower};
use crate::step::Step;
use crate::values::unused_values;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct InklingPrep {
    /// The number of query heads.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    q_heads: usize,
    /// The number of KV heads, which divides `q_heads`.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    kv_heads: usize,
    /// The channels of a head.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    head_size: usize,
    /// E, the number of relative logits of each query. A case must set it.
    #[schemars(range(max = MAX_WIDTH))]
    rel_extent: usize,
    /// R, the rank of their projection.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    rel_rank: usize,
    /// W, the taps of the convolution.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    conv_width: usize,
}

impl Default for InklingPrep {
    fn default() -> Self {
        Self { q_heads: 1, kv_heads: 1, head_size: 128, rel_extent: 0, rel_rank: 16, conv_width: 4 }
    }
}

impl Recipe for InklingPrep {
    type Op = inkling_prep::InklingQkvPrep;
    const DESIGNS: &[Design] = &[Design::Normal];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        check_groups(self.q_heads, self.kv_heads)
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let Self { q_heads, kv_heads, head_size, rel_extent, rel_rank, conv_width } = *self;
        let Common { dtype, unused, spread, .. } = *builder.common;
        ensure!(rel_extent > 0, "inkling_qkv_prep needs a `rel_extent`");
        let queries = builder.queries()?;
        let tokens = queries.tokens();
        let channels = kv_heads * head_size;
        let history = conv_width - 1;
        let starts =
            builder.lengths.iter().map(|lengths| lengths.k.saturating_sub(lengths.q) as f64);
        let starts = Vec::from_iter(starts);

        let mut inputs = vec![
            builder.noise("q", &[tokens, q_heads, head_size], spread)?,
            builder.noise("k", &[tokens, kv_heads, head_size], spread)?,
            builder.noise("v", &[tokens, kv_heads, head_size], spread)?,
            builder.noise("r", &[tokens, q_heads, rel_rank], 1.0)?,
            builder.noise("k_conv_weight", &[channels, conv_width], 0.4)?,
            builder.noise("v_conv_weight", &[channels, conv_width], 0.4)?,
            builder.noise("rel_proj", &[rel_rank, rel_extent], (rel_rank as f64).sqrt().recip())?,
            builder.offsets("cu_seqlens_q", &queries)?,
            builder.indices("start_pos", &[starts.len()], &starts)?,
        ];
        // Weights this large give scores of order 1 under Inkling's scale of 1 / head size.
        let gain = (head_size as f64).sqrt().sqrt();
        for name in ["q_norm_weight", "k_norm_weight"] {
            inputs.push(builder.generate(name, dtype, &[head_size], |random, _, weights| {
                random.fill(gain / 4.0, weights);
                weights.iter_mut().for_each(|weight| *weight += gain);
            })?);
        }
        let shape = [starts.len(), history, channels];
        for name in ["k_conv_state", "v_conv_state"] {
            inputs.push(builder.generate(name, dtype, &shape, |random, row, state| {
                let before_position_0 = starts[row / history] < (history - row % history) as f64;
                if before_position_0 {
                    unused_values(unused, random, state)
                } else {
                    random.fill(spread, state)
                }
            })?);
        }
        builder.call(&inputs)
    }

    /// Only the new tokens count, however far into their sequences they are.
    fn cost(&self, step: &Step) -> Cost {
        let heads = self.q_heads + self.kv_heads;
        Cost::of_elements(product(&[2, step.common().queries(), heads, self.head_size]))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let Self { q_heads, kv_heads, head_size, rel_extent, rel_rank, conv_width } = *self;
        let dtype = step.common().dtype;
        let tokens = step.common().queries();
        let channels = kv_heads * head_size;
        let state = [step.common().lengths().len(), conv_width - 1, channels];
        let per_token =
            product(&[q_heads, rel_rank, rel_extent]) + product(&[2, channels, conv_width]);
        let mut footprint = Footprint::new(step)
            .input("r", dtype, &[tokens, q_heads, rel_rank])
            .input("rel_proj", dtype, &[rel_rank, rel_extent])
            .input("k_conv_weight", dtype, &[channels, conv_width])
            .input("v_conv_weight", dtype, &[channels, conv_width])
            .input("k_conv_state", dtype, &state)
            .input("v_conv_state", dtype, &state)
            .sampled_output("rel_logits", output_type(dtype), &[tokens, q_heads, rel_extent])
            .multiply_adds(tokens, per_token);
        for (name, heads) in [("q", q_heads), ("k", kv_heads), ("v", kv_heads)] {
            let shape = [tokens, heads, head_size];
            footprint = footprint.input(name, dtype, &shape).sampled_output(
                name,
                output_type(dtype),
                &shape,
            );
        }
        Ok(footprint)
    }

    fn smaller(&self) -> Vec<Change> {
        [
            fewer_heads(self.q_heads, self.kv_heads),
            narrower("head_size", self.head_size),
            fewer("rel_extent", self.rel_extent, 1),
            fewer("rel_rank", self.rel_rank, 1),
            fewer("conv_width", self.conv_width, 2),
        ]
        .concat()
    }
}
