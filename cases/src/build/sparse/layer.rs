//! A whole sparse layer: pool, index, select, attend. Each step gets what the kernel itself left.
//!
//! The geometry decides the steps. A window with a `ratio` has pooled rows as its second list, `k`
//! brings an indexer, and `pool` expands the chosen pools to tokens.

use anyhow::{Context, Result, ensure};
use kernproof_reference::call::{Call, Views};
use kernproof_reference::mla::{CacheFormat, Page};
use kernproof_reference::ops::sparse::{attention, pool};
use kernproof_reference::{DType, View};
use serde_json::json;

use super::pool::rows_of;
use super::{DEFAULT_PAGE_SIZE, Scene};
use crate::paging::Paging;
use crate::settings::{Lengths, Settings};

struct Kind {
    pools_rows: bool,
    pools_keys: bool,
    indexes: bool,
    expands: bool,
}

impl Kind {
    fn of(settings: &Settings) -> Self {
        let has =
            |name: &str| settings.params.get(name).is_some_and(|value| value.as_u64().is_some());
        let (pools_rows, indexes) = (has("window_left") && has("ratio"), has("k"));
        Self { pools_rows, pools_keys: indexes && has("ratio"), indexes, expands: has("pool") }
    }
}

pub fn layer_steps(settings: &Settings) -> Vec<&'static str> {
    let Kind { pools_rows, pools_keys, indexes, expands } = Kind::of(settings);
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

/// The calls so far.
struct Layer<'a, 'b> {
    scene: &'a mut Scene<'b>,
    calls: Vec<Call>,
}

/// A cache that a step takes as it is.
type Cache = (View, Paging);

pub(in crate::build) fn layer(scene: &mut Scene) -> Result<Vec<Call>> {
    let (settings, kind) = (scene.settings, Kind::of(scene.settings));
    let [page, extra_page] = settings.of::<attention::Settings>("sparse_attention")?.pages()?;
    let mut layer = Layer { scene, calls: Vec::new() };
    let (names, (cache, paging)) = match kind.pools_rows {
        true => {
            let page =
                extra_page.context("a layer with pooled rows needs a packed `extra_format`")?;
            (["extra_kv", "extra_indices", "extra_lengths"], layer.pooled_cache(page)?)
        }
        false => (["kv", "indices", "lengths"], layer.token_cache(page)?),
    };
    let mut given = vec![(names[0], cache)];
    if kind.indexes {
        given.extend(names[1..].iter().copied().zip(layer.select(&kind, &paging)?));
    }
    layer.step("sparse_attention", settings, given, Some(paging))?;
    Ok(layer.calls)
}

impl Layer<'_, '_> {
    /// Runs a builder on a scene of its own, in which only the given tensors exist.
    fn step(
        &mut self,
        op: &str,
        settings: &Settings,
        given: Vec<(&str, View)>,
        paging: Option<Paging>,
    ) -> Result<Views> {
        self.step_on(op, settings, self.scene.lengths, given, paging)
    }

    fn step_on(
        &mut self,
        op: &str,
        settings: &Settings,
        lengths: &[Lengths],
        given: Vec<(&str, View)>,
        paging: Option<Paging>,
    ) -> Result<Views> {
        let mut scene = Scene {
            settings,
            lengths,
            random: self.scene.random.named("step").at(self.calls.len()),
            memory: std::mem::take(&mut self.scene.memory),
            tensors: given.into_iter().map(|(name, view)| (name.to_owned(), view)).collect(),
            paging,
            ..*self.scene
        };
        self.calls.push(scene.step(op, None)?);
        self.scene.memory = scene.memory;
        Ok(scene.tensors)
    }

    /// Every token is there, since any may be chosen.
    fn token_cache(&mut self, page: Option<Page>) -> Result<Cache> {
        let Scene { settings, lengths, live, designer, .. } = *self.scene;
        let fits = page.is_none_or(|page| page.format.layout().width == settings.head_size);
        ensure!(
            fits,
            "the rows of `kv_format` do not have `head_size` {} channels",
            settings.head_size
        );
        let paging = self.scene.latent_pages("kv", lengths, page);
        self.scene.latent_cache("kv", (&paging, page), designer, |place| {
            place.token < live[place.sequence]
        })?;
        Ok((self.scene.tensors["kv"].clone(), paging))
    }

    /// Pools each sequence into its run of rows, then encodes them all.
    fn pooled_cache(&mut self, page: Page) -> Result<Cache> {
        let (ratio, width) = (self.scene.settings.ratio()?, page.format.layout().width);
        let mut settings = Settings {
            head_size: width,
            page_size: Some(page.size),
            ..self.scene.settings.clone()
        };
        settings.params.insert("format".into(), json!(page.format));
        let paging = Paging::consecutive(&self.scene.pooled_lengths(ratio), page.size);
        let rounds =
            settings.of::<pool::Settings>("softmax_pool")?.rounding != pool::Rounding::None;
        let (dtype, shape) = (
            if rounds { DType::BF16 } else { settings.dtype },
            [paging.pool_pages() * page.size, width],
        );
        self.scene.generate("rows", dtype, &shape, |random, _, row| random.fill(8.0, row))?;
        let rows = self.scene.tensors.remove("rows").context("the rows were just generated")?;

        for (sequence, lengths) in
            self.scene.lengths.iter().enumerate().filter(|(_, lengths)| lengths.k >= ratio)
        {
            let first = paging.slot(sequence, 0);
            let out = vec![("out.out", rows_of(&rows, first..first + lengths.k / ratio))];
            self.step_on(
                "softmax_pool",
                &settings,
                &[Lengths { q: lengths.k, ..*lengths }],
                out,
                None,
            )?;
        }
        Ok((
            self.step("mla_cache_encode", &settings, vec![("rows", rows)], None)?["cache"].clone(),
            paging,
        ))
    }

    /// The list of slots in `target`, and its lengths if the live entries come first.
    fn select(&mut self, kind: &Kind, target: &Paging) -> Result<Vec<View>> {
        let mut settings = Settings {
            page_size: Some(DEFAULT_PAGE_SIZE),
            holes: false,
            ..self.scene.settings.clone()
        };
        let is_counted = kind.expands && settings.params.get("tail") == Some(&json!("compact"));
        if is_counted || settings.params.get("negative_index") == Some(&json!("stop")) {
            settings.params.insert("live_first".into(), true.into());
        }
        let page = Page::new(CacheFormat::IndexFp8, "page_size", DEFAULT_PAGE_SIZE)?;
        let (keys, paging) = kind.pools_keys.then(|| self.pooled_cache(page)).transpose()?.unzip();
        let scored = self.step(
            "indexer_logits_paged",
            &settings,
            Vec::from_iter(keys.map(|keys| ("cache", keys))),
            paging,
        )?;
        let given =
            vec![("logits", scored["logits"].clone()), ("k_end", scored["lengths"].clone())];
        let chosen = self.step("topk", &settings, given, None)?["indices"].clone();

        settings.page_size = Some(target.page_size);
        let paging = Some(target.clone());
        if !kind.expands {
            return Ok(vec![
                self.step("index_to_slot", &settings, vec![("indices", chosen)], paging)?["slots"]
                    .clone(),
            ]);
        }
        let expanded = self.step("kpool_expand", &settings, vec![("pool_ids", chosen)], paging)?;
        Ok(["indices"]
            .into_iter()
            .chain(is_counted.then_some("counts"))
            .map(|name| expanded[name].clone())
            .collect())
    }
}
