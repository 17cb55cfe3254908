//! `select_kernel`: which kernel vLLM takes on a GPU.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::params::{required, within};
use crate::planners::Planner;
use crate::{Result, Selection, typed};

const LINEAR_KERNELS: [&str; 8] =
    ["flashinfer_deepgemm", "deepgemm", "cutlass", "b12x", "marlin", "humming", "triton", "torch"];
const WEIGHT_ONLY: [&str; 2] = ["marlin", "humming"];

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SelectKernel {
    /// Required. The kind of layer that needs a kernel.
    kind: Option<Kind>,
    /// `pr` is 0.20.0 as pull requests 40127 and 38822 describe it.
    profile: Profile,
    /// The compute capability, as 10·major + minor. Required.
    sm: Option<u32>,
    /// The type of the activations.
    dtype: Activations,
    /// Linear: the rows of the weight.
    n: u64,
    /// Linear: the columns of the weight.
    k: u64,
    /// Linear: DeepGEMM excludes some models.
    model_type: Option<String>,
    /// Linear: kernels to skip.
    disabled: Vec<String>,
    /// Linear: results must not depend on the batch.
    batch_invariant: bool,
    /// Linear: no weight-only kernel may stand in. Only `vllm-0.35.0` heeds it.
    strict: bool,
    /// Attention: the channels of a head. Required.
    head_size: Option<u64>,
    /// Attention: the type of the cache.
    kv_cache_dtype: Cache,
    /// Attention: the only back end to consider.
    backend: Option<Backend>,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Fp8BlockLinear,
    Attention,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
enum Profile {
    #[serde(rename = "vllm-0.35.0")]
    New,
    #[serde(rename = "vllm-0.20.0")]
    Old,
    #[serde(rename = "pr")]
    Patched,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Activations {
    Bf16,
    F16,
    F32,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Cache {
    Auto,
    Fp8E4m3,
    Fp8E5m2,
    TurboquantK8v4,
    #[serde(rename = "turboquant_4bit_nc")]
    Turboquant4Bit,
    TurboquantK3v4Nc,
    #[serde(rename = "turboquant_3bit_nc")]
    Turboquant3Bit,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum Backend {
    FlashAttn,
    Flashinfer,
    TritonAttn,
    FlexAttention,
    Turboquant,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct ChosenKernel {
    selected: String,
    /// All that accept, best first.
    candidates: Vec<String>,
    /// For a linear kernel: `w8a8` or `w8a16`.
    #[serde(skip_serializing_if = "Option::is_none")]
    mode: Option<&'static str>,
}

impl Default for SelectKernel {
    fn default() -> Self {
        Self {
            kind: None,
            profile: Profile::New,
            sm: None,
            dtype: Activations::Bf16,
            n: 4096,
            k: 4096,
            model_type: None,
            disabled: Vec::new(),
            batch_invariant: false,
            strict: false,
            head_size: None,
            kv_cache_dtype: Cache::Auto,
            backend: None,
        }
    }
}

impl Planner for SelectKernel {
    const NAME: &str = "select_kernel";

    type Answer = ChosenKernel;

    fn answer(&self) -> Result<ChosenKernel> {
        let kind = required("kind", self.kind)?;
        let sm = within("sm", required("sm", self.sm)?, 10..=999)?;
        let selection = match kind {
            Kind::Fp8BlockLinear => self.linear(sm)?,
            Kind::Attention => self.attention(sm)?,
        };
        let selected = selection.selected()?;
        let mode = if WEIGHT_ONLY.contains(&selected) { "w8a16" } else { "w8a8" };
        Ok(ChosenKernel {
            selected: selected.to_owned(),
            candidates: selection.candidates().map(str::to_owned).collect(),
            mode: matches!(kind, Kind::Fp8BlockLinear).then_some(mode),
        })
    }
}

impl SelectKernel {
    fn linear(&self, sm: u32) -> Result<Selection> {
        let n = within("n", self.n, 1..=1 << 32)?;
        let k = within("k", self.k, 1..=1 << 32)?;
        if self.dtype == Activations::F32 {
            return Err(typed::unknown("`dtype` of a linear layer", "f32", ["bf16", "f16"]));
        }
        if let Some(name) =
            self.disabled.iter().find(|name| !LINEAR_KERNELS.contains(&name.as_str()))
        {
            return Err(typed::unknown("kernel in `disabled`", name, LINEAR_KERNELS));
        }
        let is_new = self.profile == Profile::New;
        let major = sm / 10;
        let is_excluded = match self.model_type.as_deref() {
            Some("qwen3_5_text" | "qwen3_5_moe_text") => matches!(major, 10 | 12),
            Some("kolibri1") => major == 12,
            _ => false,
        };
        let deepgemm = [
            (self.dtype == Activations::Bf16, "bf16"),
            (n % 64 == 0 && k % 128 == 0, "n in multiples of 64 and k of 128"),
            (!is_excluded, "another model on this GPU"),
        ];
        let new = (is_new, "vLLM 0.35.0");
        let hopper = (sm == 90, "SM 9.0");
        let stand_in = [(sm >= 75, "SM 7.5"), (!(is_new && self.strict), "`strict` off")];

        let mut order = LINEAR_KERNELS;
        if sm == 90 {
            order.swap(4, 5);
        }
        Ok(order.into_iter().fold(Selection::default(), |selection, name| {
            let own = match name {
                "flashinfer_deepgemm" => [&[hopper][..], &deepgemm].concat(),
                "deepgemm" => {
                    let has_gpu = sm == 90 || major == 10 || (is_new && major == 12);
                    [&[(has_gpu, "SM 9.0, 10.x or, from 0.35.0, 12.x")][..], &deepgemm].concat()
                }
                "cutlass" => vec![(sm >= 90, "SM 9.0 or later")],
                "b12x" => vec![
                    new,
                    (major == 12, "SM 12.x"),
                    (n % 128 == 0 && k % 128 == 0, "n and k in multiples of 128"),
                ],
                "marlin" => {
                    let own = [
                        (is_new || sm < 89, "an SM below 8.9"),
                        (!self.batch_invariant, "`batch_invariant` off"),
                    ];
                    [stand_in, own].concat()
                }
                "humming" => [&[new][..], &stand_in].concat(),
                "triton" => vec![(self.profile != Profile::Patched || sm >= 89, "SM 8.9")],
                _ => vec![new, hopper],
            };
            let enabled =
                (!self.disabled.iter().any(|disabled| disabled == name), "not to be disabled");
            selection.consider(name, &[&[enabled][..], &own].concat())
        }))
    }

    fn attention(&self, sm: u32) -> Result<Selection> {
        use Backend::*;
        let size = within("head_size", required("head_size", self.head_size)?, 1..=1 << 32)?;
        let profile = self.profile;
        let cache = self.kv_cache_dtype;
        let major = sm / 10;
        let is_fp8 = matches!(cache, Cache::Fp8E4m3 | Cache::Fp8E5m2);
        let narrow = (self.dtype != Activations::F32, "16-bit activations");
        let auto_or_fp8 = (cache == Cache::Auto || is_fp8, "a plain or FP8 cache");

        let flash_limit =
            if profile == Profile::Patched || (9..=11).contains(&major) { 512 } else { 256 };
        let flash_takes_fp8 = match (profile, major) {
            (Profile::New, 9) => cache == Cache::Fp8E4m3 && (size <= 256 || size == 512),
            (Profile::New, 10) => cache == Cache::Fp8E4m3 && (size <= 128 || size == 256),
            (_, major) => is_fp8 && major == 9,
        };
        let infer_takes_512 = profile == Profile::New || (profile == Profile::Patched && sm >= 100);
        let infer_least = if profile == Profile::New { 80 } else { 75 };

        let mut order = [FlashAttn, Flashinfer, TritonAttn, FlexAttention, Turboquant];
        if major == 10 {
            order.swap(0, 1);
        }
        let asked =
            order.into_iter().filter(|backend| self.backend.is_none_or(|asked| asked == *backend));
        Ok(asked.fold(Selection::default(), |selection, backend| match backend {
            FlashAttn => selection.consider(
                "FLASH_ATTN",
                &[
                    (sm >= 80, "SM 8.0"),
                    narrow,
                    (
                        size % 8 == 0 && size <= flash_limit,
                        &format!("a head size in multiples of 8 up to {flash_limit}"),
                    ),
                    (cache == Cache::Auto || flash_takes_fp8, "another cache type"),
                ],
            ),
            Flashinfer => selection.consider(
                "FLASHINFER",
                &[
                    (
                        (infer_least..=121).contains(&sm),
                        &format!("an `sm` from {infer_least} to 121"),
                    ),
                    narrow,
                    (
                        matches!(size, 64 | 128 | 256) || (size == 512 && infer_takes_512),
                        "another head size",
                    ),
                    auto_or_fp8,
                ],
            ),
            TritonAttn => selection
                .consider("TRITON_ATTN", &[(size >= 32, "a head size of 32 or more"), auto_or_fp8]),
            FlexAttention => {
                selection.consider("FLEX_ATTENTION", &[(cache == Cache::Auto, "a plain cache")])
            }
            Turboquant => {
                selection.consider("TURBOQUANT", &[narrow, (!auto_or_fp8.0, "a TurboQuant cache")])
            }
        }))
    }
}
