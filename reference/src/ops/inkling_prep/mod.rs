//! `inkling_qkv_prep`: the step between Inkling's input projections and `attention`.
//!
//! ```text
//! conv(x)[t] = x[t] + Σ_w weight[w] · x[t - (W - 1) + w]
//! τ          = 1 + α · ln(max(1, (position + 1) / N))
//!
//! q          = τ · rms_norm(q)
//! k          = rms_norm(conv(k))
//! v          = conv(v)
//! rel_logits = τ · r · rel_proj
//! ```

mod maths;

use std::ops::Range;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::{Binder, FLOAT, INT};
use crate::error::require;
use crate::params::require_finite;
use crate::probe::Probe;
use crate::{Approximation, Confusion, Expected, Op, Output, Result, Scope, Tensor, Work};

pub struct InklingQkvPrep;

impl Op for InklingQkvPrep {
    const NAME: &str = "inkling_qkv_prep";
    const INPUTS: &[&str] = &[
        "q",
        "k",
        "v",
        "r",
        "k_conv_weight",
        "v_conv_weight",
        "q_norm_weight",
        "k_norm_weight",
        "rel_proj",
        "cu_seqlens_q",
        "start_pos",
        "k_conv_state",
        "v_conv_state",
    ];
    const OUTPUTS: &[&str] = &["q", "k", "v", "rel_logits"];
    const CONFUSIONS: &[Confusion] = CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = Params;
    type Problem<'a> = Problem<'a>;

    fn expect(problem: &Problem, scope: &Scope) -> Result<Vec<Expected>> {
        maths::expect(problem, scope)
    }

    fn outputs(problem: &Problem) -> Vec<Output> {
        let like = |name, input: Tensor| Output::float(name, input.dtype(), input.shape());
        let rel_shape = [problem.tokens, problem.q_heads, problem.extent];
        let rel_logits = Output::float("rel_logits", problem.r.dtype(), &rel_shape);
        let outputs =
            [like("q", problem.q), like("k", problem.k.raw), like("v", problem.v.raw), rel_logits];
        outputs.map(|output| output.packing(problem.sequences.iter().cloned())).into()
    }

    fn work(problem: &Problem) -> Work {
        let rows = problem.tokens * problem.q_heads;
        Work::products(rows as f64 * (problem.rank * problem.extent) as f64, false)
    }

    fn bind<'a>(settings: Params, binder: &mut Binder<'a, '_>) -> Result<Problem<'a>> {
        require_finite("eps", settings.eps)?;
        require_finite("log_scaling_alpha", settings.log_scaling_alpha)?;
        require!(settings.eps >= 0.0, "`eps` is {}; it cannot be negative", settings.eps);
        let floor = settings.log_scaling_n_floor.unwrap_or(1.0);
        require!(floor >= 1.0, "`log_scaling_n_floor` is {floor}; it must be at least 1, or null");

        let q = binder.required("q", FLOAT, &["T", "Hq", "D"])?;
        binder.required("k", FLOAT, &["T", "Hkv", "D"])?;
        let tokens = binder.size("T");
        let kv_heads = binder.width("Hkv")?;
        let head_size = binder.width("D")?;
        let sequences = binder.sequences("cu_seqlens_q", tokens)?;
        binder.define("B", sequences.len(), "`cu_seqlens_q`");
        binder.define("Hkv*D", kv_heads * head_size, "`k`");

        let mut convolved = |name: &'static str| {
            let raw = binder.required(name, FLOAT, &["T", "Hkv", "D"])?;
            let weight = binder.required(&format!("{name}_conv_weight"), FLOAT, &["Hkv*D", "W"])?;
            binder.define("W-1", binder.width("W")? - 1, "`k_conv_weight`");
            let state =
                binder.optional(&format!("{name}_conv_state"), FLOAT, &["B", "W-1", "Hkv*D"])?;
            Ok(Convolved { name, raw, weight, state })
        };
        let k = convolved("k")?;
        let v = convolved("v")?;

        let start_pos = binder.optional("start_pos", INT, &["B"])?;
        let start_pos = start_pos.map_or(vec![0.0; sequences.len()], |start| start.to_vec());
        for (sequence, start) in start_pos.iter().enumerate() {
            let allowed = (0.0..=f64::from(i32::MAX)).contains(start);
            require!(allowed, "`start_pos`[{sequence}] is {start}; the limits are 0 and 2^31 - 1");
        }
        Ok(Problem {
            r: binder.required("r", FLOAT, &["T", "Hq", "R"])?,
            q_norm_weight: binder.required("q_norm_weight", FLOAT, &["D"])?,
            k_norm_weight: binder.required("k_norm_weight", FLOAT, &["D"])?,
            rel_proj: binder.required("rel_proj", FLOAT, &["R", "E"])?,
            start_pos: start_pos.into_iter().map(|start| start as usize).collect(),
            q_heads: binder.width("Hq")?,
            rank: binder.width("R")?,
            extent: binder.width("E")?,
            taps: binder.size("W"),
            settings,
            q,
            k,
            v,
            sequences,
            tokens,
            kv_heads,
            head_size,
        })
    }

    fn params(problem: &Problem) -> Params {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Added to the mean square in the RMS norms of Q and K.
    pub eps: f64,
    /// N in τ = 1 + α·ln(max(1, length / N)), which scales Q and the relative logits. Null makes τ
    /// = 1.
    pub log_scaling_n_floor: Option<f64>,
    /// α in τ = 1 + α·ln(max(1, length / N)).
    pub log_scaling_alpha: f64,
}

impl Default for Params {
    fn default() -> Self {
        Self { eps: 1e-6, log_scaling_n_floor: None, log_scaling_alpha: 0.1 }
    }
}

pub struct Problem<'a> {
    pub settings: Params,
    pub q: Tensor<'a>,
    pub k: Convolved<'a>,
    pub v: Convolved<'a>,
    pub r: Tensor<'a>,
    pub q_norm_weight: Tensor<'a>,
    pub k_norm_weight: Tensor<'a>,
    pub rel_proj: Tensor<'a>,
    /// The rows of each sequence.
    pub sequences: Vec<Range<usize>>,
    pub start_pos: Vec<usize>,
    pub tokens: usize,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub rank: usize,
    pub extent: usize,
    pub taps: usize,
}

/// K or V, with what its short convolution needs.
#[derive(Clone, Copy)]
pub struct Convolved<'a> {
    pub name: &'static str,
    pub raw: Tensor<'a>,
    pub weight: Tensor<'a>,
    pub state: Option<Tensor<'a>>,
}

impl<'a> Problem<'a> {
    /// The sequence that owns a packed row.
    pub fn sequence_of(&self, token: usize) -> usize {
        self.sequences.partition_point(|rows| rows.end <= token)
    }
}

const CONFUSIONS: &[Confusion] = &[
    Confusion::new("log-scaling-ignored", "leaves out the factor τ", |call| {
        call.set("log_scaling_n_floor", ())
    }),
    Confusion::new(
        "conv-state-ignored",
        "starts each convolution from zeros, not from its state",
        |call| call.ignore("k_conv_state").or(call.ignore("v_conv_state")),
    ),
    Confusion::new("eps-ignored", "leaves `eps` out of the norm", |call| call.set("eps", 0.0)),
];
