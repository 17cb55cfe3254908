//! `sparse_attention`: one softmax over the cache rows that one or two lists name.
//!
//! ```text
//! score[j]   = scale · (q · kv[j])          for each live entry j of the lists
//! Z          = Σ_j exp(score[j])
//! out        = Σ_j exp(score[j]) / (Z + exp(sink)) · kv[j][..v_dim]
//! lse        = ln Z
//! max_logits = max_j score[j]
//! ```
//!
//! The budget is that of `attention`.

use std::collections::HashSet;

use ndarray::{Array1, Array2, Axis, s};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MAX_LIST;
use crate::bind::{Binder, FLOAT, FLOAT_OR_E4M3, INT, gather, read_finite};
use crate::confusion::{LSE_BASE_2, LSE_BASE_E, Misread, Substitute, WrongRow};
use crate::error::{refuse, require};
use crate::expected::first_error;
use crate::mla::{CacheFormat, Page};
use crate::ops::LseBase;
use crate::ops::attention::listed::{Listed, Summary};
use crate::ops::attention::wrong_keys::{self, Change, Keys};
use crate::ops::attention::{Arithmetic, Operand};
use crate::params::{require_finite, required, within};
use crate::probe::Probe;
use crate::scope::require_affordable;
use crate::{
    Approximation, Confusion, DType, Element, Expected, Op, Output, Result, Rule, Scope, Tensor,
    Work,
};

/// The most elements of the rows that one query gathers.
const MAX_GATHERED: usize = 1 << 27;

pub struct SparseAttention;

impl Op for SparseAttention {
    const NAME: &str = "sparse_attention";
    const INPUTS: &[&str] =
        &["q", "kv", "indices", "lengths", "extra_kv", "extra_indices", "extra_lengths", "sink"];
    const OUTPUTS: &[&str] = &["out", "lse", "max_logits"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = Some(super::probes::attention::probe);

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        let heads = problem.heads;
        let width = problem.width;
        let v_dim = problem.settings.v_dim;
        let rows = scope.tokens(problem.rows);
        let entries = problem.list_width();
        require_affordable(rows.len() as f64 * entries as f64 * (heads * (width + v_dim)) as f64)?;
        let fits = entries * width.max(heads) <= MAX_GATHERED;
        require!(
            fits,
            "lists of {entries} entries gather more than 2^{} elements",
            MAX_GATHERED.ilog2()
        );
        let sinks = problem.sink.map_or(vec![f64::NEG_INFINITY; heads], |sink| sink.to_vec());
        if let Some(head) = sinks.iter().position(|sink| sink.is_nan()) {
            refuse!("`sink`[{head}] is NaN");
        }

        let attention = Listed::new(problem.arithmetic(), &scope.precision);
        let mut out = Expected::per_head("out", &rows, heads, v_dim)?;
        let work = out.flat_mut().par_chunks_mut(heads * v_dim).zip(&rows).with_max_len(1);
        let results = first_error(work.map(|(out, row)| {
            let q = gather("q", problem.q, row * heads..(row + 1) * heads)? * problem.scale;
            let kv = problem.gather(*row)?;
            // A sink of +inf takes all the weight.
            let finite =
                sinks.iter().map(|sink| if sink.is_finite() { *sink } else { f64::NEG_INFINITY });
            let result = attention.attend(
                &q,
                (kv.view(), kv.slice(s![.., ..v_dim])),
                &Vec::from_iter(finite),
                out,
            );
            let drowned =
                out.chunks_mut(v_dim).zip(&sinks).filter(|(_, sink)| **sink == f64::INFINITY);
            drowned.for_each(|(out, _)| out.fill(Element::exact(0.0)));
            result
        }))?;
        out.rule = Rule::Budget { independent: results.iter().map(|result| result.1).sum() };

        let per_head = |name, pick: &dyn Fn(&Summary, f64) -> Element| -> Result<Expected> {
            let mut expected = Expected::per_head(name, &rows, heads, 1)?;
            let summaries = results.iter().flat_map(|result| result.0.iter().zip(&sinks));
            expected
                .flat_mut()
                .iter_mut()
                .zip(summaries)
                .for_each(|(x, (head, sink))| *x = pick(head, *sink));
            Ok(expected)
        };
        let lse = per_head("lse", &|head, sink| problem.lse(head, sink))?;
        Ok(vec![out, lse, per_head("max_logits", &|head, _| head.top)?])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        let shape = [problem.rows, problem.heads, problem.settings.v_dim];
        let top = Output::float("max_logits", DType::F32, &shape[..2]).optional();
        vec![Output::float("out", problem.out_type(), &shape), Output::lse(&shape[..2]), top]
    }

    fn work(problem: &Problem) -> Work {
        let per_entry = problem.heads * (problem.width + problem.settings.v_dim);
        let mut work = Work::products(0.0, problem.q.dtype().is_fp8());
        for (list, name) in problem.lists.iter().zip(["kv", "extra_kv"]) {
            let live = || (0..problem.rows).flat_map(|row| problem.live_slots(list, row));
            work.flop += 2.0 * live().count() as f64 * per_entry as f64;
            work = work.using(&[name], live().collect::<HashSet<_>>().len(), list.slots);
        }
        work
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let scale = required("scale", settings.scale)?;
        require_finite("scale", scale)?;
        let q = binder.required("q", FLOAT_OR_E4M3, &["R", "H", "D"])?;
        let rows = binder.size("R");
        let heads = binder.width("H")?;
        let width = binder.width("D")?;
        within("v_dim", settings.v_dim, 1..=width)?;

        let [page, extra_page] = settings.pages()?;
        let mut lists = vec![List::bind(binder, "", page, ["N", "W"])?];
        if ["extra_kv", "extra_indices", "extra_lengths"]
            .iter()
            .any(|name| binder.get(name).is_some())
        {
            lists.push(List::bind(binder, "extra_", extra_page, ["N2", "W2"])?);
        }
        let sink = binder.optional("sink", FLOAT, &["H"])?;
        Ok(Problem { settings, scale, q, lists, sink, rows, heads, width })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Required. Multiplies every dot product.
    pub scale: Option<f64>,
    /// The number of a row's first channels that are its value.
    pub v_dim: usize,
    /// How `kv` is stored.
    pub kv_format: KvFormat,
    /// How `extra_kv` is stored.
    pub extra_format: KvFormat,
    /// Rows in a page of a packed `kv`.
    pub page_size: usize,
    /// Rows in a page of a packed `extra_kv`.
    pub extra_page_size: usize,
    /// A negative entry is left out, or ends its list.
    pub negative_index: NegativeIndex,
    /// The base of the logarithm in `lse`.
    pub lse_base: LseBase,
    /// `lse` counts the sink as well as the keys.
    pub lse_includes_sink: bool,
    /// What is reported for an LSE of minus infinity.
    pub empty_lse: EmptyLse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum KvFormat {
    #[serde(rename = "plain")]
    Unpacked,
    V32Fp8,
    GlmFp8,
    V4Fp8,
    V41Fp8,
    V41Fp4,
    IndexFp8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NegativeIndex {
    Skip,
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum EmptyLse {
    #[serde(rename = "-inf")]
    Negative,
    #[serde(rename = "+inf")]
    Positive,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            scale: None,
            v_dim: 512,
            kv_format: KvFormat::Unpacked,
            extra_format: KvFormat::Unpacked,
            page_size: 1,
            extra_page_size: 1,
            negative_index: NegativeIndex::Skip,
            lse_base: LseBase::E,
            lse_includes_sink: false,
            empty_lse: EmptyLse::Negative,
        }
    }
}

impl Params {
    /// The pages of the two caches. `None` for an unpacked one.
    pub fn pages(&self) -> Result<[Option<Page>; 2]> {
        let page = |format: KvFormat, name: &str, size: usize| {
            let format = match format {
                KvFormat::Unpacked => return Ok(None),
                KvFormat::V32Fp8 => CacheFormat::V32Fp8,
                KvFormat::GlmFp8 => CacheFormat::GlmFp8,
                KvFormat::V4Fp8 => CacheFormat::V4Fp8,
                KvFormat::V41Fp8 => CacheFormat::V41Fp8,
                KvFormat::V41Fp4 => CacheFormat::V41Fp4,
                KvFormat::IndexFp8 => CacheFormat::IndexFp8,
            };
            Page::new(format, name, size).map(Some)
        };
        Ok([
            page(self.kv_format, "page_size", self.page_size)?,
            page(self.extra_format, "extra_page_size", self.extra_page_size)?,
        ])
    }
}

impl EmptyLse {
    pub fn value(self) -> f64 {
        if self == Self::Positive { f64::INFINITY } else { f64::NEG_INFINITY }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub scale: f64,
    pub q: Tensor<'a>,
    pub lists: Vec<List<'a>>,
    pub sink: Option<Tensor<'a>>,
    pub rows: usize,
    pub heads: usize,
    pub width: usize,
}

/// A cache, and which of its rows each query attends to.
pub struct List<'a> {
    /// What the names of its tensors start with.
    pub prefix: &'static str,
    pub cache: Tensor<'a>,
    pub page: Option<Page>,
    pub slots: usize,
    pub indices: Tensor<'a>,
    pub lengths: Option<Tensor<'a>>,
}

impl<'a> Problem<'a> {
    pub fn out_type(&self) -> DType {
        if self.q.dtype().is_fp8() { DType::BF16 } else { self.q.dtype() }
    }

    /// The entries in one row of both lists together.
    pub fn list_width(&self) -> usize {
        self.lists.iter().map(|list| list.indices.view.width()).sum()
    }

    fn lse(&self, head: &Summary, sink: f64) -> Element {
        let lse = match self.settings.lse_includes_sink {
            true if sink == f64::INFINITY => Element::exact(sink),
            true => head.lse_with_sink,
            false => head.lse,
        };
        if lse.value == f64::NEG_INFINITY {
            Element::exact(self.settings.empty_lse.value())
        } else {
            lse
        }
    }

    fn arithmetic(&self) -> Arithmetic {
        let out = self.out_type();
        // Packed rows with short scales are exact in bf16, but may leave the range of f16.
        let is_exact = |page: Page| page.format.layout().scale.is_some() && out != DType::F16;
        let stored =
            self.lists.iter().map(|list| list.page.map_or(list.cache.dtype(), |_| DType::BF16));
        let kv = Operand {
            stored: stored.min_by(|a, b| a.roundoff().total_cmp(&b.roundoff())).unwrap_or(out),
            scales_exactly: self.lists.iter().all(|list| list.page.is_none_or(is_exact)),
        };
        let q = Operand::scaled(self.q.dtype(), 1.0);
        let lse_base = self.settings.lse_base;
        Arithmetic {
            q,
            k: kv,
            v: kv,
            out,
            head_size: self.width,
            q_factor: self.scale,
            bases: 1.0,
            softcap: false,
            lse_base,
        }
    }

    /// The decoded rows that the live entries of both lists name.
    fn gather(&self, row: usize) -> Result<Array2<f64>> {
        let mut live = Vec::new();
        for list in &self.lists {
            live.extend(self.live_slots(list, row).map(|slot| (list, slot)));
        }
        let mut kv = Array2::zeros((live.len(), self.width));
        let rows = kv.as_slice_mut().expect("allocated in row-major order").chunks_mut(self.width);
        live.into_iter().zip(rows).try_for_each(|((list, slot), into)| list.read(slot, into))?;
        Ok(kv)
    }

    /// The slots that one row of a list attends to.
    pub(super) fn live_slots(&self, list: &List, row: usize) -> impl Iterator<Item = usize> {
        let stops = self.settings.negative_index == NegativeIndex::Stop;
        let length = list.lengths.map_or(usize::MAX, |lengths| lengths.get(row) as usize);
        let entries = list.indices.row(row).into_iter().take(length);
        let entries = entries.take_while(move |entry| !stops || *entry >= 0.0);
        entries.filter(|entry| (0.0..list.slots as f64).contains(entry)).map(|slot| slot as usize)
    }
}

impl<'a> List<'a> {
    fn bind(
        binder: &mut Binder<'a, '_>,
        prefix: &'static str,
        page: Option<Page>,
        [slots, entries]: [&'static str; 2],
    ) -> Result<Self> {
        let name = format!("{prefix}kv");
        let cache = match page {
            None => binder.required(
                &name,
                &[FLOAT_OR_E4M3, &[DType::E4M3Fnuz]].concat(),
                &[slots, "D"],
            )?,
            Some(page) => {
                let format = page.format;
                let of_q = binder.size("D");
                let width = format.layout().width;
                require!(
                    width == of_q,
                    "rows of {format} have {width} channels, but `q` has {of_q}"
                );
                page.bind(binder, &name)?
            }
        };
        let indices = binder.required(&format!("{prefix}indices"), INT, &["R", entries])?;
        let fits = indices.view.width() <= MAX_LIST;
        require!(fits, "`{prefix}indices` is past the limit of {MAX_LIST} entries in a row");
        let lengths = binder.optional(&format!("{prefix}lengths"), INT, &["R"])?;
        let slots = cache.shape()[0] * page.map_or(1, |page| page.size);
        Ok(Self { prefix, cache, page, slots, indices, lengths })
    }

    fn read(&self, slot: usize, into: &mut [f64]) -> Result<()> {
        let name = if self.prefix.is_empty() { "kv" } else { "extra_kv" };
        let Some(page) = self.page else {
            return read_finite(name, self.cache, slot * into.len(), into);
        };
        page.decode(page.locate(self.cache, slot), into);
        let finite = into.iter().all(|x| x.is_finite());
        require!(
            finite,
            "slot {slot} of `{name}` decodes to NaN or infinity, and the call uses it"
        );
        Ok(())
    }
}

const CONFUSIONS: &[Confusion] = &[
    LSE_BASE_2,
    LSE_BASE_E,
    Confusion::computed(
        "negative-index-is-slot-0",
        "attends to slot 0 in place of a negative index",
        negative_index_is_slot_0,
    ),
    Confusion::new("stops-at-negative-index", "ends a list at its first negative index", |call| {
        call.set("negative_index", "stop")
    }),
    Confusion::new("reads-past-negative-index", "goes on after a negative index", |call| {
        call.set("negative_index", "skip")
    }),
    Confusion::new("lengths-ignored", "ignores the lengths of the lists", |call| {
        call.ignore("lengths").or(call.ignore("extra_lengths"))
    }),
    Confusion::new("extra-list-ignored", "ignores the second list", |call| {
        call.ignore("extra_lengths");
        call.ignore("extra_kv").and(call.ignore("extra_indices"))
    }),
    Confusion::new("sink-ignored", "ignores the sink", |call| call.ignore("sink")),
    Confusion::new("sink-in-lse", "counts the sink in the LSE", |call| {
        call.set("lse_includes_sink", true)
    }),
    Confusion::new("sink-not-in-lse", "leaves the sink out of the LSE", |call| {
        call.set("lse_includes_sink", false)
    }),
    Confusion::new("empty-lse-positive", "gives a row without keys an LSE of +inf", |call| {
        call.set("empty_lse", "+inf")
    }),
    Confusion::new("empty-lse-negative", "gives a row without keys an LSE of -inf", |call| {
        call.set("empty_lse", "-inf")
    }),
    Confusion::new("scale-ignored", "ignores the scale, and uses 1/sqrt(D)", |call| {
        let width = call.inputs.get("q")?.view.width();
        call.set("scale", 1.0 / (width as f64).sqrt())
    }),
    Confusion::fitted("keys-dropped", "leaves out keys that it should see", |call, rows| {
        wrong_entries(call, rows, Change::Dropped)
    }),
    Confusion::fitted("keys-added", "gives weight to keys that it should not see", |call, rows| {
        wrong_entries(call, rows, Change::Added)
    }),
];

/// Keys are numbered by their place among the live entries of the row's lists.
fn wrong_entries(call: &Misread, rows: &[WrongRow], change: Change) -> Option<String> {
    let problem = call.problem::<SparseAttention>()?;
    wrong_keys::fit(rows, change, "listed key", |number, channels| {
        let kv = problem.gather(number / problem.heads).ok()?;
        let scores = kv.dot(&Array1::from(problem.q.row(number))) * problem.scale;
        Some(Keys {
            first: 0,
            scores: scores.to_vec(),
            values: kv.select(Axis(1), channels),
            visible: 0..kv.nrows(),
            sink: problem.sink.map_or(f64::NEG_INFINITY, |sink| sink.get(number % problem.heads)),
        })
    })
}

fn negative_index_is_slot_0(call: &Misread, scope: &Scope) -> Option<Vec<Expected>> {
    let lists = ["indices", "extra_indices"].into_iter().filter_map(|name| call.inputs.get(name));
    let clamped =
        Vec::from_iter(lists.map(|indices| Substitute::new(indices, |index| index.max(0.0))));
    let mut problem = call.problem::<SparseAttention>()?;
    for (list, indices) in problem.lists.iter_mut().zip(&clamped) {
        list.indices = indices.tensor();
    }
    SparseAttention::expect(&problem, scope).ok()
}
