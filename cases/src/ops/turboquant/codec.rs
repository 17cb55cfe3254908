//! The cases of `turboquant_encode` and `turboquant_decode`.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::turboquant::{decode, encode};
use kernproof_reference::turboquant::{KeyFormat, Slot};
use kernproof_reference::{DType, Format};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{PackedCache, key_and_value};
use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::Footprint;
use crate::ops::page_pool::HUGE_OFFSETS;
use crate::ops::quantize::KvHeads;
use crate::random::Random;
use crate::recipe::{Link, Recipe};
use crate::released::elements_of_new_tokens;
use crate::shrink::Change;
use crate::step::Step;
use crate::values::{fill_with, rounding_edges};

/// A case that names no `block_size` has no cache.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Encode {
    #[serde(flatten)]
    cache: PackedCache,
    /// A quarter of the tokens have the slot -1, and are skipped.
    holes: bool,
}

impl Recipe for Encode {
    type Op = encode::TurboquantEncode;
    const DESIGNS: &[Design] =
        &[Design::Normal, Design::Sunk, Design::Ladder, Design::Flat, Design::Edges];
    const LINKS: &[Link] = &[];
    const TAGS: &[(Tag, &str)] = &[HUGE_OFFSETS];

    fn check(&self, common: &Common) -> Result<()> {
        self.cache.layer.check(common)
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        builder.require_queries_among_keys()?;
        let InputBuilder { common, lengths, .. } = *builder;
        let designer = self.cache.layer.designer(builder)?;
        let slot = self.cache.slot()?;
        let new = builder.queries()?;
        let heads = self.cache.layer.kv_heads;

        let unit = if slot.key_format == KeyFormat::E4b15 { 1.0 / 256.0 } else { 1.0 };
        let edges = rounding_edges(Format::E4M3Fn).into_iter().filter(|x| x.abs() < 1e4);
        let edges = Vec::from_iter(edges.map(|x| x * unit));
        let top_code = (1 << slot.preset.bits().1) - 1;
        let shape = [new.tokens(), heads, slot.width];
        let mut inputs = Vec::new();
        for (side, name) in ["key", "value"].into_iter().enumerate() {
            inputs.push(builder.generate(name, common.dtype, &shape, |random, row, values| {
                if common.design == Design::Edges {
                    on_edges(random, &edges, side == 0, top_code, values);
                } else {
                    let place = new.place(row, heads).among_keys(lengths);
                    values.copy_from_slice(&key_and_value(&designer, place, slot.width)[side]);
                }
            })?);
        }
        if self.cache.block_size.is_some() {
            let holes = self.holes.then(|| builder.random.named("holes"));
            let paging = self.cache.add(builder, &designer, &|lengths| lengths.k - lengths.q)?;
            let slots = paging.slots_of_new_tokens(&new, lengths, holes);
            inputs.extend(["cache", builder.slot_mapping(&slots)?]);
        }
        builder.call(&inputs)
    }

    fn cost(&self, step: &Step) -> Cost {
        self.cache.layer.cost_of_writing(step.common())
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let common = step.common();
        let slot = self.cache.slot()?;
        let shape = |width| [common.queries(), self.cache.layer.kv_heads, width];
        let footprint = Footprint::new(step)
            .input("key", common.dtype, &shape(slot.width))
            .input("value", common.dtype, &shape(slot.width))
            .output("slots", DType::U8, &shape(slot.bytes()));
        if self.cache.block_size.is_some() {
            self.cache.count_cache(footprint, common)
        } else {
            Ok(footprint)
        }
    }

    fn smaller(&self) -> Vec<Change> {
        self.cache.smaller()
    }
}

/// Makes zero, constant and one-hot rows, ties of both kinds of code, and sizes at the ends of f16.
fn on_edges(random: Random, edges: &[f32], is_key: bool, top_code: usize, row: &mut [f64]) {
    let width = row.len();
    let draw = random.named("draw");
    match random.named("kind").below(0, 8) {
        0 => row.fill(0.0),
        1 => row.fill(draw.normal(0)),
        2 => fill_with(row, |at| if at == draw.below(0, width) { -3.0 } else { 0.0 }),
        3 => random.fill(2e-5, row),
        4 => random.fill(300.0, row),
        _ if is_key => fill_with(row, |at| edges[draw.below(at, edges.len())].into()),
        _ => {
            // The step is a power of two, and half of the values lie between two codes.
            let step = libm::exp2(draw.below(width, 8) as f64 - 5.0);
            fill_with(row, |at| (draw.below(at, 2 * top_code + 1) as f64 / 2.0 - 4.0) * step);
            row[0] = -4.0 * step;
            row[width - 1] = (top_code as f64 - 4.0) * step;
        }
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Decode {
    #[serde(flatten)]
    heads: KvHeads,
}

impl Decode {
    fn slot(&self, step: &Step) -> Result<Slot> {
        let params: decode::Params = step.params()?;
        Ok(Slot::new(params.preset, params.key_fp8_format, self.heads.head_size)?)
    }
}

impl Recipe for Decode {
    type Op = decode::TurboquantDecode;
    const DESIGNS: &[Design] = &[Design::Normal, Design::Edges];
    const LINKS: &[Link] = &[Link::Size { param: "head_size", knob: "head_size" }];
    const TAGS: &[(Tag, &str)] = &[];

    fn check(&self, _: &Common) -> Result<()> {
        Ok(())
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let design = builder.common.design;
        let slot = self.slot(&builder.step)?;
        let at = slot.offsets();
        let shape = [builder.tokens()?, self.heads.kv_heads, slot.bytes()];
        builder.generate("slots", DType::U8, &shape, |random, row, values| {
            let mut bytes = vec![0; values.len()];
            let mut x = vec![0.0; 2 * slot.width];
            random.fill(libm::exp10(4.0 * random.named("size").uniform(0) - 3.0), &mut x);
            slot.encode(&x[..slot.width], &x[slot.width..], &mut bytes);
            if design == Design::Edges {
                // Every byte occurs in every place, but for the NaNs of E4M3.
                for byte in (0..at.norm).chain(at.values..at.scale) {
                    let code = (byte + 37 * row) as u8;
                    bytes[byte] =
                        if code & 0x7F == 0x7F && byte < at.norm { code - 1 } else { code };
                }
            }
            DType::U8.decode(&bytes, values, |byte| byte);
        })?;
        builder.call(&["slots"])
    }

    fn cost(&self, step: &Step) -> Cost {
        Cost::of_elements(elements_of_new_tokens(step))
    }

    fn footprint(&self, step: &Step) -> Result<Footprint> {
        let shape @ [tokens, heads, _] = self.heads.shape(step.common().queries());
        Ok(Footprint::new(step)
            .input("slots", DType::U8, &[tokens, heads, self.slot(step)?.bytes()])
            .output("key", DType::F16, &shape)
            .output("value", DType::F16, &shape))
    }

    fn smaller(&self) -> Vec<Change> {
        self.heads.smaller()
    }
}
