//! Tensors with a batch axis, and the mix-up of tokens with heads.

use std::fmt;

use kernproof_reference::Operation;
use serde::Deserialize;

use crate::array::{Array, Arrays, borrowed};
use crate::padding::nan_tokens;
use crate::{Error, Result};

/// The inputs that have a row for each query, and those that have one for each key.
const BY_QUERY: [&str; 6] = ["q", "x", "residual", "gate", "rel_logits", "q_descale"];
const BY_KEY: [&str; 4] = ["k", "v", "k_descale", "v_descale"];

/// The order of the batch, head, sequence and channel axes in a tensor that has all four.
/// Without one, an operation takes [tokens, heads, channels].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    /// As in PyTorch's `scaled_dot_product_attention`.
    Bhsd,
    /// As in FlashAttention and JAX.
    Bshd,
}

/// Which tensors are read with their tokens and heads exchanged.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Exchanged {
    inputs: bool,
    main_output: bool,
    other_outputs: bool,
}

/// A call's tensors in the operation's own layout.
pub(crate) struct Packed<'a> {
    pub inputs: Arrays<'a>,
    pub outputs: Arrays<'a>,
    /// The number of queries in each sequence, if the call came with a batch axis.
    pub length: Option<usize>,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bhsd => "\"bhsd\", [batch, heads, tokens, channels]",
            Self::Bshd => "\"bshd\", [batch, tokens, heads, channels]",
        })
    }
}

impl Layout {
    fn other(self) -> Self {
        if self == Self::Bhsd { Self::Bshd } else { Self::Bhsd }
    }

    /// Where an element of a packed output lies in the caller's tensor.
    pub(crate) fn index(self, packed: &[usize], length: usize) -> Option<Vec<usize>> {
        let &[token, head, channel] = packed else { return None };
        let (sequence, row) = (token / length, token % length);
        Some(match self {
            Self::Bhsd => vec![sequence, head, row, channel],
            Self::Bshd => vec![sequence, row, head, channel],
        })
    }
}

impl Exchanged {
    /// The readings that a call may have been meant in, likeliest first.
    pub fn candidates(op: &Operation, outputs: &Arrays) -> Vec<Self> {
        let has_heads = op.input_names().contains(&BY_QUERY[0]);
        let reading = |bits: u8| Self {
            inputs: bits & 4 != 0,
            main_output: bits & 2 != 0,
            other_outputs: bits & 1 != 0,
        };
        let all = [6, 7, 2, 3, 1, 4, 5].map(reading).into_iter();
        all.filter(|one| has_heads && (outputs.len() > 1 || !one.other_outputs)).collect()
    }

    /// Says which tensors seem to be in another layout than `stated`.
    pub fn describe(self, stated: Option<Layout>) -> String {
        let which = match (self.inputs, self.main_output) {
            (true, true) => "the tensors have",
            (true, false) => "the inputs, but not the output, have",
            (false, true) => "the output, but not the inputs, has",
            (false, false) => "the second output has",
        };
        let (found, stated) = match stated {
            Some(stated) => (stated.other().to_string(), stated.to_string()),
            None => ("[heads, tokens, channels]".into(), "[tokens, heads, channels]".into()),
        };
        format!("a likely mix-up of layout: {which} the layout {found}, in place of {stated}")
    }
}

impl<'a> Packed<'a> {
    pub fn new(
        op: &Operation,
        [inputs, outputs]: [&'a Arrays; 2],
        layout: Option<Layout>,
        exchanged: Exchanged,
    ) -> Result<Self> {
        let mut packed = Self { inputs: borrowed(inputs), outputs: Arrays::new(), length: None };
        let rank = 3 + usize::from(layout.is_some());
        let is_bhsd = layout == Some(Layout::Bhsd);
        let tokens_first = |array: Array<'a>, is_exchanged: bool| match is_bhsd != is_exchanged {
            true => array.transposed(rank - 3),
            false => array,
        };
        // The batch size and the length of the queries, and then of the keys.
        let mut sizes = [None; 2];
        for (names, size) in [&BY_QUERY[..], &BY_KEY].into_iter().zip(&mut sizes) {
            for name in names {
                let Some(array) = inputs.get(name).filter(|x| x.shape().len() == rank) else {
                    continue;
                };
                let mut array = tokens_first(array.borrowed(), exchanged.inputs);
                if let Some(layout) = layout {
                    let own = [array.shape()[0], array.shape()[1]];
                    if *size.get_or_insert(own) != own {
                        return Err(misfit(name, inputs, layout));
                    }
                    array = array.flattened()?;
                }
                packed.inputs.insert(name, array);
            }
        }
        let queries =
            layout.map(|layout| packed.add_batch(op, inputs, layout, sizes)).transpose()?;
        for (name, array) in outputs {
            let is_main = op.output_names().first() == Some(name);
            let is_exchanged =
                if is_main { exchanged.main_output } else { exchanged.other_outputs };
            let mut array = array.borrowed();
            // An output such as `lse` has no channels, and a cache has no batch.
            if (rank - 1..=rank).contains(&array.shape().len()) && !name.ends_with("_cache") {
                array = tokens_first(array, is_exchanged);
                if let Some([batch, length]) = queries {
                    // FlashAttention's `lse` has its heads first, whatever the layout of the rest.
                    if array.shape().len() < rank && array.shape()[1] != length {
                        array = array.transposed(1);
                    }
                    let fits = array.shape()[..2] == [batch, length];
                    array = if fits { array.flattened()? } else { outputs[name].borrowed() };
                }
            }
            packed.outputs.insert(name, array);
        }
        let queries = packed.drop_tail("cu_seqlens_q", &BY_QUERY)?;
        packed.drop_tail("cu_seqlens_k", &BY_KEY)?;
        if let Some([before, after]) = queries {
            let padded = packed.outputs.values_mut().filter(|x| x.shape().first() == Some(&before));
            padded.for_each(|array| array.truncate(after));
        }
        Ok(packed)
    }

    /// An engine pads its tokens to the size of a captured graph. If the rows after the last sequence
    /// hold NaN, they are left out, and this returns the numbers of rows before and after.
    fn drop_tail(&mut self, offsets: &str, names: &[&str]) -> Result<Option<[usize; 2]>> {
        let main = self.inputs.get(names[0]).filter(|main| main.shape().len() == 3);
        let Some((offsets, main)) = self.inputs.get(offsets).zip(main) else { return Ok(None) };
        let rows = main.shape()[0];
        let end = offsets.tensor()?.to_vec().last().map_or(rows, |end| *end as usize);
        if end >= rows || nan_tokens(main.tensor()?).range(end..).count() < rows - end {
            return Ok(None);
        }
        let by_row = self.inputs.iter_mut().filter(|(name, _)| names.contains(name));
        let padded = by_row.filter(|(_, array)| array.shape().len() == 3);
        padded.for_each(|(_, array)| array.truncate(end));
        Ok(Some([rows, end]))
    }

    /// Tells the operation where each sequence starts. Returns the batch size and the queries' length.
    fn add_batch(
        &mut self,
        op: &Operation,
        given: &Arrays,
        layout: Layout,
        [queries, keys]: [Option<[usize; 2]>; 2],
    ) -> Result<[usize; 2]> {
        let Some([batch, length]) = queries else {
            return Err(Error::new(format!("the layout is {layout}, but no input has these axes")));
        };
        self.length = Some(length);
        if let Some(name) = given.keys().find(|name| name.starts_with("cu_seqlens")) {
            return Err(Error::new(format!(
                "`{name}` is for packed tensors, which take no layout"
            )));
        }
        if keys.is_some_and(|[own, _]| own != batch) {
            return Err(misfit(BY_KEY[0], given, layout));
        }
        let lengths = [("cu_seqlens_q", Some(length)), ("cu_seqlens_k", keys.map(|size| size[1]))];
        for (name, length) in lengths.into_iter().filter(|one| op.input_names().contains(&one.0)) {
            let Some(length) = length else { continue };
            let offsets = Vec::from_iter((0..=batch).map(|at| (at * length) as i64));
            self.inputs.insert(name, Array::from_slice(&[batch + 1], &offsets)?);
        }
        if let Some(positions) = self.inputs.get("positions") {
            let shared = positions.shape() == [length] || positions.shape() == [1, length];
            if shared || positions.shape() == [batch, length] {
                let (tensor, copies) = (positions.tensor()?, if shared { batch } else { 1 });
                let bytes = tensor.to_bytes().repeat(copies);
                let all = Array::owning(tensor.dtype(), &[batch * length], bytes);
                self.inputs.insert("positions", all);
            }
        }
        Ok([batch, length])
    }
}

fn misfit(name: &str, inputs: &Arrays, layout: Layout) -> Error {
    let shapes = inputs.iter().map(|(name, array)| format!("`{name}` is {:?}", array.shape()));
    let shapes = Vec::from_iter(shapes).join(", ");
    Error::new(format!("`{name}` does not fit the other inputs in the layout {layout}: {shapes}"))
}

/// A reminder for a call that was refused, and has a batch axis but no layout.
pub(crate) fn missing(inputs: &Arrays, layout: Option<Layout>) -> Option<String> {
    let has_batch = |name| inputs.get(name).is_some_and(|array| array.shape().len() == 4);
    (layout.is_none() && BY_QUERY.iter().any(has_batch))
        .then(|| format!("with a batch axis, give the layout {} or {}", Layout::Bhsd, Layout::Bshd))
}
