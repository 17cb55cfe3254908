//! Scales that are tensors, and the packed NVFP4 cache. `attention` reads them, and `kv_cache_write`
//! writes them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::pages::Pages;
use crate::bind::Binder;
use crate::error::{refuse, require};
use crate::nvfp4::BLOCK;
use crate::{Addition, Confusion, DType, Result, Tensor};

pub(super) const DESCALES: Addition =
    Addition::of_inputs("descales", &["q_descale", "k_descale", "v_descale"]);
pub(super) const KV_FORMAT: Addition = Addition::of_params(&["kv_format"]);

pub(super) const OTHER_DESCALE_LAYOUT: Confusion = Confusion::new(
    "other-descale-layout",
    "takes V's scales in the other `v_descale_layout`",
    |call| {
        call.set("v_descale_layout", "linear").or_else(|| call.set("v_descale_layout", "trtllm"))
    },
);

/// TensorRT-LLM interleaves the scales of this number of tokens.
const INTERLEAVED_TOKENS: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KvFormat {
    #[default]
    Plain,
    Nvfp4,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DescaleLayout {
    #[default]
    Linear,
    Trtllm,
}

/// The factors of one operand's stored values.
#[derive(Clone, Copy)]
pub struct Descale<'a> {
    pub name: &'static str,
    pub tensor: Tensor<'a>,
    /// The scales of one token and head, G. `None` if they go by sequence and KV head.
    pub groups: Option<usize>,
    pub layout: DescaleLayout,
}

impl DescaleLayout {
    /// The offset in its page, and the column, at which the scale of one offset and group lies.
    pub fn place(self, offset: usize, group: usize, groups: usize) -> (usize, usize) {
        if self == Self::Linear {
            return (offset, group);
        }
        let within = offset % INTERLEAVED_TOKENS;
        let number = groups * (offset - within) + INTERLEAVED_TOKENS * group + within;
        (number / groups, number % groups)
    }
}

impl<'a> Descale<'a> {
    /// Binds the optional scales of an operand, whose rows hold `channels` values. `by_head` is the
    /// number of sequences and of KV heads, if the scales may go by those.
    pub(super) fn bind(
        binder: &Binder<'a, '_>,
        name: &'static str,
        (operand, channels): (Tensor, usize),
        by_head: Option<[usize; 2]>,
    ) -> Result<Option<Self>> {
        let is_nvfp4 = operand.dtype() == DType::U8;
        if binder.get(name).is_none() && !is_nvfp4 {
            return Ok(None);
        }
        let tensor = binder.any_shape(name, &[if is_nvfp4 { DType::E4M3 } else { DType::F32 }])?;
        let shape = tensor.shape();
        let outer = &operand.shape()[..operand.shape().len() - 1];
        let groups = match (shape.split_last(), by_head.filter(|_| !is_nvfp4)) {
            (Some((groups, rest)), _) if rest == outer => Some(*groups),
            (Some((heads, [first])), Some([sequences, kv_heads]))
                if *heads == kv_heads && [1, sequences].contains(first) =>
            {
                None
            }
            (_, Some([sequences, heads])) => refuse!(
                "`{name}` has shape {shape:?}; expected [1 or {sequences}, {heads}], \
                 or {outer:?} and then the scales of a head"
            ),
            _ => refuse!(
                "`{name}` has shape {shape:?}; expected {outer:?} and then the scales of a head"
            ),
        };
        if let Some(groups) = groups {
            require!(
                groups > 0 && channels.is_multiple_of(groups),
                "`{name}` has {groups} scales for a head, and that does not divide its {channels} channels"
            );
            require!(
                !is_nvfp4 || groups * BLOCK == channels,
                "`{name}` has {groups} scales for {channels} channels; NVFP4 has one for every {BLOCK}"
            );
        }
        Ok(Some(Self { name, tensor, groups, layout: DescaleLayout::Linear }))
    }

    /// Gives V's scales the layout that the call asks for.
    pub(super) fn lay_out(
        descale: &mut Option<Self>,
        layout: DescaleLayout,
        format: KvFormat,
        pages: Option<Pages>,
    ) -> Result<()> {
        if layout == DescaleLayout::Linear {
            return Ok(());
        }
        let (Some(descale), Some(pages), KvFormat::Nvfp4) = (descale, pages, format) else {
            refuse!("`v_descale_layout` trtllm needs the `kv_format` nvfp4");
        };
        let sizes = [pages.size, descale.groups.unwrap_or(1)];
        require!(
            sizes.iter().all(|size| size.is_multiple_of(INTERLEAVED_TOKENS)),
            "`v_descale_layout` trtllm needs multiples of {INTERLEAVED_TOKENS}, \
             but a page has {} tokens and a head {} scales",
            sizes[0],
            sizes[1]
        );
        descale.layout = layout;
        Ok(())
    }

    /// The element that scales one group of a slot and head in a paged cache.
    pub(super) fn element(&self, pages: Pages, slot: usize, head: usize, group: usize) -> usize {
        let groups = self.tensor.view.width();
        let offset = slot % pages.size;
        let (moved, column) = self.layout.place(offset, group, groups);
        pages.row(slot - offset + moved, head) * groups + column
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trtllm_puts_the_scales_of_four_tokens_side_by_side() {
        let place = |offset, group| DescaleLayout::Trtllm.place(offset, group, 8);
        assert_eq!(
            [place(0, 0), place(1, 0), place(0, 1), place(3, 7)],
            [(0, 0), (0, 1), (0, 4), (3, 7)]
        );
        assert_eq!([place(0, 2), place(6, 3)], [(1, 0), (5, 6)]);
    }
}
