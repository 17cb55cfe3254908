//! A matrix in one of the formats: its tensors, their validation, and its values.

use super::{Packed, Packing, WeightFormat, ggml};
use crate::bind::{Binder, INT, MAX_WIDTH};
use crate::error::{refuse, require};
use crate::{DType, Format, Result, Tensor};

/// The most rows of a matrix. Vocabularies reach 2^18.
const MAX_ROWS: usize = 1 << 20;

/// The inputs that hold one matrix.
#[derive(Clone, Copy)]
pub struct TensorNames {
    pub codes: &'static str,
    pub scale: &'static str,
    pub zero: &'static str,
    pub group: &'static str,
    pub global: &'static str,
}

macro_rules! tensor_names {
    ($name:literal) => {
        TensorNames {
            codes: $name,
            scale: concat!($name, "_scale"),
            zero: concat!($name, "_zero"),
            group: concat!($name, "_group"),
            global: concat!($name, "_global"),
        }
    };
}

impl TensorNames {
    pub const A: Self = tensor_names!("a");
    pub const W: Self = tensor_names!("w");
    pub const W1: Self = tensor_names!("w1");
    pub const W2: Self = tensor_names!("w2");
}

/// What a call's parameters say of a matrix.
#[derive(Clone, Copy)]
pub(crate) struct Description {
    pub names: TensorNames,
    pub format: WeightFormat,
    pub group_size: i64,
    pub packing: Packing,
    /// Every tensor has a first axis of experts.
    pub has_experts: bool,
}

/// A matrix, or one for each expert.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub names: TensorNames,
    pub format: WeightFormat,
    pub packing: Packing,
    pub codes: Packed<'a>,
    pub scale: Option<Packed<'a>>,
    pub zero: Option<Packed<'a>>,
    /// The group of each column, where the groups are not runs of neighbours.
    pub group: Option<Tensor<'a>>,
    pub global: Option<Tensor<'a>>,
    /// 1 for a single matrix.
    pub experts: usize,
    pub rows: usize,
    pub depth: usize,
    pub group_size: usize,
    /// What a confusion does to each row. It gets the expert and the row's number.
    pub(super) misread: fn(&Matrix, [usize; 2], &mut Row),
}

/// One row with its fields unpacked. A value is `(code - zero) · scale · global - minimum`.
pub(crate) struct Row {
    pub codes: Vec<f64>,
    pub groups: Vec<Group>,
    pub global: f64,
    group_size: usize,
    order: Option<Vec<f64>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Group {
    pub scale: f64,
    pub zero: f64,
    pub minimum: f64,
}

impl Description {
    /// Takes the matrix's tensors from the call. Its size follows from that of the codes.
    pub fn bind<'a>(&self, binder: &Binder<'a, '_>) -> Result<Matrix<'a>> {
        let Self { names, format, packing, .. } = *self;
        packing.require_format(format)?;
        self.refuse_unused(binder)?;
        let [code_fields, scale_fields, zero_fields] = packing.fields(format);
        let integers = |own| if packing.has_words(format) { &[DType::I32][..] } else { own };
        let tensor = binder.any_shape(names.codes, integers(format.code_types()))?;
        let codes = Packed { tensor, fields: code_fields };
        let (outer, [rows, depth]) = self.size_of(codes)?;
        let group_size = format.group(self.group_size, depth)?;
        let groups = [rows, depth.div_ceil(group_size)];

        let companion = |name: &str, types: &[DType], shape: &[usize]| {
            let tensor = binder.any_shape(name, types)?;
            let needed = [outer, shape].concat();
            require!(
                tensor.shape() == needed,
                "`{name}` has shape {:?}; {rows} x {depth} values of {format} in groups of \
                 {group_size}{} need {needed:?}",
                tensor.shape(),
                if format.is_integer() { " (`group_size`)" } else { "" }
            );
            Ok(tensor)
        };
        let by_group = |name: &str, types: &[DType], fields: super::Fields| {
            Ok(Packed { tensor: companion(name, types, &fields.shape(groups))?, fields })
        };
        let is_given = |name: &str| binder.get(name).is_some();
        let needs_zeros = packing.has_words(format) && packing != Packing::CompressedTensors;
        let matrix = Matrix {
            names,
            format,
            packing,
            codes,
            scale: (!format.scale_types().is_empty())
                .then(|| by_group(names.scale, format.scale_types(), scale_fields))
                .transpose()?,
            zero: (needs_zeros || is_given(names.zero))
                .then(|| by_group(names.zero, integers(&[DType::U8]), zero_fields))
                .transpose()?,
            group: is_given(names.group)
                .then(|| companion(names.group, INT, &[depth]))
                .transpose()?,
            global: (format == WeightFormat::Nvfp4)
                .then(|| self.global(binder, outer, rows))
                .transpose()?,
            experts: outer.iter().product(),
            rows,
            depth,
            group_size,
            misread: |_, _, _| {},
        };
        matrix.require_valid_groups().map(|()| matrix)
    }

    fn refuse_unused(&self, binder: &Binder) -> Result<()> {
        let Self { names, format, packing, .. } = *self;
        for (name, is_used) in [
            (names.scale, !format.scale_types().is_empty()),
            (names.zero, format.is_integer()),
            (names.group, format.is_integer()),
            (names.global, format == WeightFormat::Nvfp4),
        ] {
            require!(is_used || binder.get(name).is_none(), "the format {format} has no `{name}`");
        }
        require!(
            packing.has_act_order() || binder.get(names.group).is_none(),
            "the `packing` {packing} has no `{}`",
            names.group
        );
        Ok(())
    }

    /// The axis of experts, if there is one, and the rows and columns of W.
    fn size_of<'a>(&self, codes: Packed<'a>) -> Result<(&'a [usize], [usize; 2])> {
        let (name, format, shape) = (self.names.codes, self.format, codes.tensor.shape());
        let rank = 2 + usize::from(self.has_experts);
        let Some((outer, &last)) = shape.split_last_chunk().filter(|_| shape.len() == rank) else {
            refuse!("`{name}` has shape {shape:?}; expected {rank} axes");
        };
        let [rows, mut depth] = codes.fields.size(last);
        if !self.packing.has_words(format) {
            let (values, stored) = format.block();
            require!(
                last[1].is_multiple_of(stored),
                "the rows of `{name}` have {} elements; a block of {format} takes {stored}",
                last[1]
            );
            depth = last[1] / stored * values;
        }
        require!(
            (1..=MAX_WIDTH).contains(&depth),
            "the rows of `{name}` have {depth} values; the limits are 1 and {MAX_WIDTH}"
        );
        Ok((outer, [rows, depth]))
    }

    fn global<'a>(
        &self,
        binder: &Binder<'a, '_>,
        outer: &[usize],
        rows: usize,
    ) -> Result<Tensor<'a>> {
        let global = binder.any_shape(self.names.global, &[DType::F32])?;
        let [shared, by_row] = [1, rows].map(|count| [outer, &[count]].concat());
        require!(
            global.shape() == shared || global.shape() == by_row,
            "`{}` has shape {:?}; expected {shared:?} or {by_row:?}",
            self.names.global,
            global.shape()
        );
        Ok(global)
    }
}

impl Matrix<'_> {
    pub fn groups(&self) -> usize {
        self.depth.div_ceil(self.group_size)
    }

    /// Whether one scale serves a whole row, so that a kernel may apply it to the finished sum.
    pub(crate) fn scales_whole_sums(&self) -> bool {
        self.global.is_some() || self.scale.is_some() && self.groups() == 1
    }

    /// In compressed-tensors, the block scales of NVFP4 are divided by the global one.
    pub fn divides_by_global(&self) -> bool {
        self.packing == Packing::CompressedTensors
    }

    /// What is added to a stored zero point, modulo the number of codes.
    pub fn zero_offset(&self) -> usize {
        usize::from(self.packing == Packing::Gptq)
    }

    /// Refuses weights without rows, or with too many. Activations may have any number.
    pub(crate) fn require_rows(&self) -> Result<()> {
        let (name, rows) = (self.names.codes, self.rows);
        require!(
            (1..=MAX_ROWS).contains(&rows),
            "`{name}` has {rows} rows; the limits are 1 and {MAX_ROWS}"
        );
        Ok(())
    }

    /// A kernel indexes with these, so they are checked before any kernel runs.
    fn require_valid_groups(&self) -> Result<()> {
        let Some(group) = self.group else { return Ok(()) };
        let (entries, count) = (group.to_vec(), self.groups());
        if let Some(at) = entries.iter().position(|entry| !(0.0..count as f64).contains(entry)) {
            let (name, index) = (self.names.group, group.view.index_of(at));
            refuse!("`{name}`{index:?} is {}; there are {count} groups", entries[at]);
        }
        Ok(())
    }

    /// Unpacks a row, and refuses what the format does not allow in it.
    pub(crate) fn row(&self, expert: usize, row: usize) -> Result<Row> {
        let number = expert * self.rows + row;
        let (codes, groups) = match self.format.is_ggml() {
            true => self.unpack_blocks(number),
            false => (self.unpack_codes(number), self.unpack_groups(number)),
        };
        let global = self.global.map_or(1.0, |global| match global.view.width() {
            1 => global.get(expert),
            _ => global.get(number),
        });
        let order = self.group.map(|group| group.row(expert));
        let mut unpacked = Row { codes, groups, global, group_size: self.group_size, order };
        self.require_legal(&unpacked, number)?;
        (self.misread)(self, [expert, row], &mut unpacked);
        Ok(unpacked)
    }

    fn unpack_codes(&self, row: usize) -> Vec<f64> {
        let mut codes = self.codes.row(row, self.depth);
        if self.format.code_format() == Some(Format::E2M1) {
            let values: [f64; 16] = std::array::from_fn(|code| Format::E2M1.decode(code as u16));
            codes.iter_mut().for_each(|code| *code = values[*code as usize % 16]);
        }
        codes
    }

    fn unpack_groups(&self, row: usize) -> Vec<Group> {
        let count = self.groups();
        let scales = self.scale.map_or(vec![1.0], |scale| scale.row(row, count));
        let zeros = self.zero.map(|zero| zero.row(row, count));
        let codes = 2.0 * f64::from(self.format.zero());
        let group = |(at, scale): (usize, f64)| Group {
            scale: if self.format.is_mx() { Format::E8M0.decode(scale as u16) } else { scale },
            zero: match &zeros {
                Some(zeros) if self.zero_offset() == 1 => (zeros[at] + 1.0) % codes,
                Some(zeros) => zeros[at],
                None => self.format.zero().into(),
            },
            minimum: 0.0,
        };
        scales.into_iter().enumerate().map(group).collect()
    }

    fn unpack_blocks(&self, row: usize) -> (Vec<f64>, Vec<Group>) {
        let (values, size) = self.format.block();
        let bytes = Vec::from_iter(self.codes.tensor.row(row).into_iter().map(|byte| byte as u8));
        let (mut codes, mut groups) = (Vec::with_capacity(self.depth), Vec::new());
        for block in bytes.chunks(size).map(|bytes| ggml::Block::read(self.format, bytes)) {
            codes.extend(block.codes[..values].iter().map(|code| f64::from(*code)));
            groups.extend((0..values / self.group_size).map(|j| Group {
                scale: block.d * f64::from(block.scales[j]),
                zero: self.format.zero().into(),
                minimum: block.m * f64::from(block.minimums[j % 8]),
            }));
        }
        (codes, groups)
    }

    fn require_legal(&self, row: &Row, number: usize) -> Result<()> {
        let TensorNames { codes, scale, zero, .. } = self.names;
        let is_dense = |run: &[f64]| run.iter().filter(|w| **w != 0.0).count() > 2;
        let find = |is_bad: fn(&Group) -> bool| row.groups.iter().position(is_bad);
        match self.format {
            WeightFormat::Sparse24 if let Some(run) = row.codes.chunks(4).position(is_dense) => {
                refuse!(
                    "row {number} of `{codes}` has over 2 values that are not zero in the 4 from column \
                 {}, which sparse24 forbids",
                    4 * run
                )
            }
            WeightFormat::Int4 if let Some(at) = find(|group| group.zero > 15.0) => refuse!(
                "`{zero}` is {} in row {number}, group {at}; int4 ends at 15",
                row.groups[at].zero
            ),
            WeightFormat::Nvfp4 if let Some(at) = find(|group| group.scale < 0.0) => refuse!(
                "`{scale}` is {} in row {number}, block {at}; nvfp4 has no negative scales",
                row.groups[at].scale
            ),
            _ => Ok(()),
        }
    }

    /// The exact values of a row that a product depends on, which must be finite.
    pub(crate) fn finite_values(&self, row: &Row, number: usize, into: &mut [f64]) -> Result<()> {
        row.fill(into, |code, own| (code - own.zero) * (own.scale * row.global) - own.minimum);
        if !into.iter().fold(true, |is_finite, x| is_finite & x.is_finite()) {
            let column = into.iter().position(|x| !x.is_finite()).unwrap_or_default();
            let name = match self.scale {
                _ if !row.global.is_finite() => self.names.global,
                Some(_) if row.codes[column].is_finite() => self.names.scale,
                _ => self.names.codes,
            };
            refuse!(
                "`{name}` makes value [{number}, {column}] {}, and the call uses it",
                into[column]
            );
        }
        Ok(())
    }
}

impl Row {
    /// Sets each value from its code and its group.
    #[inline]
    pub fn fill(&self, into: &mut [f64], value: impl Fn(f64, &Group) -> f64) {
        if let Some(order) = &self.order {
            for ((x, code), group) in into.iter_mut().zip(&self.codes).zip(order) {
                *x = value(*code, &self.groups[*group as usize]);
            }
            return;
        }
        let runs = into.chunks_mut(self.group_size).zip(self.codes.chunks(self.group_size));
        for ((into, codes), group) in runs.zip(&self.groups) {
            into.iter_mut().zip(codes).for_each(|(x, code)| *x = value(*code, group));
        }
    }
}
