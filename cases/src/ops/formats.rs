//! Matrices in the formats of `linear`. Codes, scales and zero points are drawn one by one, so that
//! every one of them counts.

use anyhow::{Result, ensure};
use kernproof_reference::weights::{Fields, Packing, TensorNames, WeightFormat, ggml};
use kernproof_reference::{DType, Format};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::weights::{magnitude, operand_values};
use crate::builder::{InputBuilder, Name};
use crate::common::Design;
use crate::footprint::Footprint;
use crate::random::Random;
use crate::values::{either_sign, fill_with};

/// The root mean square of `magnitude`.
const TYPICAL_MAGNITUDE: f64 = 1.7;
/// NVFP4's block scales lie around this, and its global scale makes up the rest.
const NVFP4_SCALE: f64 = 64.0;
/// With the design `edges`, MX scales lie up to this number of binades from the usual ones.
const MX_REACH: usize = 6;

/// The optional tensors of quantized weights.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Companions {
    /// Integer weights get zero points.
    pub zero_points: bool,
    /// Integer weights get a list of the group of each column, as after GPTQ's reordering.
    pub act_order: bool,
    /// NVFP4 weights get a global scale for each row: one for each of two fused projections.
    pub row_globals: bool,
    /// The type of the scales of integer weights, if it is not `dtype`.
    pub scale_dtype: Option<DType>,
}

/// Gives the signs of a row of a tight case, and returns its magnitude as a multiple of the matrix's.
pub type TightRow<'a> = &'a (dyn Fn(Random, usize, &mut [f64]) -> f64 + Sync);

/// A matrix to be built, or one for each expert.
#[derive(Clone, Copy)]
pub struct Formatted<'a> {
    pub names: TensorNames,
    pub format: WeightFormat,
    pub group_size: i64,
    pub packing: Packing,
    pub companions: Companions,
    /// The number of experts, and those that are built.
    pub experts: Option<(usize, &'a [usize])>,
    pub rows: usize,
    pub depth: usize,
    /// The typical magnitude of a value. In a tight case it is a power of two.
    pub size: f64,
    pub tight: Option<TightRow<'a>>,
    /// Rows of the two projections alternate.
    pub is_interleaved: bool,
    /// With the design `edges`, scales take every code, also those whose products overflow or are NaN.
    pub has_any_scales: bool,
}

impl<'a> Formatted<'a> {
    /// A plain matrix whose output is as large as its input.
    pub fn new(names: TensorNames, format: WeightFormat, [rows, depth]: [usize; 2]) -> Self {
        Self {
            names,
            format,
            group_size: -1,
            packing: Packing::Plain,
            companions: Companions::default(),
            experts: None,
            rows,
            depth,
            size: (depth as f64).sqrt().recip(),
            tight: None,
            is_interleaved: false,
            has_any_scales: false,
        }
    }

    /// Counts the codes of this number of matrices.
    pub fn count(&self, footprint: Footprint, dtype: DType, matrices: usize) -> Result<Footprint> {
        let width = self.format.stored_width(self.depth)?;
        // Other packings hold the same bytes, but for their padding.
        let shape = if self.packing == Packing::Plain {
            vec![matrices * self.rows, width]
        } else {
            vec![self.rows * width]
        };
        Ok(footprint.input(self.names.codes, self.code_type(dtype), &shape))
    }

    /// Adds the tensors, and returns their names.
    pub fn add(&self, builder: &mut InputBuilder) -> Result<Vec<Name>> {
        let Self { names, format, packing, companions, .. } = *self;
        let (dtype, design) = (builder.common.dtype, builder.common.design);
        let stored_width = format.stored_width(self.depth)?;
        let groups = self.depth.div_ceil(format.group(self.group_size, self.depth)?);
        let [code_fields, scale_fields, zero_fields] = packing.fields(format);
        let has_words = packing.has_words(format);
        let rows = builder.random.named(names.codes);

        let mut added = vec![match has_words {
            true => self.add_words(builder, names.codes, code_fields, self.depth, |row| {
                self.codes(design, rows.at(row))
            })?,
            false => {
                self.add_rows(builder, names.codes, self.code_type(dtype), stored_width, |row| {
                    self.stored_row(design, rows, row)
                })?
            }
        }];
        if let Some(usual) = format.scale_types().first() {
            let own =
                if format.is_integer() { companions.scale_dtype.unwrap_or(dtype) } else { *usual };
            let scales = |row| self.scales(design, rows, row, groups);
            added.push(match scale_fields.is_transposed {
                true => self.add_transposed(builder, own, groups, scales)?,
                false => self.add_rows(builder, names.scale, own, groups, scales)?,
            });
        }
        let needs_zeros = has_words && packing != Packing::CompressedTensors;
        if format.is_integer() && (companions.zero_points || needs_zeros) {
            let zeros = |row| self.zeros(rows.named("zeros").at(row), groups);
            added.push(match has_words {
                true => self.add_words(builder, names.zero, zero_fields, groups, zeros)?,
                false => self.add_rows(builder, names.zero, DType::U8, groups, zeros)?,
            });
        }
        if format.is_integer() && companions.act_order {
            let size = format.group(self.group_size, self.depth)?;
            added.push(builder.generate(
                names.group,
                DType::I32,
                &self.shape(&[self.depth]),
                |random, _, row| {
                    fill_with(row, |column| (column / size) as f64);
                    random.shuffle(row);
                },
            )?);
        }
        if format == WeightFormat::Nvfp4 {
            let shape = self.shape(&[if companions.row_globals { self.rows } else { 1 }]);
            added.push(builder.generate(names.global, DType::F32, &shape, |random, _, row| {
                fill_with(row, |at| self.global(design, random, at));
            })?);
        }
        Ok(added)
    }

    fn code_type(&self, dtype: DType) -> DType {
        if self.format.is_float() { dtype } else { self.format.code_types()[0] }
    }

    fn shape(&self, of_one: &[usize]) -> Vec<usize> {
        self.experts.map(|(count, _)| count).into_iter().chain(of_one.iter().copied()).collect()
    }

    /// Adds a tensor with a row for each row of the matrices that are built.
    fn add_rows(
        &self,
        builder: &mut InputBuilder,
        name: Name,
        dtype: DType,
        width: usize,
        values: impl Fn(usize) -> Vec<f64> + Sync,
    ) -> Result<Name> {
        let used = self.experts.map(|(_, used)| used);
        let parts = used.map(|used| Vec::from_iter(used.iter().map(|expert| *expert..expert + 1)));
        let view =
            builder.allocate(name, dtype, &self.shape(&[self.rows, width]), parts.as_deref())?;
        let used = used.unwrap_or(&[0]);
        builder.memory.write_rows(&view, used.len() * self.rows, |at, row: &mut [f64]| {
            let number = used[at / self.rows] * self.rows + at % self.rows;
            row.copy_from_slice(&values(number));
            number
        });
        Ok(name)
    }

    fn add_transposed(
        &self,
        builder: &mut InputBuilder,
        dtype: DType,
        groups: usize,
        scales: impl Fn(usize) -> Vec<f64>,
    ) -> Result<Name> {
        let by_row = Vec::from_iter((0..self.rows).map(scales));
        builder.generate(self.names.scale, dtype, &[groups, self.rows], |_, group, values| {
            fill_with(values, |row| by_row[row][group]);
        })
    }

    /// Adds a tensor of I32 that packs these entries.
    fn add_words(
        &self,
        builder: &mut InputBuilder,
        name: Name,
        fields: Fields,
        columns: usize,
        entries: impl Fn(usize) -> Vec<f64>,
    ) -> Result<Name> {
        let packed = if fields.spans_rows { self.rows } else { columns };
        let may_be_ragged = fields.spans_rows && self.packing == Packing::CompressedTensors;
        ensure!(
            may_be_ragged || packed.is_multiple_of(fields.count),
            "the `packing` {} puts {} entries in a word, and `{name}` has {packed} along that axis",
            self.packing,
            fields.count
        );
        let shape = fields.shape([self.rows, columns]);
        let mut words = vec![0_u32; shape[0] * shape[1]];
        for row in 0..self.rows {
            for (column, entry) in entries(row).into_iter().enumerate() {
                let ([first, second], shift) = fields.place([row, column]);
                words[first * shape[1] + second] |= (entry as u32) << shift;
            }
        }
        builder.generate(name, DType::I32, &shape, |_, first, values| {
            fill_with(values, |second| (words[first * shape[1] + second] as i32).into());
        })
    }

    /// The standard deviation of the codes, which lets them reach both ends of their range.
    fn code_spread(&self) -> f64 {
        match self.format {
            WeightFormat::Float | WeightFormat::Sparse24 => self.size,
            WeightFormat::Int4 | WeightFormat::Q4_0 | WeightFormat::Q4K => 3.0,
            WeightFormat::Int8 | WeightFormat::Q8_0 => 45.0,
            WeightFormat::Q6K => 12.0,
            WeightFormat::Mxfp4 | WeightFormat::Nvfp4 => 2.5,
            WeightFormat::Mxfp8 => 100.0,
        }
    }

    /// A row of unsigned integer codes, or of values where the codes are floats.
    fn codes(&self, design: Design, random: Random) -> Vec<f64> {
        let mut codes = vec![0.0; self.depth];
        operand_values(design, random, self.code_spread(), &mut codes);
        if self.format.is_integer() || self.format.is_ggml() {
            let middle = f64::from(self.format.zero().max(8));
            codes
                .iter_mut()
                .for_each(|x| *x = (*x + middle + 0.5).clamp(0.0, 2.0 * middle - 1.0).floor());
        }
        if self.format == WeightFormat::Sparse24 {
            for (number, run) in codes.chunks_mut(4).enumerate() {
                run[2..].fill(0.0);
                random.named("kept").at(number).shuffle(run);
            }
        }
        codes
    }

    /// A row of a tight case, and what its scales hold.
    fn tight_row(&self, rows: Random, number: usize) -> Option<(Vec<f64>, f64)> {
        let mut signs = vec![0.0; self.depth];
        let factor = self.tight?(rows.at(number), number % self.rows, &mut signs);
        let unit = if self.format == WeightFormat::Nvfp4 { NVFP4_SCALE } else { self.size };
        self.format.ternary_row(&signs, unit * factor)
    }

    fn stored_row(&self, design: Design, rows: Random, number: usize) -> Vec<f64> {
        if let Some((stored, _)) = self.tight_row(rows, number) {
            return stored;
        }
        let random = rows.at(number);
        let codes = self.codes(design, random);
        if !self.format.is_ggml() {
            return self.format.stored(&codes);
        }
        let blocks = codes.chunks(self.format.block().0).enumerate();
        let blocks =
            blocks.map(|(at, codes)| self.ggml_block(design, random.named("block").at(at), codes));
        blocks.flat_map(|block| block.write(self.format)).map(f64::from).collect()
    }

    fn ggml_block(&self, design: Design, random: Random, codes: &[f64]) -> ggml::Block {
        let sign = |at| if design == Design::Flat { 1.0 } else { either_sign(random, at) };
        let mut block =
            ggml::Block { d: self.typical_scale() * magnitude(random, 0), ..Default::default() };
        block.codes.iter_mut().zip(codes).for_each(|(own, code)| *own = *code as u8);
        match self.format {
            WeightFormat::Q4_0 => block.d *= sign(0),
            WeightFormat::Q4K => {
                block.d /= 36.0;
                block.m = 7.0 * block.d;
                for group in 0..8 {
                    let scale = 8 + random.named("scales").below(group, 56);
                    // The minimum keeps a group's mean near 0, as a real one does.
                    let minimum = scale + random.named("minimums").below(group, 17) - 8;
                    (block.scales[group], block.minimums[group]) =
                        (scale as i8, minimum.min(63) as u8);
                }
            }
            WeightFormat::Q6K => {
                block.d /= 80.0;
                let size = |group| 16 + random.named("scales").below(group, 113);
                block.scales =
                    std::array::from_fn(|group| (size(group) as f64 * sign(group)) as i8);
            }
            _ => {}
        }
        block
    }

    fn typical_scale(&self) -> f64 {
        self.size / self.code_spread() / TYPICAL_MAGNITUDE
    }

    fn scales(&self, design: Design, rows: Random, number: usize, groups: usize) -> Vec<f64> {
        if let Some((_, scale)) = self.tight_row(rows, number) {
            return vec![scale; groups];
        }
        let random = rows.named("scales").at(number);
        // A whole row is large or small, so that no large scale hides a small one.
        let binades = |count: usize| random.named("row").below(0, count) as f64;
        let scale = |group: usize| {
            let usual = self.typical_scale() * magnitude(random, group);
            match (self.format, design) {
                (WeightFormat::Nvfp4, Design::Edges) => {
                    libm::exp2(binades(16) - 9.0) * magnitude(random, group)
                }
                (WeightFormat::Nvfp4, _) => NVFP4_SCALE * magnitude(random, group),
                (WeightFormat::Int4 | WeightFormat::Int8, Design::Edges) => {
                    usual * either_sign(random, group)
                }
                (WeightFormat::Int4 | WeightFormat::Int8, _) => usual,
                (_, Design::Edges) if self.has_any_scales => random.below(group, 256) as f64,
                (_, Design::Edges) => e8m0(usual) + binades(2 * MX_REACH + 1) - MX_REACH as f64,
                _ => e8m0(usual),
            }
        };
        (0..groups).map(scale).collect()
    }

    /// What `w_zero` stores. A symmetric checkpoint has the usual zero point everywhere.
    fn zeros(&self, random: Random, groups: usize) -> Vec<f64> {
        let usual = usize::from(self.format.zero());
        let varies = self.companions.zero_points && self.tight.is_none();
        let stored = |group| match varies {
            true => random.below(group, 2 * usual),
            false => usual - usize::from(self.packing == Packing::Gptq),
        };
        (0..groups).map(|group| stored(group) as f64).collect()
    }

    fn global(&self, design: Design, random: Random, row: usize) -> f64 {
        let projection = if self.is_interleaved { row % 2 } else { 2 * row / self.rows.max(1) };
        let global = match design {
            _ if self.tight.is_some() => self.size / NVFP4_SCALE,
            // Small block scales are then not raised by a kernel that folds the global scale into them.
            Design::Edges if !self.companions.row_globals && !self.has_any_scales => 1.0,
            _ => {
                self.typical_scale() / NVFP4_SCALE
                    * (0.6 + 0.6 * projection as f64 + 0.3 * random.uniform(0))
            }
        };
        if self.packing == Packing::CompressedTensors { global.recip() } else { global }
    }
}

fn e8m0(scale: f64) -> f64 {
    Format::E8M0.encode_saturating(scale).unwrap_or_default().into()
}
