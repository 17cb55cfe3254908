//! Everything that a segment of an id can set. `docs/cases.md` describes each key.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use kernproof_reference::ops::kv_plan::layer::State;
use kernproof_reference::{DType, Operation, Params, typed};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::segment::merge;

/// These parameters come from the settings `page_size`, `head_size` and `kv_heads`.
const SETTINGS_AS_PARAMS: [&str; 3] = ["page_size", "head_size", "num_kv_heads"];
const MAX_WIDTH: usize = 1 << 16;
const MAX_SEQUENCES: usize = 1 << 16;
const MAX_TOKENS: usize = 1 << 24;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub steps: Vec<Step>,
    /// So many times more, every sequence gets one new token and the steps run again.
    pub decode_steps: usize,
    /// The steps are captured in CUDA graphs, then replayed so many times with other lengths.
    pub replays: usize,
    /// The case runs again in the same process for each of these changes, which add up.
    #[schemars(with = "Vec<Settings>")]
    pub then: Vec<Params>,
    /// Another number draws other values.
    pub draw: usize,
    /// The steps are those of a whole sparse layer.
    pub whole_layer: bool,
    /// The steps write and read two attention layers in a pool that they share with `states`.
    pub hybrid: bool,
    /// Each step takes the parameters that its operation has.
    #[schemars(schema_with = "crate::schema::params")]
    pub params: Params,
    /// The parameters are meant to be refused. For an operation without tensors.
    pub refused: bool,

    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub v_head_size: Option<usize>,
    pub rel_extent: usize,
    pub rel_rank: usize,
    pub conv_width: usize,
    pub sinks: Sinks,
    pub alibi: bool,
    pub v_in_k: bool,
    pub index_heads: usize,
    pub index_head_size: usize,
    pub pool_bias: bool,
    pub pool_norm: bool,
    pub rope_pairs: usize,
    pub states: Vec<State>,
    /// The columns and rows of a layer's weights. For experts: the hidden size, and an expert's width.
    pub in_features: usize,
    pub out_features: usize,
    pub bias: bool,
    pub static_scale: bool,
    pub routing: Routing,
    pub expert_map: bool,

    pub batch: Vec<Sequences>,
    pub parts: usize,
    pub stream: Option<usize>,
    pub judged_tokens: Option<usize>,

    pub dtype: DType,
    pub q_dtype: Option<DType>,
    pub kv_dtype: Option<DType>,
    pub indexer_dtype: DType,
    pub index_dtype: DType,
    pub strides: Strides,
    pub page_size: Option<usize>,
    pub page_padding: usize,
    pub shared_prefix: usize,
    /// The first page in use is page 0.
    pub page_zero: bool,
    pub pool_elements_log2: Option<u32>,
    pub unused: Unused,
    /// Keys and relative logits that no query sees count as unused.
    pub evicted: bool,
    /// Every tensor ends at an unmapped page.
    pub fenced: bool,
    pub holes: bool,
    pub lists: Lists,

    pub design: Design,
    pub spread: f64,
    pub depth: f64,
    /// Multiplies V, or the rows of a latent cache.
    pub magnitude: f64,
    /// Multiplies V from key 32 on.
    pub falloff: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub op: String,
    /// For this step alone.
    #[serde(default, skip_serializing_if = "Params::is_empty")]
    pub params: Params,
}

/// `count` sequences; each has `k_step` more keys than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sequences {
    q: usize,
    k: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    k_step: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct Lengths {
    pub q: usize,
    pub k: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Sinks {
    None,
    PerHead,
    PerToken,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Strides {
    Packed,
    Padded,
    PaddedRows,
    Transposed,
    Fused,
    /// No two tensors have the same padding, and every other one is transposed.
    Mixed,
}

/// What lies in memory that a call must not use.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Unused {
    Stale,
    Nan,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Design {
    Normal,
    Sunk,
    Ladder,
    Flat,
    Terraced,
    Edges,
    Tied,
    Close,
    Negative,
    Spikes,
}

/// Which experts the tokens choose.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Routing {
    Random,
    /// Every token takes the last ones.
    Same,
    /// Some ids are -1, and all of some tokens'.
    Dropped,
    /// Only the first and the last eight tokens have experts.
    Ends,
}

/// How the live entries of a list of keys are told from the others.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Lists {
    /// -1 follows them.
    Packed,
    /// -1 stands before, among and after them.
    Gaps,
    /// A length ends them, and what follows looks live.
    Counted,
    /// Other negative entries, entries past the end, repeats, and lengths out of range.
    Wild,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            steps: Vec::new(),
            decode_steps: 0,
            replays: 0,
            then: Vec::new(),
            draw: 0,
            whole_layer: false,
            hybrid: false,
            states: Vec::new(),
            in_features: 128,
            out_features: 128,
            bias: false,
            static_scale: false,
            routing: Routing::Random,
            expert_map: false,
            page_padding: 0,
            refused: false,
            params: Params::new(),
            q_heads: 1,
            kv_heads: 1,
            head_size: 128,
            v_head_size: None,
            rel_extent: 0,
            rel_rank: 16,
            conv_width: 4,
            sinks: Sinks::None,
            alibi: false,
            v_in_k: false,
            index_heads: 64,
            index_head_size: 128,
            pool_bias: false,
            pool_norm: false,
            rope_pairs: 0,
            batch: Vec::new(),
            parts: 2,
            stream: None,
            judged_tokens: None,
            dtype: DType::BF16,
            q_dtype: None,
            kv_dtype: None,
            indexer_dtype: DType::E4M3,
            index_dtype: DType::I32,
            strides: Strides::Packed,
            page_size: None,
            shared_prefix: 0,
            page_zero: false,
            pool_elements_log2: None,
            unused: Unused::Stale,
            evicted: false,
            fenced: false,
            holes: false,
            lists: Lists::Packed,
            design: Design::Normal,
            spread: 1.0,
            depth: 24.0,
            magnitude: 1.0,
            falloff: 1.0,
        }
    }
}

impl Settings {
    /// Checks what can be checked of one segment alone.
    pub fn parse(table: Value) -> Result<Self> {
        let settings: Self = typed::decode(table)?;
        let known = all_params();
        if let Some(key) = settings.params.keys().find(|key| !known.contains_key(*key)) {
            bail!(typed::unknown("parameter", key, known.keys().map(String::as_str)));
        }
        for step in &settings.steps {
            let known = Operation::named(&step.op)?.defaults();
            if let Some(key) = step.params.keys().find(|key| !known.contains_key(*key)) {
                bail!(typed::unknown("parameter", key, known.keys().map(String::as_str)));
            }
        }
        for (key, size, least, most) in [
            ("q_heads", settings.q_heads, 1, MAX_WIDTH),
            ("kv_heads", settings.kv_heads, 1, MAX_WIDTH),
            ("head_size", settings.head_size, 1, MAX_WIDTH),
            ("v_head_size", settings.v_head_size(), 1, MAX_WIDTH),
            ("rel_extent", settings.rel_extent, 0, MAX_WIDTH),
            ("rel_rank", settings.rel_rank, 1, MAX_WIDTH),
            ("conv_width", settings.conv_width, 1, MAX_WIDTH),
            ("parts", settings.parts, 1, MAX_WIDTH),
            ("in_features", settings.in_features, 1, MAX_WIDTH),
            ("out_features", settings.out_features, 1, MAX_WIDTH),
            ("page_size", settings.page_size.unwrap_or(1), 1, MAX_WIDTH),
            ("judged_tokens", settings.judged_tokens.unwrap_or(1), 1, MAX_TOKENS),
            ("pool_elements_log2", settings.pool_elements_log2.unwrap_or(0) as usize, 0, 33),
            ("index_heads", settings.index_heads, 1, MAX_WIDTH),
            ("index_head_size", settings.index_head_size, 1, MAX_WIDTH),
            ("rope_pairs", settings.rope_pairs, 0, MAX_WIDTH),
            ("stream", settings.stream.unwrap_or(1), 1, MAX_TOKENS),
            ("page_padding", settings.page_padding, 0, 1 << 30),
            ("replays", settings.replays, 0, 16),
            ("then", settings.then.len(), 0, 16),
            ("draw", settings.draw, 0, MAX_TOKENS),
            ("steps", settings.steps.len(), 0, 64),
            ("decode_steps", settings.decode_steps, 0, 256),
        ] {
            ensure!(
                (least..=most).contains(&size),
                "`{key}` is {size}; the limits are {least} and {most}"
            );
        }
        let is_index = matches!(settings.index_dtype, DType::I32 | DType::I64);
        ensure!(is_index, "`index_dtype` is {}; expected i32 or i64", settings.index_dtype);
        settings.check_batch()?;
        Ok(settings)
    }

    fn check_batch(&self) -> Result<()> {
        let (mut sequences, mut tokens) = (0.0, 0.0);
        for entry in &self.batch {
            let count = entry.count.unwrap_or(1) as f64;
            let mean_keys = entry.k as f64 + entry.k_step.unwrap_or(0) as f64 * (count - 1.0) / 2.0;
            sequences += count;
            tokens += count * mean_keys.max(entry.q as f64);
        }
        ensure!(
            sequences <= MAX_SEQUENCES as f64 && tokens <= MAX_TOKENS as f64,
            "`batch` has {tokens} tokens in {sequences} sequences, \
             past the limit of {MAX_TOKENS} tokens or {MAX_SEQUENCES} sequences"
        );
        Ok(())
    }

    /// The settings of the first run, and of each one that `then` adds.
    pub fn runs(&self) -> Result<Vec<Self>> {
        let mut runs = vec![Self { then: Vec::new(), ..self.clone() }];
        for change in &self.then {
            ensure!(!change.contains_key("then"), "`then` cannot be nested");
            let mut table = serde_json::to_value(&runs[runs.len() - 1])?;
            merge(&mut table, Value::Object(change.clone()));
            runs.push(Self::parse(table).context("`then`")?);
        }
        Ok(runs)
    }

    /// Checks the settings of a whole case.
    pub fn validate(&self, op: &str) -> Result<()> {
        self.runs()?.iter().try_for_each(|run| run.validate_run(op))
    }

    fn validate_run(&self, op: &str) -> Result<()> {
        let Self { q_heads, kv_heads, .. } = self;
        ensure!(
            q_heads % kv_heads == 0,
            "`q_heads` is {q_heads}, no multiple of `kv_heads` {kv_heads}"
        );
        ensure!(
            self.decode_steps == 0 || self.page_size.is_some(),
            "`decode_steps` needs a `page_size`"
        );
        let sequences: usize = self.batch.iter().map(|entry| entry.count.unwrap_or(1)).sum();
        ensure!(
            sequences * kv_heads <= MAX_TOKENS,
            "{sequences} sequences times `kv_heads` are past the limit of {MAX_TOKENS}"
        );
        ensure!(
            self.decode_steps == 0 || self.replays == 0,
            "`decode_steps` and `replays` exclude each other"
        );
        let ways = [!self.steps.is_empty(), self.whole_layer, self.hybrid]
            .into_iter()
            .filter(|is_set| *is_set);
        ensure!(ways.count() <= 1, "`steps`, `whole_layer` and `hybrid` exclude each other");
        ensure!(self.step_names(op).contains(&op), "`steps` does not include {op}");
        Ok(())
    }

    pub fn v_head_size(&self) -> usize {
        self.v_head_size.unwrap_or(self.head_size)
    }

    pub fn lengths(&self) -> Vec<Lengths> {
        let expand = |&Sequences { q, k, count, k_step }| {
            (0..count.unwrap_or(1)).map(move |at| Lengths { q, k: k + at * k_step.unwrap_or(0) })
        };
        self.batch.iter().flat_map(expand).collect()
    }

    pub fn step_names<'a>(&'a self, op: &'a str) -> Vec<&'a str> {
        if self.whole_layer {
            crate::build::layer_steps(self)
        } else if self.hybrid {
            crate::build::HYBRID_STEPS.into()
        } else if self.steps.is_empty() {
            vec![op]
        } else {
            self.steps.iter().map(|step| step.op.as_str()).collect()
        }
    }

    /// Every setting that is one word or number, with defaults resolved.
    pub fn facts(&self) -> Params {
        let resolved = Self {
            v_head_size: Some(self.v_head_size()),
            q_dtype: self.q_dtype.or(Some(self.dtype)),
            kv_dtype: self.kv_dtype.or(Some(self.dtype)),
            ..self.clone()
        };
        let Ok(Value::Object(mut facts)) = serde_json::to_value(resolved) else {
            unreachable!("a struct")
        };
        facts.retain(|_, value| !value.is_array() && !value.is_object());
        facts
    }

    /// A parameter that is a count, if it is set.
    pub fn count(&self, name: &str) -> Result<Option<usize>> {
        let Some(value) = self.params.get(name).filter(|value| !value.is_null()) else {
            return Ok(None);
        };
        match value.as_u64().map(|count| count as usize) {
            Some(count @ 1..=MAX_TOKENS) => Ok(Some(count)),
            _ => bail!("`{name}` is {value}; the limits are 1 and {MAX_TOKENS}"),
        }
    }

    /// Replaces a parameter, or the setting that stands for it.
    pub fn set(&mut self, name: &str, value: &Value) {
        match (name, value.as_u64().map(|size| size as usize)) {
            ("page_size", size @ Some(_)) => self.page_size = size,
            ("head_size", Some(size)) => self.head_size = size,
            ("num_kv_heads", Some(heads)) => self.kv_heads = heads,
            _ => drop(self.params.insert(name.to_owned(), value.clone())),
        }
    }

    /// The parameters of `op`, typed.
    pub fn of<T: DeserializeOwned>(&self, op: &str) -> Result<T> {
        typed::decode(self.params_of(Operation::named(op)?)).context("parameters")
    }

    pub fn required(&self, name: &str) -> Result<usize> {
        self.count(name)?.with_context(|| format!("parameter `{name}` is missing"))
    }

    pub fn params_of(&self, op: &Operation) -> Params {
        let (mut params, known) = (self.params.clone(), op.defaults());
        let settings = [self.page_size, Some(self.head_size), Some(self.kv_heads)];
        params.extend(
            SETTINGS_AS_PARAMS
                .into_iter()
                .zip(settings)
                .filter_map(|(name, size)| Some((name.to_owned(), size?.into()))),
        );
        if op.name() == "fp8_block_gemm" {
            params.entry("out_dtype").or_insert(self.dtype.to_string().into());
        }
        params.retain(|key, _| known.contains_key(key));
        params
    }
}

impl From<Lengths> for Sequences {
    fn from(Lengths { q, k }: Lengths) -> Self {
        Self { q, k, count: None, k_step: None }
    }
}

/// The parameters of every operation, with their defaults.
pub fn all_params() -> &'static Params {
    static ALL: LazyLock<Params> = LazyLock::new(|| {
        Operation::all()
            .iter()
            .flat_map(Operation::defaults)
            .filter(|(key, _)| !SETTINGS_AS_PARAMS.contains(&key.as_str()))
            .collect()
    });
    &ALL
}
