//! `sparse_attention`: one softmax over the cache rows that one or two lists name.

use ndarray::{Array2, s};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MAX_LIST;
use crate::bind::{Binder, FLOAT, FLOAT_OR_E4M3, INT, gather, read_finite, require_finite};
use crate::confusion::{Confusion, LSE_BASE_2, LSE_BASE_E};
use crate::error::{refuse, require};
use crate::expected::first_error;
use crate::mla::{CacheFormat, Page};
use crate::operation::{parse_params, require_affordable, required, to_params, within};
use crate::ops::LseBase;
use crate::ops::attention::listed::{Listed, Summary};
use crate::ops::attention::{Arithmetic, Operand};
use crate::{
    DType, Element, Expected, Inputs, Operation, Output, Params, Result, Rule, Scope, Tensor,
};

/// The most elements of the rows that one query gathers.
const MAX_GATHERED: usize = 1 << 27;
const NEGATIVE_IS_SLOT_0: &str = "negative-index-is-slot-0";

pub(crate) const OPERATION: Operation = Operation {
    name: "sparse_attention",
    inputs: &[
        "q",
        "kv",
        "indices",
        "lengths",
        "extra_kv",
        "extra_indices",
        "extra_lengths",
        "sink",
    ],
    outputs: &["out", "lse", "max_logits"],
    signature: |params, inputs| {
        let problem = Problem::bind(params, inputs)?;
        let shape = [problem.rows, problem.heads, problem.settings.v_dim];
        let top = Output::float("max_logits", DType::F32, &shape[..2]).optional();
        let outputs =
            vec![Output::float("out", problem.out_type(), &shape), Output::lse(&shape[..2]), top];
        Ok((to_params(&problem.settings), outputs))
    },
    expect: |params, inputs, scope| Problem::bind(params, inputs)?.expect(scope),
    confusions: &[
        LSE_BASE_2,
        LSE_BASE_E,
        Confusion::new(
            NEGATIVE_IS_SLOT_0,
            "attends to slot 0 in place of a negative index",
            |_| Some(()),
        ),
        Confusion::new(
            "stops-at-negative-index",
            "ends a list at its first negative index",
            |call| call.set("negative_index", "stop"),
        ),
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
    ],
    ..Operation::with_settings::<Settings>()
};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Required. Multiplies every dot product.
    pub scale: Option<f64>,
    /// A row's value is its first so many channels.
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
    /// `lse` is ln(Z + S), not ln Z.
    pub lse_includes_sink: bool,
    /// What is reported for an LSE of minus infinity.
    pub empty_lse: EmptyLse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum KvFormat {
    Plain,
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

impl Default for Settings {
    fn default() -> Self {
        Self {
            scale: None,
            v_dim: 512,
            kv_format: KvFormat::Plain,
            extra_format: KvFormat::Plain,
            page_size: 1,
            extra_page_size: 1,
            negative_index: NegativeIndex::Skip,
            lse_base: LseBase::E,
            lse_includes_sink: false,
            empty_lse: EmptyLse::Negative,
        }
    }
}

impl Settings {
    /// The pages of the two caches. `None` for a plain one.
    pub fn pages(&self) -> Result<[Option<Page>; 2]> {
        let page = |format: KvFormat, name: &str, size: usize| {
            let format = match format {
                KvFormat::Plain => return Ok(None),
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
    pub settings: Settings,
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
    /// Of the tensors' names.
    pub prefix: &'static str,
    pub cache: Tensor<'a>,
    pub page: Option<Page>,
    pub slots: usize,
    pub indices: Tensor<'a>,
    pub lengths: Option<Tensor<'a>>,
}

impl<'a> Problem<'a> {
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let settings: Settings = parse_params(params)?;
        let scale = required("scale", settings.scale)?;
        require_finite("scale", scale)?;
        let mut binder = Binder::new(inputs, OPERATION.inputs)?;
        let q = binder.required("q", FLOAT_OR_E4M3, &["R", "H", "D"])?;
        let (rows, heads, width) = (binder.size("R"), binder.width("H")?, binder.width("D")?);
        within("v_dim", settings.v_dim, 1..=width)?;

        let [page, extra_page] = settings.pages()?;
        let mut lists = vec![List::bind(&mut binder, "", page, ["N", "W"])?];
        if ["extra_kv", "extra_indices", "extra_lengths"]
            .iter()
            .any(|name| inputs.get(name).is_some())
        {
            lists.push(List::bind(&mut binder, "extra_", extra_page, ["N2", "W2"])?);
        }
        let sink = binder.optional("sink", FLOAT, &["H"])?;
        Ok(Self { settings, scale, q, lists, sink, rows, heads, width })
    }

    pub fn out_type(&self) -> DType {
        if self.q.dtype().is_fp8() { DType::BF16 } else { self.q.dtype() }
    }

    /// Of both lists together.
    pub fn list_width(&self) -> usize {
        self.lists.iter().map(|list| list.indices.view.width()).sum()
    }

    fn expect(&self, scope: &Scope) -> Result<Vec<Expected>> {
        let (heads, width, v_dim) = (self.heads, self.width, self.settings.v_dim);
        let (rows, entries) = (scope.tokens(self.rows), self.list_width());
        require_affordable(rows.len() as f64 * entries as f64 * (heads * (width + v_dim)) as f64)?;
        let fits = entries * width.max(heads) <= MAX_GATHERED;
        require!(
            fits,
            "lists of {entries} entries gather more than 2^{} elements",
            MAX_GATHERED.ilog2()
        );
        let sinks = self.sink.map_or(vec![f64::NEG_INFINITY; heads], |sink| sink.to_vec());
        if let Some(head) = sinks.iter().position(|sink| sink.is_nan()) {
            refuse!("`sink`[{head}] is NaN");
        }

        let attention = Listed::new(self.arithmetic(), &scope.precision);
        let mut out = Expected::per_head("out", &rows, heads, v_dim)?;
        let work = out.flat_mut().par_chunks_mut(heads * v_dim).zip(&rows).with_max_len(1);
        let results = first_error(work.map(|(out, row)| {
            let q = gather("q", self.q, row * heads..(row + 1) * heads)? * self.scale;
            let kv = self.gather(*row, scope.confusion == Some(NEGATIVE_IS_SLOT_0))?;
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
        let lse = per_head("lse", &|head, sink| self.lse(head, sink))?;
        Ok(vec![out, lse, per_head("max_logits", &|head, _| head.top)?])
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
        let (q, lse_base) = (Operand::scaled(self.q.dtype(), 1.0), self.settings.lse_base);
        Arithmetic {
            q,
            k: kv,
            v: kv,
            out,
            head_size: self.width,
            bases: 1.0,
            softcap: false,
            lse_base,
        }
    }

    /// The decoded rows that the live entries of both lists name.
    fn gather(&self, row: usize, clamps: bool) -> Result<Array2<f64>> {
        let stops = self.settings.negative_index == NegativeIndex::Stop;
        let mut live = Vec::new();
        for list in &self.lists {
            let length = list.lengths.map_or(usize::MAX, |lengths| lengths.get(row) as usize);
            let entries = list.indices.row(row).into_iter().take(length);
            let entries = entries.map(|entry| if clamps { entry.max(0.0) } else { entry });
            let entries = entries.take_while(|entry| !stops || *entry >= 0.0);
            let slots = entries.filter(|entry| (0.0..list.slots as f64).contains(entry));
            live.extend(slots.map(|slot| (list, slot as usize)));
        }
        let mut kv = Array2::zeros((live.len(), self.width));
        let rows = kv.as_slice_mut().expect("allocated in row-major order").chunks_mut(self.width);
        live.into_iter().zip(rows).try_for_each(|((list, slot), into)| list.read(slot, into))?;
        Ok(kv)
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
                let (format, of_q) = (page.format, binder.size("D"));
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
