//! `turboquant_attention`: one query for each request, against the packed cache.
//!
//! It is `attention` on the keys and values of `turboquant_decode`, before their rounding to f16.

use ndarray::{Array2, Axis, concatenate};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::codec::rotate;
use super::{Cache, confusions};
use crate::bind::{Binder, FLOAT, INT, MAX_WIDTH, gather};
use crate::error::{refuse, require};
use crate::expected::first_error;
use crate::ops::LseBase;
use crate::ops::attention::listed::Listed;
use crate::ops::attention::{Arithmetic, Operand};
use crate::params::{require_finite, required, within};
use crate::probe::Probe;
use crate::scope::require_affordable;
use crate::turboquant::{KeyFormat, Preset, Slot};
use crate::{
    Approximation, Confusion, DType, Expected, Op, Output, Result, Rule, Scope, Tensor, Work,
};

/// The most elements of the keys of one request and head.
const MAX_GATHERED: usize = 1 << 27;

pub struct TurboquantAttention;

impl Op for TurboquantAttention {
    const NAME: &str = "turboquant_attention";
    const INPUTS: &[&str] = &["query", "cache", "block_table", "seq_lens"];
    const OUTPUTS: &[&str] = &["output", "lse"];
    const CONFUSIONS: &[Confusion] = confusions::OF_ATTENTION;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        let requests = scope.tokens(problem.requests);
        let width = problem.slot.width;
        let heads = problem.cache.heads;
        let keys: f64 = requests.iter().map(|request| problem.seq_lens.get(*request)).sum();
        require_affordable(keys * (2 * heads * problem.group * width) as f64)?;
        let attention = Listed::new(problem.arithmetic(), &scope.precision);
        let mut out = Expected::per_head("output", &requests, heads * problem.group, width)?;
        let work = out.flat_mut().par_chunks_mut(problem.group * width).enumerate().with_max_len(1);
        let results = first_error(work.map(|(at, out)| {
            let request = requests[at / heads];
            let head = at % heads;
            let first = (request * heads + head) * problem.group;
            let mut q =
                gather("query", problem.query, first..first + problem.group)? * problem.scale;
            let (mut k, v) = problem.gather(request, head)?;
            if problem.slot.has_codebook() {
                // Half of each score comes from each basis, so the budget sees the products of both.
                (q, k) = (beside_its_rotation(q, false) / 2.0, beside_its_rotation(k, true));
            }
            attention.attend(&q, (k.view(), v.view()), &vec![f64::NEG_INFINITY; problem.group], out)
        }))?;
        out.rule = Rule::Budget { independent: results.iter().map(|result| result.1).sum() };
        let mut lse = Expected::per_head("lse", &requests, heads * problem.group, 1)?;
        lse.flat_mut()
            .iter_mut()
            .zip(results.iter().flat_map(|result| &result.0))
            .for_each(|(x, head)| *x = head.lse);
        Ok(vec![out, lse])
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        let query = problem.query;
        vec![
            Output::float("output", query.dtype(), query.shape()),
            Output::lse(&query.shape()[..2]),
        ]
    }

    fn work(problem: &Problem) -> Work {
        let keys = problem.seq_lens.to_vec().iter().sum::<f64>() as usize;
        let slots = keys * problem.cache.heads;
        let multiply_adds = slots as f64 * (2 * problem.group * problem.slot.width) as f64;
        Work::products(multiply_adds, false).using(
            &["cache"],
            slots * problem.slot.bytes(),
            problem.cache.pages.view.count(),
        )
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        let query = binder.required("query", FLOAT, &["n", "Hq", "D"])?;
        let slot = Slot::new(settings.preset, settings.key_fp8_format, binder.width("D")?)?;
        let heads = within(
            "num_kv_heads",
            required("num_kv_heads", settings.num_kv_heads)?,
            1..=MAX_WIDTH,
        )?;
        let q_heads = binder.width("Hq")?;
        let scale = settings.scale.unwrap_or((slot.width as f64).sqrt().recip());
        require!(
            q_heads.is_multiple_of(heads),
            "`query` has {q_heads} heads, not a multiple of `num_kv_heads` {heads}"
        );
        require_finite("scale", scale)?;
        let problem = Problem {
            cache: Cache::bind(binder, &slot, settings.block_size, heads)?,
            block_table: binder.required("block_table", INT, &["n", "M"])?,
            seq_lens: binder.required("seq_lens", INT, &["n"])?,
            requests: binder.size("n"),
            group: q_heads / heads,
            settings,
            scale,
            slot,
            query,
        };
        (0..problem.requests).try_for_each(|request| problem.validate(request))?;
        Ok(problem)
    }

    fn params(problem: &Problem) -> Params {
        Params { scale: Some(problem.scale), ..problem.settings }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Required. The bits of a key and of a value.
    pub preset: Option<Preset>,
    /// Required. The heads that the cache holds for each token.
    pub num_kv_heads: Option<usize>,
    /// Tokens in a page.
    pub block_size: usize,
    /// Multiplies every dot product. Null is 1/sqrt(D).
    pub scale: Option<f64>,
    /// The flavour of FP8 keys.
    pub key_fp8_format: KeyFormat,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            preset: None,
            num_kv_heads: None,
            block_size: 16,
            scale: None,
            key_fp8_format: KeyFormat::E4m3,
        }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub scale: f64,
    pub slot: Slot,
    pub query: Tensor<'a>,
    pub cache: Cache<'a>,
    pub block_table: Tensor<'a>,
    seq_lens: Tensor<'a>,
    pub requests: usize,
    /// Query heads for each KV head.
    pub group: usize,
}

impl<'a> Problem<'a> {
    fn validate(&self, request: usize) -> Result<()> {
        let length = self.seq_lens.get(request);
        let size = self.cache.block_size;
        let blocks = self.cache.pages.shape()[0];
        let most = (self.block_table.view.width() * size).min(MAX_GATHERED / self.slot.width);
        require!(
            (1.0..=most as f64).contains(&length),
            "`seq_lens`[{request}] is {length}; the limits are 1 and {most}"
        );
        let table = &self.block_table.row(request)[..(length as usize).div_ceil(size)];
        if let Some(at) = table.iter().position(|block| !(0.0..blocks as f64).contains(block)) {
            refuse!(
                "`block_table`[{request}, {at}] is {}, but the cache has {blocks} blocks",
                table[at]
            );
        }
        Ok(())
    }

    /// The slot of each key of a request.
    pub fn slots(&self, request: usize) -> Vec<usize> {
        let table = self.block_table.row(request);
        let size = self.cache.block_size;
        (0..self.seq_lens.get(request) as usize)
            .map(|key| table[key / size] as usize * size + key % size)
            .collect()
    }

    fn arithmetic(&self) -> Arithmetic {
        let out = self.query.dtype();
        let rotates = self.slot.has_codebook();
        Arithmetic {
            q: Operand { stored: out, scales_exactly: !rotates },
            k: Operand { stored: DType::E4M3, scales_exactly: !rotates },
            v: Operand { stored: DType::F32, scales_exactly: false },
            out,
            head_size: self.slot.width,
            q_factor: self.scale,
            bases: if rotates { 2.0 } else { 1.0 },
            softcap: false,
            lse_base: LseBase::E,
        }
    }

    /// The stored keys and the values of one head.
    fn gather(&self, request: usize, head: usize) -> Result<(Array2<f64>, Array2<f64>)> {
        let slots = self.slots(request);
        let mut k = Vec::new();
        let mut v = Vec::new();
        for &slot in &slots {
            let fields = self
                .slot
                .unpack(self.cache.pages.bytes(self.cache.start(slot, head), self.slot.bytes()));
            k.extend(self.slot.stored_key(&fields));
            v.extend(fields.value());
            let newest = k.len() - self.slot.width..;
            let finite = k[newest.clone()].iter().chain(&v[newest]).all(|x| x.is_finite());
            require!(
                finite,
                "head {head} of slot {slot} of `cache` decodes to NaN or infinity, and the call uses it"
            );
        }
        let matrix = |values| {
            Array2::from_shape_vec((slots.len(), self.slot.width), values)
                .expect("a row for each slot")
        };
        Ok((matrix(k), matrix(v)))
    }
}

/// Each row in the original basis, followed by the same row in the rotated one.
fn beside_its_rotation(given: Array2<f64>, is_rotated: bool) -> Array2<f64> {
    let mut other = given.clone();
    other
        .rows_mut()
        .into_iter()
        .for_each(|row| rotate(row.into_slice().expect("rows are contiguous")));
    let halves =
        if is_rotated { [other.view(), given.view()] } else { [given.view(), other.view()] };
    let joined = concatenate(Axis(1), &halves).expect("the halves have one shape");
    joined.as_standard_layout().into_owned()
}
