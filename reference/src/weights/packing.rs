//! How checkpoints pack integer codes into words.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::WeightFormat;
use crate::error::require;
use crate::{DType, Result, Tensor};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Packing {
    #[default]
    Plain,
    Gptq,
    GptqV2,
    Awq,
    CompressedTensors,
}

/// Where the entries of a matrix by row of W lie in a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fields {
    /// The rows of W run along the tensor's last axis.
    pub is_transposed: bool,
    /// The entries in one element, lowest first, and the bits of each.
    pub count: usize,
    pub bits: usize,
    /// An element holds entries of neighbouring rows of W, not of neighbouring columns.
    pub spans_rows: bool,
    /// Its fields hold the entries 0, 2, 4, 6, 1, 3, 5 and 7.
    pub has_awq_order: bool,
}

/// A tensor, and how its entries are found.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub tensor: Tensor<'a>,
    pub fields: Fields,
}

impl Packing {
    pub(super) fn require_format(self, format: WeightFormat) -> Result<()> {
        let is_known = match self {
            Self::Plain => true,
            Self::Gptq | Self::GptqV2 => format.is_integer(),
            Self::Awq => format == WeightFormat::Int4,
            Self::CompressedTensors => format.is_integer() || format == WeightFormat::Nvfp4,
        };
        require!(is_known, "the `packing` {self} cannot be used with the `format` {format}");
        Ok(())
    }

    /// Whether it may come with `w_group`.
    pub fn has_act_order(self) -> bool {
        matches!(self, Self::Plain | Self::Gptq | Self::GptqV2)
    }

    /// Whether codes and zero points are packed into I32.
    pub fn has_words(self, format: WeightFormat) -> bool {
        self != Self::Plain && format.is_integer()
    }

    /// The layouts of `w`, `w_scale` and `w_zero`.
    pub fn fields(self, format: WeightFormat) -> [Fields; 3] {
        let bits = if format.has_nibbles() { 4 } else { 8 };
        let whole = Fields {
            is_transposed: false,
            count: 1,
            bits,
            spans_rows: false,
            has_awq_order: false,
        };
        if !self.has_words(format) {
            return [Fields { count: 8 / bits, ..whole }, whole, whole];
        }
        let scales = Fields { is_transposed: self != Self::CompressedTensors, ..whole };
        let is_awq = self == Self::Awq;
        let zeros = Fields { count: 32 / bits, spans_rows: true, has_awq_order: is_awq, ..scales };
        [Fields { spans_rows: is_awq, ..zeros }, scales, zeros]
    }
}

impl Fields {
    /// The shape of the tensor for a matrix of this size. The last element may be partly used.
    pub fn shape(&self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        self.oriented(match self.spans_rows {
            true => [rows.div_ceil(self.count), columns],
            false => [rows, columns.div_ceil(self.count)],
        })
    }

    /// The size of the matrix that fills a tensor of this shape.
    pub(super) fn size(&self, shape: [usize; 2]) -> [usize; 2] {
        let [rows, columns] = self.oriented(shape);
        if self.spans_rows { [rows * self.count, columns] } else { [rows, columns * self.count] }
    }

    /// The index of the element that holds an entry, and the lowest bit of its field.
    pub fn place(&self, [row, column]: [usize; 2]) -> ([usize; 2], usize) {
        let (index, entry) = match self.spans_rows {
            true => ([row / self.count, column], row % self.count),
            false => ([row, column / self.count], column % self.count),
        };
        let field = if self.has_awq_order { entry / 2 + entry % 2 * 4 } else { entry };
        (self.oriented(index), field * self.bits)
    }

    fn oriented(&self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        if self.is_transposed { [columns, rows] } else { [rows, columns] }
    }
}

impl Packed<'_> {
    /// The entries of one row of W. The rows of several experts are numbered through.
    pub fn row(&self, row: usize, columns: usize) -> Vec<f64> {
        let Self { tensor, fields } = self;
        let field = |element: f64, shift: usize| match fields.count {
            1 => element,
            _ => f64::from((element as i32 >> shift) & ((1 << fields.bits) - 1)),
        };
        if tensor.dtype() == DType::I32 || fields.is_transposed {
            let entry = |column: usize| {
                let ([first, second], shift) = fields.place([row, column]);
                field(tensor.get(first * tensor.view.width() + second), shift)
            };
            return (0..columns).map(entry).collect();
        }
        // Plain rows are read whole, since a product reads millions of them.
        let elements = tensor.row(row);
        match fields.count {
            1 => elements,
            _ => elements.into_iter().flat_map(|byte| [field(byte, 0), field(byte, 4)]).collect(),
        }
    }
}

impl fmt::Display for Packing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
