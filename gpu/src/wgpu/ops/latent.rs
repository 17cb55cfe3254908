//! Latent caches, and sparse attention over them.

use anyhow::Result;
use kernproof_reference::mla::{Page, ScaleRule};
use kernproof_reference::ops::sparse::attention::{List, NegativeIndex, Problem, SparseAttention};
use kernproof_reference::ops::sparse::cache::{
    DecodeProblem, EncodeProblem, MlaCacheDecode, MlaCacheEncode,
};
use kernproof_reference::{DType, Format, Op};

use super::flash::{self, Block, Flash};
use super::{Implementation, Planner, shader_precision};
use crate::wgpu::args::{Tensor, Value, args};

fn packed(pages: Tensor, page: Page) -> Value {
    let layout = page.format.layout();
    let planes = page.planes();
    args! {
        pages,
        starts: &planes.each_ref().map(|plane| plane.start)[..],
        pitches: &planes.each_ref().map(|plane| plane.pitch)[..],
        page_size: page.size,
        coded: layout.coded,
        group: layout.group,
        code_bits: if layout.code == Format::E2M1 { 4_u32 } else { 8 },
        scale_kind: match layout.scale {
            None => 0_u32,
            Some(Format::E8M0) => 1,
            Some(_) => 2,
        },
    }
}

pub const MLA_CACHE_ENCODE: Implementation =
    Implementation { op: MlaCacheEncode::NAME, plan: encode, precision: shader_precision };

fn encode(planner: &mut Planner) -> Result<()> {
    let EncodeProblem { settings, page, rows } = planner.problem::<MlaCacheEncode>()?;
    let cache = planner.output("cache")?;
    let layout = page.format.layout();
    planner.fill(&cache, 0);
    let rule: u32 = match settings.scale_rule {
        None => 0,
        Some(ScaleRule::Amax) => 1,
        Some(ScaleRule::Pow2) => 2,
        Some(ScaleRule::Pow2MinScale) => 3,
        Some(ScaleRule::Pow2MinAmax) => 4,
    };
    let args =
        args! { rows: planner.tensor(rows), cache: packed(cache, page), width: layout.width, rule };
    planner.items("mla_encode", rows.shape()[0] * layout.width.div_ceil(layout.group), args);
    Ok(())
}

pub const MLA_CACHE_DECODE: Implementation =
    Implementation { op: MlaCacheDecode::NAME, plan: decode, precision: shader_precision };

fn decode(planner: &mut Planner) -> Result<()> {
    let DecodeProblem { page, cache, .. } = planner.problem::<MlaCacheDecode>()?;
    let rows = planner.output("rows")?;
    let args = args! { cache: packed(planner.tensor(cache), page), rows, width: rows.shape[1] };
    planner.items("mla_decode", rows.count() / 4, args);
    Ok(())
}

pub const SPARSE_ATTENTION: Implementation =
    Implementation { op: SparseAttention::NAME, plan: attend, precision: shader_precision };

fn attend(planner: &mut Planner) -> Result<()> {
    let problem = &planner.problem::<SparseAttention>()?;
    let Problem { ref settings, scale, rows, heads, width, .. } = *problem;
    let split_keys = flash::split_keys(width, settings.v_dim, 0);
    let entries = |list: &List| list.indices.view.width();
    let main = &problem.lists[0];
    let extra = problem.lists.get(1);
    let first_extra = entries(main).next_multiple_of(split_keys);
    let keys = extra.map_or(entries(main), |extra| first_extra + entries(extra));

    let blocks = (0..rows).flat_map(|row| {
        flash::row_blocks(1, 0..heads).map(move |(kv_head, rows)| Block {
            sequence: row,
            tokens: row..row + 1,
            keys,
            kv_head,
            rows,
            visible: 0..keys,
        })
    });
    let flash = Flash {
        q: planner.tensor(problem.q),
        p_type: problem.out_type(),
        group: heads,
        v_head_size: settings.v_dim,
        split_keys,
    };
    let stops = settings.negative_index == NegativeIndex::Stop;
    let main = describe(planner, main, stops);
    let extra = extra.map(|list| describe(planner, list, stops));
    let args = args! { scale, main, extra: args! { first_key: first_extra }.and(extra.into()) };
    let results = args! {
        sinks: planner.input("sink").map(|sink| sink.repeated(0)),
        out: planner.output("out")?,
        lse: planner.output("lse")?,
        max_logits: planner.output("max_logits")?,
        v_scale: 1.0,
        lse_factor: settings.lse_base.ln().recip(),
        lse_includes_sink: settings.lse_includes_sink,
        empty_lse: settings.empty_lse.value(),
    };
    flash.attend(planner, "sparse_attention", &Vec::from_iter(blocks), args, results);
    Ok(())
}

fn describe(planner: &mut Planner, list: &List, stops: bool) -> Value {
    let indices = planner.tensor(list.indices);
    let cache = planner.tensor(list.cache);
    let entries = indices.shape[1];
    let cut = stops.then(|| {
        let cut = planner.temporary(DType::I32, &indices.shape[..1]);
        planner.items("list_cut", indices.count(), args! { indices, cut, entries });
        cut
    });
    args! {
        indices, cut, entries,
        lengths: list.lengths.map(|lengths| planner.tensor(lengths)),
        plain: list.page.is_none().then(|| cache.clone()),
        packed: list.page.map(|page| packed(cache, page)),
        slots: list.slots,
    }
}
