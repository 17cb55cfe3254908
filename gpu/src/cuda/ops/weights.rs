//! The formats of `linear`: products with them, and dequantizing.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::linear::Linear;
use kernproof_reference::ops::weight_dequantize::WeightDequantize;
use kernproof_reference::weights::{self, Packed, WeightFormat};
use kernproof_reference::{DType, Op, Precision};

use super::{Implementation, Launch, Planner, hopper_int4, int};
use crate::cuda::Kernel;
use crate::cuda::args::{CType, Tensor, c_struct};
use crate::strict_precision;

/// The tile of `shared_columns.cuh`, and its threads.
pub const TILE_TOKENS: usize = 16;
const TILE_ROWS: usize = 32;
const THREADS: usize = 128;

c_struct! {
    /// Entries that may share an element.
    Fields {
        /// By expert, row and column, whichever way it is stored.
        tensor: Tensor,
        /// The rows and the columns that one element spans.
        rows: i32,
        columns: i32,
        bits: i32,
        has_awq_order: i32,
    }
}

c_struct!(Matrix {
    codes: Fields,
    scales: Fields,
    zeros: Fields,
    /// By expert and column.
    order: Tensor,
    /// By expert and row.
    global: Tensor,
    format: i32,
    rows: i32,
    depth: i32,
    group_size: i32,
    usual_zero: i32,
    zero_offset: i32,
    divides_by_global: i32,
    /// Each 32 codes are 16 aligned bytes, and each 16 of them share a scale.
    has_runs_of_nibbles: i32,
});

impl CType for Fields {
    const NAME: &str = "Fields";
}

impl CType for Matrix {
    const NAME: &str = "Matrix";
}

c_struct!(Args {
    a: Tensor,
    w: Matrix,
    /// By expert and row.
    bias: Tensor,
    out: Tensor,
    /// Absent for a dense layer.
    sorted_ids: Tensor,
    expert_ids: Tensor,
    topk_weights: Tensor,
    top_k: i32,
    /// The rows of `out`, and how many of them come from each row of `a`.
    slots: i32,
    slots_per_row: i32,
    has_aligned_tokens: i32,
});

pub fn declarations() -> String {
    Fields::declaration() + &Matrix::declaration() + &Args::declaration()
}

fn kernel(name: &'static str) -> Kernel {
    Kernel::new(name, declarations())
}

/// A build of one of the two kernels on `shared_columns.cuh`.
#[derive(Clone, Copy)]
enum Product {
    AnyFormat(DType),
    Int4 { dtype: DType, has_zeros: bool },
    Mxfp4,
}

impl Product {
    fn all() -> impl Iterator<Item = Self> {
        let int4 = |dtype| [false, true].map(|has_zeros| Self::Int4 { dtype, has_zeros });
        let general = [DType::BF16, DType::F16, DType::F32].map(Self::AnyFormat);
        general.into_iter().chain(int4(DType::BF16)).chain(int4(DType::F16)).chain([Self::Mxfp4])
    }

    /// The fastest one that serves these arguments.
    fn of(w: &weights::Matrix, dtype: DType, args: &Args) -> Self {
        let has_whole_runs = args.w.has_runs_of_nibbles != 0
            && args.has_aligned_tokens != 0
            && w.rows.is_multiple_of(TILE_ROWS)
            && w.depth.is_multiple_of(32)
            && (w.group_size.is_multiple_of(32) || w.groups() == 1);
        let has_narrow_scales =
            dtype.size() == 2 && w.scale.is_some_and(|scale| scale.tensor.dtype() == dtype);
        match w.format {
            WeightFormat::Int4 if has_whole_runs && has_narrow_scales => {
                Self::Int4 { dtype, has_zeros: w.zero.is_some() }
            }
            WeightFormat::Mxfp4 if has_whole_runs && dtype == DType::BF16 => Self::Mxfp4,
            _ => Self::AnyFormat(dtype),
        }
    }

    fn kernel(self) -> Kernel {
        let (name, dtype, has_zeros) = match self {
            Self::AnyFormat(dtype) => ("formatted_gemm", dtype, false),
            Self::Int4 { dtype, has_zeros } => ("nibble_gemm", dtype, has_zeros),
            Self::Mxfp4 => ("nibble_gemm", DType::BF16, false),
        };
        let defines = vec![
            ("IS_BF16", (dtype == DType::BF16).into()),
            ("IS_F32", (dtype == DType::F32).into()),
            ("IS_MXFP4", matches!(self, Self::Mxfp4).into()),
            ("HAS_ZEROS", has_zeros.into()),
        ];
        Kernel { defines, ..kernel(name) }
    }
}

pub const LINEAR: Implementation = Implementation {
    op: Linear::NAME,
    plan: linear,
    precision: rounds_operands,
    kernels: |target| {
        Product::all().map(Product::kernel).chain(hopper_int4::kernels(target)).collect()
    },
};

/// The tensor cores take both operands in the type that a float `a` has, or else in the output's.
fn rounds_operands(call: &Call) -> Precision {
    let mut precision = strict_precision(call);
    precision.dequantized = None;
    precision
}

fn linear(planner: &mut Planner) -> Result<Vec<Launch>> {
    let problem = planner.problem::<Linear>()?;
    let (dtype, tokens) = (problem.float_type(), problem.a.rows);
    let (mut a, mut launches) = (planner.input("a"), Vec::new());
    if !problem.a.format.is_float() {
        a = planner.temporary(dtype, &[tokens, problem.a.depth])?;
        launches.push(dequantize_into(planner, &problem.a, a)?);
    }
    let args = Args {
        a,
        bias: planner.input("bias").broadcast(),
        out: planner.output("y")?,
        slots: int(tokens)?,
        slots_per_row: 1,
        ..Args::default()
    };
    launches.push(multiply(planner, &problem.w, dtype, tokens, args)?);
    Ok(launches)
}

/// `args` has the operand, whose type is `dtype`, the result and the order of the `places`.
pub fn multiply(
    planner: &Planner,
    w: &weights::Matrix,
    dtype: DType,
    places: usize,
    args: Args,
) -> Result<Launch> {
    let has_aligned_tokens = has_aligned_rows(args.a, 1, dtype.size()).into();
    let args = Args { w: matrix(planner, w)?, has_aligned_tokens, ..args };
    let blocks = places.div_ceil(TILE_TOKENS) * w.rows.div_ceil(TILE_ROWS);
    let product = Product::of(w, dtype, &args);
    if matches!(product, Product::Int4 { .. })
        && args.expert_ids.data == 0
        && let Some(launch) = hopper_int4::plan(planner, dtype, &args)?
    {
        return Ok(launch);
    }
    let overlaps = !matches!(product, Product::AnyFormat(_));
    Ok(Launch { overlaps, ..Launch::simple(product.kernel(), blocks, THREADS, &args) })
}

pub const WEIGHT_DEQUANTIZE: Implementation = Implementation {
    op: WeightDequantize::NAME,
    plan: dequantize,
    precision: strict_precision,
    kernels: |_| vec![kernel("weight_dequantize")],
};

fn dequantize(planner: &mut Planner) -> Result<Vec<Launch>> {
    let w = planner.problem::<WeightDequantize>()?.w;
    Ok(vec![dequantize_into(planner, &w, planner.output("y")?)?])
}

fn dequantize_into(planner: &Planner, w: &weights::Matrix, out: Tensor) -> Result<Launch> {
    let args = Args { w: matrix(planner, w)?, out, ..Args::default() };
    Ok(Launch::per_element(kernel("weight_dequantize"), w.rows * w.depth, &args))
}

/// Whether the rows, which lie along this axis, can be loaded 16 bytes at a time.
fn has_aligned_rows(tensor: Tensor, axis: usize, element_bytes: usize) -> bool {
    let are_aligned = tensor.byte_strides[..axis].iter().all(|stride| stride % 16 == 0);
    are_aligned
        && tensor.data.is_multiple_of(16)
        && tensor.byte_strides[axis] == element_bytes as i64
}

fn matrix(planner: &Planner, w: &weights::Matrix) -> Result<Matrix> {
    let has_experts = w.codes.tensor.shape().len() == 3;
    let by_expert = |tensor: Tensor| if has_experts { tensor } else { tensor.broadcast() };
    let fields = |Packed { tensor, fields }: Packed| {
        let mut tensor = by_expert(planner.tensor(tensor.view));
        if fields.is_transposed {
            tensor.byte_strides.swap(1, 2);
        }
        let count = fields.count as i32;
        let [rows, columns] = if fields.spans_rows { [count, 1] } else { [1, count] };
        let bits = if count == 1 { 8 } else { fields.bits as i32 };
        Fields { tensor, rows, columns, bits, has_awq_order: fields.has_awq_order.into() }
    };
    let codes = fields(w.codes);
    let has_runs = w.format.has_nibbles()
        && !w.packing.has_words(w.format)
        && w.group.is_none()
        && (w.group_size.is_multiple_of(16) || w.groups() == 1)
        && has_aligned_rows(codes.tensor, 2, 1);
    Ok(Matrix {
        codes,
        scales: w.scale.map(fields).unwrap_or_default(),
        zeros: w.zero.map(fields).unwrap_or_default(),
        order: w.group.map(|order| by_expert(planner.tensor(order.view))).unwrap_or_default(),
        global: w
            .global
            .map(|global| by_expert(planner.repeating(global.view)))
            .unwrap_or_default(),
        format: w.format as i32,
        rows: int(w.rows)?,
        depth: int(w.depth)?,
        group_size: int(w.group_size)?,
        usual_zero: w.format.zero().into(),
        zero_offset: int(w.zero_offset())?,
        divides_by_global: w.divides_by_global().into(),
        has_runs_of_nibbles: has_runs.into(),
    })
}
