//! A whole sparse layer: pool, index, select, attend. Each step gets what the kernel itself left.
//!
//! The geometry decides the steps. A window with a `ratio` has pooled rows as its second list, `k`
//! brings an indexer, and `pool` expands the chosen pools to tokens.

use anyhow::{Context, Result, ensure};
use kernproof_reference::View;
use kernproof_reference::call::Call;
use kernproof_reference::mla::{CacheFormat, Page};
use kernproof_reference::ops::sparse::attention;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::attention::{FIRST_LIST, SECOND_LIST, SparseAttention};
use super::pool::{pooled_type, rows_of};
use super::{DEFAULT_PAGE_SIZE, pooled_lengths, ratio};
use crate::batch::{Lengths, Place};
use crate::builder::{InputBuilder, Name, Tensors};
use crate::common::Common;
use crate::description::Description;
use crate::paging::Paging;
use crate::recipe::Pipeline;
use crate::step::Step;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WholeLayer {
    /// The steps are those of a [sparse layer](sparse.md#whole-layers).
    whole_layer: bool,
    #[serde(rename = "params.ratio")]
    ratio: Option<usize>,
}

/// Which parts a layer has.
struct Parts {
    pools_rows: bool,
    pools_keys: bool,
    indexes: bool,
    expands: bool,
}

impl Parts {
    fn of(common: &Common) -> Self {
        let has = |name: &str| common.params.get(name).is_some_and(Value::is_u64);
        Self {
            pools_rows: has("window_left") && has("ratio"),
            pools_keys: has("k") && has("ratio"),
            indexes: has("k"),
            expands: has("pool"),
        }
    }
}

/// The steps of a layer, each with the keys that it gets.
struct Steps {
    /// The pooling of the rows that attention reads.
    rows: Option<Pooling>,
    selection: Option<Selection>,
    attend: Step,
    /// The form of the first cache, if it is packed.
    page: Option<Page>,
}

/// Pools each sequence, and then encodes all rows in pages of this form.
struct Pooling {
    pool: Step,
    encode: Step,
    page: Page,
    ratio: usize,
}

struct Selection {
    /// The pooling of the indexer's keys.
    keys: Option<Pooling>,
    score: Step,
    choose: Step,
    /// `index_to_slot` or `kpool_expand`.
    map: Step,
    /// The outputs of `map` that attention takes: the list, and perhaps its lengths.
    outputs: &'static [Name],
    /// The name by which `map` takes the chosen indices.
    input: Name,
}

impl Pipeline for WholeLayer {
    const SWITCH: &str = "whole_layer";
    const READS_PARAMS_OF: &[&str] = &[];

    fn operations(common: &Common) -> Vec<&'static str> {
        let Parts { pools_rows, pools_keys, indexes, expands } = Parts::of(common);
        let steps = [
            ("softmax_pool", pools_rows || pools_keys),
            ("mla_cache_encode", pools_rows || pools_keys),
            ("indexer_logits_paged", indexes),
            ("topk", indexes),
            ("index_to_slot", indexes && !expands),
            ("kpool_expand", indexes && expands),
            ("sparse_attention", true),
        ];
        steps.into_iter().filter_map(|(op, is_used)| is_used.then_some(op)).collect()
    }

    fn steps(&self, description: &Description) -> Result<Vec<Step>> {
        let Steps { rows, selection, attend, .. } = self.describe(description)?;
        let of_pooling =
            |pooling: Option<Pooling>| pooling.into_iter().flat_map(|it| [it.pool, it.encode]);
        let mut steps = Vec::from_iter(of_pooling(rows));
        if let Some(Selection { keys, score, choose, map, .. }) = selection {
            steps.extend(of_pooling(keys).chain([score, choose, map]));
        }
        steps.push(attend);
        Ok(steps)
    }

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>> {
        let steps = self.describe(&builder.step.description)?;
        let mut layer = LayerBuilder { builder, calls: Vec::new() };
        let ([cache, list @ ..], (view, paging)) = match &steps.rows {
            Some(pooling) => (SECOND_LIST, layer.pooled_cache(pooling)?),
            None => (FIRST_LIST, layer.token_cache(&steps)?),
        };
        let mut given = vec![(cache, view)];
        if let Some(selection) = &steps.selection {
            given.extend(list.into_iter().zip(layer.select(selection, &paging)?));
        }
        layer.add(&steps.attend, Tensors::new(given, Some(paging)))?;
        Ok(layer.calls)
    }
}

impl WholeLayer {
    fn describe(&self, description: &Description) -> Result<Steps> {
        let parts = Parts::of(description.common());
        let attend = Step::new("sparse_attention", description)?;
        let [page, extra_page] = attend.params::<attention::Params>()?.pages()?;
        let mut rows = None;
        if parts.pools_rows {
            let page =
                extra_page.context("a layer with pooled rows needs a packed `extra_format`")?;
            rows = Some(self.pooling(description, page)?);
        }
        // The selection gives slots in the pooled cache if there is one, and otherwise in the first.
        let unpacked_size = attend.knobs::<SparseAttention>()?.layer.page_size.unwrap_or(1);
        let target = rows.as_ref().map(|pooling| pooling.page).or(page);
        let target_size = target.map_or(unpacked_size, |page| page.size);
        let selection = parts.indexes.then(|| self.selection(description, &parts, target_size));
        Ok(Steps { rows, selection: selection.transpose()?, attend, page })
    }

    fn pooling(&self, description: &Description, page: Page) -> Result<Pooling> {
        let ratio = ratio(self.ratio)?;
        let description = description.with(&[
            ("head_size", page.format.layout().width.into()),
            ("page_size", page.size.into()),
            ("params.format", json!(page.format)),
            ("stream", Value::Null),
        ])?;
        // These batches say how large the calls are: the longest sequence, and all pooled rows.
        let common = description.common();
        let batch =
            |rows: usize| description.with(&[("batch", json!([Lengths { q: rows, k: rows }]))]);
        Ok(Pooling {
            pool: Step::new("softmax_pool", &batch(common.longest() / ratio * ratio)?)?,
            encode: Step::new(
                "mla_cache_encode",
                &batch(common.sum_over_sequences(|it| it.k / ratio))?,
            )?,
            page,
            ratio,
        })
    }

    fn selection(
        &self,
        description: &Description,
        parts: &Parts,
        target_size: usize,
    ) -> Result<Selection> {
        let params = &description.common().params;
        let is_counted = parts.expands && params.get("tail") == Some(&json!("compact"));
        let mut changes = vec![("page_size", DEFAULT_PAGE_SIZE.into()), ("holes", Value::Null)];
        if is_counted || params.get("negative_index") == Some(&json!("stop")) {
            changes.push(("params.live_first", true.into()));
        }
        let indexer = description.with(&changes)?;
        let mapper = indexer.with(&[("page_size", target_size.into())])?;
        let (op, input, outputs): (_, _, &[Name]) = match (parts.expands, is_counted) {
            (false, _) => ("index_to_slot", "indices", &["slots"]),
            (true, false) => ("kpool_expand", "pool_ids", &["indices"]),
            (true, true) => ("kpool_expand", "pool_ids", &["indices", "counts"]),
        };
        let page = Page::new(CacheFormat::IndexFp8, "page_size", DEFAULT_PAGE_SIZE)?;
        Ok(Selection {
            keys: parts.pools_keys.then(|| self.pooling(description, page)).transpose()?,
            score: Step::new("indexer_logits_paged", &indexer)?,
            choose: Step::new("topk", &indexer)?,
            map: Step::new(op, &mapper)?,
            outputs,
            input,
        })
    }
}

struct LayerBuilder<'a, 'b> {
    builder: &'a mut InputBuilder<'b>,
    calls: Vec<Call>,
}

/// A cache that a step takes as it is.
type Cache = (View, Paging);

impl LayerBuilder<'_, '_> {
    /// Builds a step for which only the given tensors exist, and returns what it leaves.
    fn add(&mut self, step: &Step, given: Tensors) -> Result<Tensors> {
        self.add_with_lengths(step, self.builder.lengths, given)
    }

    fn add_with_lengths(
        &mut self,
        step: &Step,
        lengths: &[Lengths],
        given: Tensors,
    ) -> Result<Tensors> {
        let random = self.builder.random.named("step").at(self.calls.len());
        let mut builder = self.builder.nested(random, given);
        builder.lengths = lengths;
        self.calls.extend(builder.add_step(step.clone())?);
        Ok(builder.tensors)
    }

    /// Adds a cache that has every token, since any may be chosen.
    fn token_cache(&mut self, steps: &Steps) -> Result<Cache> {
        let InputBuilder { lengths, live, .. } = *self.builder;
        let knobs: SparseAttention = steps.attend.knobs()?;
        let width = knobs.layer.head_size;
        let fits = steps.page.is_none_or(|page| page.format.layout().width == width);
        ensure!(fits, "the rows of `kv_format` do not have `head_size` {width} channels");
        let designer = knobs.layer.designer(self.builder)?;
        let paging = knobs.deal_pages(self.builder, "kv", lengths, steps.page);
        let is_live = |place: Place| place.token < live[place.sequence];
        knobs.add_cache(self.builder, "kv", (&paging, steps.page), &designer, &is_live)?;
        Ok((self.builder.tensors["kv"].clone(), paging))
    }

    /// Pools each sequence into its consecutive rows, and then encodes them all.
    fn pooled_cache(&mut self, pooling: &Pooling) -> Result<Cache> {
        let Pooling { page, ratio, .. } = *pooling;
        let InputBuilder { common, lengths, .. } = *self.builder;
        let paging = Paging::consecutive(&pooled_lengths(lengths, ratio), page.size);
        let dtype = pooled_type(&pooling.pool.params()?, common.dtype);
        let shape = [paging.pool_pages() * page.size, page.format.layout().width];
        self.builder.generate("rows", dtype, &shape, |random, _, row| random.fill(8.0, row))?;
        let rows = self.builder.tensors.remove("rows").context("the rows were just generated")?;

        for (sequence, lengths) in
            lengths.iter().enumerate().filter(|(_, lengths)| lengths.k >= ratio)
        {
            let first = paging.slot(sequence, 0);
            let out =
                Tensors::new([("out.out", rows_of(&rows, first..first + lengths.k / ratio))], None);
            self.add_with_lengths(&pooling.pool, &[Lengths { q: lengths.k, ..*lengths }], out)?;
        }
        let encoded = self.add(&pooling.encode, Tensors::new([("rows", rows)], None))?;
        Ok((encoded["cache"].clone(), paging))
    }

    /// Gives the list of slots in `target`, and its lengths if the live entries come first.
    fn select(&mut self, selection: &Selection, target: &Paging) -> Result<Vec<View>> {
        let pooled = selection.keys.as_ref().map(|pooling| self.pooled_cache(pooling));
        let (keys, paging) = pooled.transpose()?.unzip();
        let scored =
            self.add(&selection.score, Tensors::new(keys.map(|keys| ("cache", keys)), paging))?;
        let logits = [("logits", scored["logits"].clone()), ("k_end", scored["lengths"].clone())];
        let chosen = self.add(&selection.choose, Tensors::new(logits, None))?["indices"].clone();
        let given = Tensors::new([(selection.input, chosen)], Some(target.clone()));
        let mapped = self.add(&selection.map, given)?;
        Ok(selection.outputs.iter().map(|name| mapped[name].clone()).collect())
    }
}
