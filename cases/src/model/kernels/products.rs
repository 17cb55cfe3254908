//! The matrix products of a model, in the formats of its checkpoint, and their quantizers.

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};

use super::NO_OPERATION;
use super::lister::{Cases, Entry, Lister};
use crate::model::quantization::{Cells, Format, Fp8, Packed, Scaling, Stored};
use crate::segment::merge;

/// vLLM's floor for the scale of a token.
const LEAST_TOKEN_SCALE: f64 = 1.0 / (448.0 * 512.0);
/// Few enough rows to be cheap, and enough for every word of a packing.
const UNPACKED_ROWS: &str = "rows-64";

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Each rank has all columns of its weights.
    Input,
    /// The ranks divide the columns.
    Output,
    Head,
    /// Engines keep it unquantized, whatever the checkpoint's lists say.
    Float,
    /// The same, with a result in f32.
    Wide,
}

impl Lister<'_> {
    /// `parts` are modules with their rows. Engines fuse them into one product, if they have one format.
    pub fn product(
        &mut self,
        name: &str,
        parts: &[(&str, usize)],
        depth: usize,
        role: Role,
        has_bias: bool,
    ) {
        let format_of = |module: &str| match role {
            Role::Float | Role::Wide => Ok(Format::Float),
            Role::Head => self.quantization.of_head(),
            Role::Input | Role::Output => self.quantization.of_module(self.layer, module),
        };
        let format = format_of(parts[0].0);
        if parts[1..].iter().any(|(module, _)| format_of(module) != format) {
            return parts.iter().for_each(|one| self.product(name, &[*one], depth, role, has_bias));
        }
        let rows: usize = parts.iter().map(|(_, rows)| rows).sum();
        let mut words = format!("{rows} x {depth}");
        format.iter().for_each(|format| words += &format!(", {}", format.describe(self.dtype)));
        words += if role == Role::Wide { ", result in f32" } else { "" };
        words += if has_bias { ", bias" } else { "" };
        let modules = Vec::from_iter(parts.iter().map(|(module, _)| *module));
        let cases = self.product_cases(&format, [rows, depth], role, has_bias);
        let is_judged = cases.is_ok();
        self.judged(Entry::new(name).of(&modules).sized(words), cases);
        if let (Ok(format), true) = (&format, is_judged) {
            self.quantizer(format, depth);
            self.unpacking(format);
        }
    }

    fn product_cases(
        &self,
        format: &Stored,
        [rows, depth]: [usize; 2],
        role: Role,
        has_bias: bool,
    ) -> Result<Cases> {
        let format = format.as_ref().map_err(|why| anyhow!("{why}"))?;
        self.require_whole_blocks(format, depth, role == Role::Output)?;
        let (op, own) = match format {
            Format::Float if role == Role::Wide => {
                ("linear", json!({"params": {"out_dtype": "f32"}}))
            }
            Format::Float => ("linear", json!({})),
            Format::Fp8(Fp8 { cells, activations, .. }) => {
                let mode = if activations.is_some() { "w8a8" } else { "w8a16" };
                let params = json!({"mode": mode, "block_shape": cells.shape([rows, depth])});
                ("fp8_block_gemm", json!({"params": params}))
            }
            Format::Packed(packed) => {
                let mut keys = packed_keys(packed, "format");
                keys["params"]["a_format"] = packed.activations.into();
                keys["params"]["out_dtype"] = self.dtype.into();
                ("linear", keys)
            }
        };
        let mut keys = json!({"dtype": self.dtype, "out_features": rows, "in_features": depth, "bias": has_bias});
        merge(&mut keys, own);
        // In a prefill, the head sees only the last token of each sequence.
        let prefill = if role == Role::Head { "" } else { "tokens-130/judge8/normal" };
        Ok(Cases::new(op, keys, "tokens-2/normal", prefill))
    }

    /// Fails if a block of weights that share a scale would be cut.
    pub fn require_whole_blocks(
        &self,
        format: &Format,
        depth: usize,
        is_split: bool,
    ) -> Result<()> {
        let (block, may_end_early) = match format {
            Format::Fp8(Fp8 { cells: Cells::Block([_, columns]), .. }) => (*columns, true),
            Format::Packed(packed) => (packed.group.unwrap_or(1), packed.is_integer()),
            _ => (1, true),
        };
        let is_cut = is_split && self.ranks > 1;
        ensure!(
            depth.is_multiple_of(block) || (may_end_early && !is_cut && depth.is_multiple_of(2)),
            "its {depth} columns are no whole number of blocks of {block}"
        );
        Ok(())
    }

    /// What turns activations of this width into the operand of a product.
    fn quantizer(&mut self, format: &Format, width: usize) {
        let entry =
            |words: &str| Entry::new("activation quantizer").sized(format!("{width}, {words}"));
        match format {
            Format::Fp8(Fp8 { cells, activations: Some(scaling), has_pow2_scales }) => {
                let mut keys = match (scaling, cells) {
                    (Scaling::Group, Cells::Block([_, size])) => {
                        json!({"params": {"granularity": "group", "group_size": size, "eps": 1e-10}})
                    }
                    (Scaling::Group | Scaling::Token, _) => {
                        json!({"params": {"granularity": "token", "min_scale": LEAST_TOKEN_SCALE}})
                    }
                    (Scaling::Tensor | Scaling::Static, _) => json!({
                        "static_scale": *scaling == Scaling::Static,
                        "params": {"granularity": "tensor", "apply": "reciprocal"},
                    }),
                };
                keys["params"]["pow2_scale"] = (*has_pow2_scales).into();
                let powers = if *has_pow2_scales { ", powers of two" } else { "" };
                let entry = entry(&format!("FP8 {}{powers}", scaling.describe()));
                self.judged(entry, Ok(self.quantizer_cases("fp8_quantize", width, keys)));
            }
            Format::Packed(Packed { activations: "int8", .. }) => {
                self.not_covered(entry("int8"), NO_OPERATION);
            }
            Format::Packed(packed) if packed.activations != "float" => {
                let mut keys = json!({"params": {"format": packed.activations}});
                merge(&mut keys, scale_rounding(packed));
                let cases = self.quantizer_cases("block_quantize", width, keys);
                self.judged(entry(packed.activations), Ok(cases));
            }
            _ => {}
        }
    }

    pub fn quantizer_cases(&self, op: &'static str, width: usize, mut keys: Value) -> Cases {
        merge(&mut keys, json!({"dtype": self.dtype, "in_features": width}));
        Cases::new(op, keys, "tokens-9/edges", "tokens-{1,130}/normal")
    }

    /// Products are judged on plain weights, so a checkpoint's own packing needs cases beside them.
    pub fn unpacking(&mut self, format: &Format) {
        let Format::Packed(packed @ Packed { packing: Some(packing), .. }) = format else { return };
        let width = packed.group.unwrap_or(1).next_multiple_of(128).saturating_mul(4);
        let mut keys = packed_keys(packed, "format");
        let rest =
            json!({"dtype": self.dtype, "in_features": width, "params": {"packing": packing}});
        merge(&mut keys, rest);
        let ids = ["normal", "edges"].map(|input| format!("{UNPACKED_ROWS}/{input}"));
        let entry = Entry::new("unpacking of weights");
        let words = format!("{}, packed as {packing}", packed.describe_weights());
        let cases = Cases::new("weight_dequantize", keys, &ids[0], &ids[1]);
        self.judged(entry.sized(words), Ok(cases));
    }
}

/// The keys that describe packed weights. `param` is the operation's name for their format.
pub fn packed_keys(packed: &Packed, param: &str) -> Value {
    let mut keys = json!({"params": {param: packed.weights}});
    if packed.is_integer() {
        keys["params"]["group_size"] = packed.group.map_or(json!(-1), Value::from);
        merge(
            &mut keys,
            json!({"zero_points": packed.has_zero_points, "act_order": packed.has_act_order}),
        );
    }
    keys
}

/// vLLM and compressed-tensors round the scales of MXFP4 activations otherwise than those of MXFP8.
pub fn scale_rounding(packed: &Packed) -> Value {
    match packed.activations {
        "mxfp4" => json!({"params": {"scale_rounding": "even"}}),
        _ => json!({}),
    }
}
