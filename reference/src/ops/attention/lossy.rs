//! The parameters that make attention quantized or sparse, and the quantizing of its operands.

use ndarray::Array2;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Params, Problem, Sequence};
use crate::bind::read_finite;
use crate::error::require;
use crate::nvfp4::{BLOCK, Qdq, Quantizer, require_amax};
use crate::{Approximation, DType, Result};

const MAX_SCHEDULE: usize = 1 << 16;

pub(super) const APPROXIMATIONS: &[Approximation] = &[
    Approximation { name: "Q in NVFP4", off: r#"{"q_qdq": "none"}"# },
    Approximation { name: "K in NVFP4", off: r#"{"k_qdq": "none"}"# },
    Approximation { name: "quantized P", off: r#"{"p_qdq": "none"}"# },
    Approximation { name: "V in NVFP4", off: r#"{"v_qdq": "none", "v_cache_quantized": false}"# },
    Approximation { name: "N:M sparsity", off: r#"{"sparsity_n": 0}"# },
    Approximation { name: "skip-softmax", off: r#"{"skip_softmax_threshold": 0.0}"# },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PQdq {
    None,
    Nvfp4,
    Fp8,
}

impl Params {
    /// The result depends on `kv_tile` and `kv_splits`.
    pub fn follows_schedule(&self) -> bool {
        self.p_qdq != PQdq::None || self.skips()
    }

    pub fn skips(&self) -> bool {
        self.skip_softmax_threshold > 0.0
    }

    pub fn is_lossy(&self) -> bool {
        self.follows_schedule()
            || self.sparsity_n > 0
            || [self.q_qdq, self.k_qdq, self.v_qdq].contains(&Qdq::Nvfp4)
    }

    pub(super) fn validate_lossy(&self) -> Result<()> {
        let amaxes = [("k_amax", self.k_amax), ("v_amax", self.v_amax), ("p_amax", self.p_amax)];
        let mut amaxes = amaxes.into_iter().chain(self.q_amax.map(|amax| ("q_amax", amax)));
        amaxes.try_for_each(|(name, amax)| require_amax(name, amax))?;
        for (name, size) in
            [("kv_tile", self.kv_tile), ("kv_splits", self.kv_splits), ("q_tile", self.q_tile)]
        {
            require!(
                (1..=MAX_SCHEDULE).contains(&size),
                "`{name}` is {size}; the limits are 1 and {MAX_SCHEDULE}"
            );
        }
        let Self {
            kv_tile, sparsity_n: n, sparsity_m: m, skip_softmax_threshold: threshold, ..
        } = *self;
        let whole_blocks = self.p_qdq != PQdq::Nvfp4 || kv_tile % BLOCK == 0;
        require!(
            whole_blocks,
            "`kv_tile` is {kv_tile}; with `p_qdq` nvfp4 it must be a multiple of {BLOCK}"
        );
        require!(m == 4 || m == 8, "`sparsity_m` is {m}; expected 4 or 8");
        require!(n < m, "`sparsity_n` is {n}; it must be less than `sparsity_m`, which is {m}");
        require!(
            (0.0..1.0).contains(&threshold),
            "`skip_softmax_threshold` is {threshold}; it must be at least 0 and below 1"
        );
        require!(
            !self.v_cache_quantized || self.v_qdq == Qdq::Nvfp4,
            "`v_cache_quantized` needs `v_qdq`"
        );
        Ok(())
    }
}

/// The quantizers of Q, K and V that are on.
pub(super) struct Operands {
    q: Option<Quantizer>,
    k: Option<Quantizer>,
    v: Option<Quantizer>,
}

impl Problem<'_> {
    pub(super) fn validate_operands(&self) -> Result<()> {
        let settings = &self.settings;
        for (name, qdq, dtype, scale) in [
            ("q", settings.q_qdq, self.q.dtype(), settings.q_scale),
            ("k", settings.k_qdq, self.k.dtype(), settings.k_scale),
            ("v", settings.v_qdq, self.v.dtype(), settings.v_scale),
        ] {
            require!(
                qdq == Qdq::None || !dtype.is_fp8(),
                "`{name}_qdq` cannot quantize what is stored as {dtype}"
            );
            require!(
                qdq == Qdq::None || scale == 1.0,
                "`{name}_qdq` needs a `{name}_scale` of 1, not {scale}"
            );
        }
        let roundable = settings.p_qdq != PQdq::Nvfp4 || !self.v.dtype().is_fp8();
        require!(roundable, "`p_qdq` nvfp4 cannot be used with V stored as {}", self.v.dtype());
        Ok(())
    }

    /// N:M is off for decode.
    pub fn is_sparse(&self, sequence: &Sequence) -> bool {
        self.settings.sparsity_n > 0 && sequence.queries.len() > 1
    }

    /// The first key whose V is quantized on reading.
    pub fn first_raw_key(&self, sequence: &Sequence) -> usize {
        if self.settings.v_cache_quantized { sequence.keys / BLOCK * BLOCK } else { 0 }
    }
}

impl Operands {
    pub fn new(problem: &Problem) -> Result<Self> {
        let settings = &problem.settings;
        let mut q_amax = settings.q_amax.unwrap_or(0.0);
        if settings.q_qdq == Qdq::Nvfp4 && settings.q_amax.is_none() {
            let mut row = vec![0.0; problem.head_size];
            for start in (0..problem.q.view.count()).step_by(problem.head_size) {
                read_finite("q", problem.q, start, &mut row)?;
                q_amax = row.iter().fold(q_amax, |largest, x| x.abs().max(largest));
            }
            if q_amax > 0.0 {
                require_amax("q_amax, taken from q,", q_amax)?;
            }
        }
        let on = |qdq: Qdq, amax: f64| (qdq == Qdq::Nvfp4).then(|| Quantizer::modelopt(amax));
        Ok(Self {
            q: on(settings.q_qdq, q_amax),
            k: on(settings.k_qdq, settings.k_amax),
            v: on(settings.v_qdq, settings.v_amax),
        })
    }

    pub fn queries(&self, q: &mut Array2<f64>) {
        self.q.inspect(|quantizer| quantizer.apply_along(1, q, DType::F32));
    }

    pub fn keys(&self, k: &mut Array2<f64>, stored: DType) {
        self.k.inspect(|quantizer| quantizer.apply_along(1, k, stored));
    }

    /// The rows start at a block's edge. The first `finished` were quantized when they were written.
    pub fn values(&self, v: &mut Array2<f64>, finished: usize, stored: DType) {
        if let Some(quantizer) = self.v.filter(|_| finished < v.nrows()) {
            let mut raw = v.slice(ndarray::s![finished.., ..]).to_owned();
            quantizer.apply_along(0, &mut raw, stored);
            v.slice_mut(ndarray::s![finished.., ..]).assign(&raw);
        }
    }
}
