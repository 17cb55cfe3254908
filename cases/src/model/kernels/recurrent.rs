//! The kernels of a recurrent layer: its own, and the modules around them.

use anyhow::Result;
use serde_json::json;

use super::lister::{Entry, Lister};
use super::norms::Norm;
use super::products::Role;
use crate::model::Kind;
use crate::model::recurrent::Recurrent;

impl Lister<'_> {
    pub fn recurrent_kernels(&mut self, kind: &Kind, layer: &Recurrent) {
        let words = format!("{} channels, {} taps", layer.channels(), layer.conv_width);
        self.judged_on(Entry::new("convolution").sized(words), "causal_conv1d", &kind.name);
        let name = if layer.is_scan() { "selective scan" } else { "delta rule" };
        self.judged_on(Entry::new(name).sized(kind.describe()), layer.op(), &kind.name);
    }

    pub fn recurrent(&mut self, layer: &Recurrent) -> Result<()> {
        let Recurrent { key_heads, value_heads: heads, value_size: size, .. } = *layer;
        let (hidden, channels, values) = (self.hidden()?, layer.channels(), heads * size);
        let has_bias = layer.is_scan() && self.config.is("use_bias", true);
        let mut input =
            |name, parts: &[_], depth| self.product(name, parts, depth, Role::Input, has_bias);
        let gated = Norm::of_heads(heads, size).with("gated", json!({"gated": true}));
        let (norm, modules) = match layer.label() {
            "mamba" => {
                input("input projection", &[("mixer.in_proj", channels + values + heads)], hidden);
                let keys = json!({"gated": true, "norm_weight": "per_head", "params": {"gate_order": "before"}});
                let norm = Norm::of_heads(key_heads, values / key_heads).with("gated before", keys);
                (norm, ["mixer.norm", "mixer.out_proj"])
            }
            "kda" => {
                let parts = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];
                input("input projection", &parts.map(|module| (module, values)), hidden);
                let (decay, gate) = ("self_attn.forget_gate.f_a_proj", "self_attn.g_a_proj");
                input(
                    "gate projection",
                    &[("self_attn.b_proj", heads), (decay, size), (gate, size)],
                    hidden,
                );
                input("decay expansion", &[("self_attn.forget_gate.f_b_proj", values)], size);
                input("output gate expansion", &[("self_attn.g_b_proj", values)], size);
                let norm = gated.with("sigmoid", json!({"params": {"gate_activation": "sigmoid"}}));
                (norm, ["self_attn.o_norm", "self_attn.o_proj"])
            }
            _ => {
                self.delta_net_inputs(hidden, [channels, values, heads]);
                (gated, ["linear_attn.norm", "linear_attn.out_proj"])
            }
        };
        self.norm("gated norm", &modules[..1], norm)?;
        self.product("output projection", &[(modules[1], hidden)], values, Role::Output, has_bias);
        Ok(())
    }

    fn delta_net_inputs(&mut self, hidden: usize, [channels, values, heads]: [usize; 3]) {
        let (main, gates) = match self.config.is_of("qwen3_next") {
            true => (
                vec![("linear_attn.in_proj_qkvz", channels + values)],
                vec![("linear_attn.in_proj_ba", 2 * heads)],
            ),
            false => (
                vec![("linear_attn.in_proj_qkv", channels), ("linear_attn.in_proj_z", values)],
                vec![("linear_attn.in_proj_b", heads), ("linear_attn.in_proj_a", heads)],
            ),
        };
        self.product("input projection", &main, hidden, Role::Input, false);
        self.product("gate projection", &gates, hidden, Role::Input, false);
    }
}
