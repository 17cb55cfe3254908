use anyhow::Result;
use kernproof_reference::mla::{Page, ScaleRule};
use kernproof_reference::ops::sparse::cache::{
    DecodeProblem, EncodeProblem, MlaCacheDecode, MlaCacheEncode,
};
use kernproof_reference::{DType, Format, Op, View};

use super::{Implementation, Launch, Planner, int, require_aligned};
use crate::cuda::Kernel;
use crate::cuda::args::{Packed, Tensor, c_struct};
use crate::strict_precision;

c_struct!(Args {
    cache: Packed,
    rows: Tensor,
    /// The rest is for encoding.
    tokens: i32,
    /// The bytes of a page, without and with its padding.
    used_bytes: i32,
    page_bytes: i32,
    zero_has_scale_1: i32,
    rounds_up: i32,
    least_amax: f32,
    least_scale: f32,
    padding: i32,
});

fn kernel(name: &'static str) -> Kernel {
    Kernel::new(name, Args::declaration())
}

pub fn kernels() -> Vec<Kernel> {
    ["mla_encode", "mla_decode"].map(kernel).into()
}

impl Planner<'_> {
    /// A cache of such pages, or else an unpacked matrix.
    pub(super) fn packed(&self, name: &str, view: &View, page: Option<Page>) -> Result<Packed> {
        let Some(page) = page else {
            return unpacked(self.tensor(view), view.shape[0], view.width());
        };
        require_aligned(name, view, 4)?;
        let layout = page.format.layout();
        let [codes, scales, rest] = page.planes();
        let scale_type = match layout.scale {
            None => DType::F32,
            Some(Format::E8M0) => DType::U8,
            Some(_) => DType::E4M3,
        };
        Ok(Packed {
            pages: self.tensor(view),
            slots: (view.shape[0] * page.size) as i64,
            page_size: int(page.size)?,
            coded: int(layout.coded)?,
            group_log2: layout.group.ilog2() as i32,
            is_fp4: (layout.code == Format::E2M1).into(),
            scale_type: scale_type as i32,
            codes_pitch: int(codes.pitch)?,
            rest: int(rest.start)?,
            scales_start: int(scales.start)?,
            scales_pitch: int(scales.pitch)?,
            width: int(layout.width)?,
        })
    }
}

pub fn unpacked(rows: Tensor, count: usize, width: usize) -> Result<Packed> {
    Ok(Packed {
        pages: rows,
        slots: count as i64,
        page_size: 1,
        width: int(width)?,
        ..Packed::default()
    })
}

pub const MLA_CACHE_ENCODE: Implementation = Implementation {
    op: MlaCacheEncode::NAME,
    plan: encode,
    precision: strict_precision,
    kernels: |_| kernels(),
};

fn encode(planner: &mut Planner) -> Result<Vec<Launch>> {
    let EncodeProblem { settings, page, rows } = planner.problem::<MlaCacheEncode>()?;
    let (least_amax, least_scale) = match settings.scale_rule {
        Some(ScaleRule::Pow2) => (0.0, f32::MIN_POSITIVE / 2.0),
        Some(ScaleRule::Pow2MinScale) => (0.0, 1e-4),
        Some(ScaleRule::Pow2MinAmax) => (1e-4, 0.0),
        _ => (0.0, 0.0),
    };
    let args = Args {
        cache: planner.packed("cache", planner.call.output("cache")?, Some(page))?,
        rows: planner.input("rows"),
        tokens: int(rows.shape()[0])?,
        used_bytes: int(page.bytes(false))?,
        page_bytes: int(page.bytes(settings.pad_page))?,
        zero_has_scale_1: matches!(settings.scale_rule, Some(ScaleRule::Amax | ScaleRule::Pow2))
            .into(),
        rounds_up: (settings.scale_rule != Some(ScaleRule::Amax)).into(),
        least_amax,
        least_scale,
        padding: 0,
    };
    Ok(vec![Launch::per_element(kernel("mla_encode"), 32 * args.cache.slots as usize, &args)])
}

pub const MLA_CACHE_DECODE: Implementation = Implementation {
    op: MlaCacheDecode::NAME,
    plan: decode,
    precision: strict_precision,
    kernels: |_| kernels(),
};

fn decode(planner: &mut Planner) -> Result<Vec<Launch>> {
    let DecodeProblem { page, cache, .. } = planner.problem::<MlaCacheDecode>()?;
    let cache = planner.packed("cache", cache.view, Some(page))?;
    let rows = planner.call.output("rows")?;
    let args = Args { cache, rows: planner.tensor(rows), ..Args::default() };
    Ok(vec![Launch::per_element(kernel("mla_decode"), rows.count() / 8, &args)])
}
