//! The lists by which a checkpoint names some of its modules.

use std::collections::HashSet;

use anyhow::{Result, anyhow};
use regex_automata::meta::Regex;
use regex_automata::util::syntax;

/// What may stand before `layers` or `lm_head`, the longest first.
const PREFIXES: [&str; 7] = [
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "model.llm.",
    "backbone.",
    "model.",
    "",
];
/// Engines fuse these modules, and some lists use the engine's name.
const FUSED: [(&str, &[&str]); 4] = [
    ("qkv_proj", &["q_proj", "k_proj", "v_proj"]),
    ("gate_up_proj", &["gate_proj", "up_proj"]),
    ("in_proj_qkvz", &["in_proj_qkv", "in_proj_z"]),
    ("in_proj_ba", &["in_proj_b", "in_proj_a"]),
];

/// What a star means in an entry that does not begin with `re:`.
#[derive(Clone, Copy)]
pub enum Star {
    /// The entry is a regular expression, as in transformers.
    Repeats,
    /// It stands for any text, as in Model Optimizer.
    Wildcard,
}

pub struct Modules {
    /// Entries without a pattern, less their prefix. Real lists have tens of thousands.
    plain: HashSet<String>,
    patterns: Regex,
    /// Some entry may single out experts by their numbers.
    pub numbers_experts: bool,
}

impl Modules {
    pub fn new(entries: &[String], star: Star) -> Result<Self> {
        let (mut plain, mut patterns) = (HashSet::new(), Vec::new());
        for entry in entries {
            let is_glob = matches!(star, Star::Wildcard) || entry.starts_with('*');
            if let Some(pattern) = entry.strip_prefix("re:") {
                patterns.push(format!("^(?:{pattern})"));
            } else if !entry.contains(['*', '?', '+', '[', '(', '\\', '^', '$', '|']) {
                plain.extend(plain_names(entry));
            } else {
                let glob = || entry.replace('.', r"\.").replace('*', ".*").replace('?', ".");
                let pattern = if is_glob { glob() } else { entry.clone() };
                patterns.push(format!(r"^(?:{pattern})(?:\.|$)"));
            }
        }
        let mut builder = Regex::builder();
        builder.syntax(syntax::Config::new().unicode(false).utf8(false));
        builder.configure(Regex::config().utf8_empty(false));
        let compiled = builder.build_many(&patterns).map_err(|error| match error.pattern() {
            Some(at) => anyhow!("the pattern {:?} is not understood", patterns[at.as_usize()]),
            None => anyhow!("its patterns of modules are too many or too long"),
        })?;
        // The digit of a matrix such as `w1` is no expert's number.
        let has_number = |entry: &String| {
            let rest = entry.split_once("experts").and_then(|(_, rest)| rest.split('w').next());
            rest.is_some_and(|rest| rest.contains(|c: char| c.is_ascii_digit()))
        };
        Ok(Self { plain, patterns: compiled, numbers_experts: entries.iter().any(has_number) })
    }

    /// `name` has no prefix, as in `layers.3.mlp.up_proj`. A plain entry may be any run of its parts.
    pub fn contains(&self, name: &str) -> bool {
        let dots = || name.match_indices('.').map(|(at, _)| at);
        let is_plain = std::iter::once(0).chain(dots().map(|at| at + 1)).any(|start| {
            let mut ends = dots().chain([name.len()]).filter(|end| *end > start);
            ends.any(|end| self.plain.contains(&name[start..end]))
        });
        let matches = |prefix: &&str| self.patterns.is_match(&format!("{prefix}{name}"));
        is_plain || (self.patterns.pattern_len() > 0 && PREFIXES.iter().any(matches))
    }
}

fn plain_names(entry: &str) -> Vec<String> {
    let name = PREFIXES.iter().find_map(|prefix| entry.strip_prefix(prefix)).unwrap_or(entry);
    let name = name.trim_end_matches(".weight").trim_matches('.');
    let mut names = vec![name.to_owned()];
    for (fused, parts) in FUSED {
        let Some(start) = name.strip_suffix(fused) else { continue };
        names.extend(parts.iter().map(|part| format!("{start}{part}")));
    }
    names
}

/// Turns a module's name in transformers into that in the original checkpoints of a model type.
pub fn original_name(model_type: &str, name: &str) -> String {
    const NUMBERED: [(&str, &str); 3] =
        [("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")];
    let changes: &[&[(&str, &str)]] = match model_type {
        "mixtral" => &[&[(".mlp.", ".block_sparse_moe.")], &NUMBERED],
        "gemma4" => &[&[(".experts", ".moe.experts")]],
        "glm5_next" => &[&[(".forget_gate.", ".")]],
        "deepseek_v4" => &[
            &[
                (".self_attn.", ".attn."),
                (".mlp.", ".ffn."),
                ("compressor.indexer", "indexer"),
                ("lm_head", "head"),
            ],
            &[
                ("q_a_proj", "wq_a"),
                ("q_b_proj", "wq_b"),
                ("kv_proj", "wkv"),
                ("o_a_proj", "wo_a"),
                ("o_b_proj", "wo_b"),
            ],
            &NUMBERED,
        ],
        "inkling" => &[
            &[
                (".self_attn.", ".attn."),
                ("q_proj", "wq_du"),
                ("k_proj", "wk_dv"),
                ("v_proj", "wv_dv"),
            ],
            &[("r_proj", "wr_du"), ("o_proj", "wo_ud"), ("lm_head", "unembed")],
            &[
                ("mlp.gate_proj", "mlp.w13_dn"),
                ("mlp.up_proj", "mlp.w13_dn"),
                ("mlp.down_proj", "mlp.w2_md"),
            ],
        ],
        _ => &[],
    };
    changes.concat().iter().fold(name.to_owned(), |name, (ours, theirs)| name.replace(ours, theirs))
}
