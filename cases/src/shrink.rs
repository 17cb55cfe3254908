//! Simpler relatives of a case, for finding the smallest one that still fails.

use anyhow::Result;
use serde_json::Value;

use crate::Case;
use crate::settings::{Lengths, Sequences, Settings};

impl Case {
    /// The same settings under the id that [`Self::to_suite`] gives them. The id seeds the values.
    pub fn renamed_for_shrinking(&self) -> Self {
        let id = format!("{}/shrunk/shrunk/shrunk", self.op);
        Self { id, line: 0, built_in: false, ..self.clone() }
    }

    /// Cases that are smaller or plainer in one respect, the largest steps first.
    pub fn simpler(&self) -> Vec<Self> {
        let shorter = |runs: usize| Settings {
            then: self.settings.then[..runs].to_vec(),
            ..self.settings.clone()
        };
        let mut found = Vec::from_iter((0..self.settings.then.len()).map(shorter));
        found.extend(self.variants().into_iter().skip(1).map(|run| run.settings));
        found.extend(batches(&self.settings));
        found.extend(plainer(&self.settings));
        found.extend(narrower(&self.settings));
        found.retain(|settings| *settings != self.settings && settings.validate(self.op).is_ok());
        found.into_iter().map(|settings| self.changed(settings)).collect()
    }

    /// The settings that differ from the defaults, as a TOML table.
    pub fn settings_table(&self) -> Result<toml::Table> {
        let (defaults, mut settings) =
            (serde_json::to_value(Settings::default())?, self.settings.clone());
        settings.params.retain(|_, value| !value.is_null());
        let Value::Object(mut changed) = serde_json::to_value(settings)? else {
            unreachable!("a struct")
        };
        changed.retain(|key, value| defaults[key] != *value);
        Ok(toml::Table::try_from(changed)?)
    }

    /// A suite file that holds this case under its id, on which its values depend. `None` if
    /// that id is made of the user's segments.
    pub fn to_suite(&self) -> Result<Option<String>> {
        let listed = format!("[[cases]]\nids = [\"{}\"]\n", self.id);
        if self.id != self.renamed_for_shrinking().id {
            return Ok(self.built_in.then(|| format!("version = 1\n\n{listed}")));
        }
        let lines: String = self
            .settings_table()?
            .iter()
            .map(|(key, value)| format!("{key} = {value}\n"))
            .collect();
        Ok(Some(format!(
            "version = 1\n\n[geometry.shrunk]\n{lines}\n[shape.shrunk]\n[input.shrunk]\n\n{listed}"
        )))
    }
}

/// Sizes below `size`, from `least` upward in halving steps.
fn below(size: usize, least: usize) -> impl Iterator<Item = usize> {
    let cuts = std::iter::successors(Some(size.saturating_sub(least)), |cut| Some(cut / 2));
    cuts.take_while(|cut| *cut > 0).map(move |cut| size - cut)
}

fn batches(settings: &Settings) -> Vec<Settings> {
    let all = settings.lengths();
    let mut batches: Vec<Vec<Lengths>> = Vec::new();
    if all.len() > 1 {
        let (front, back) = all.split_at(all.len() / 2);
        batches.extend([front.to_vec(), back.to_vec()]);
        batches.extend((0..all.len().min(16)).map(|at| [&all[..at], &all[at + 1..]].concat()));
    }
    for (at, &Lengths { q, k }) in all.iter().enumerate().take(4) {
        let both = below(q, 1)
            .filter(|less| q - less <= k)
            .map(|less| Lengths { q: less, k: k - (q - less) });
        let fewer_queries = below(q, 1).map(|q| Lengths { q, k });
        let fewer_keys = below(k, q.min(k)).map(|k| Lengths { q, k });
        let replaced = |one: Lengths| [&all[..at], &[one], &all[at + 1..]].concat();
        batches.extend(both.chain(fewer_queries).chain(fewer_keys).map(replaced));
    }
    batches.retain(|batch| batch.iter().any(|lengths| lengths.q > 0));
    let with = |batch: Vec<Lengths>| Settings {
        batch: batch.into_iter().map(Sequences::from).collect(),
        ..settings.clone()
    };
    batches.into_iter().map(with).collect()
}

/// One setting or parameter back at its default.
fn plainer(settings: &Settings) -> Vec<Settings> {
    let Ok(Value::Object(table)) = serde_json::to_value(settings) else { return Vec::new() };
    let resettable =
        table.keys().filter(|key| !["batch", "params", "head_size"].contains(&key.as_str()));
    let reset = resettable.filter_map(|key| {
        let mut table = table.clone();
        table.remove(key);
        Settings::parse(Value::Object(table)).ok()
    });
    let dropped = settings.params.keys().map(|key| {
        let mut settings = settings.clone();
        settings.params.remove(key);
        settings
    });
    reset.chain(dropped).collect()
}

fn narrower(settings: &Settings) -> Vec<Settings> {
    let group = settings.q_heads / settings.kv_heads;
    let heads = |kv_heads: usize, group: usize| Settings {
        kv_heads,
        q_heads: kv_heads * group,
        ..settings.clone()
    };
    let mut found: Vec<Settings> =
        below(settings.kv_heads, 1).map(|fewer| heads(fewer, group)).collect();
    found.extend(below(group, 1).map(|fewer| heads(settings.kv_heads, fewer)));
    let sizes = [16, 32, 64, 128, 256].into_iter().filter(|size| *size < settings.head_size);
    found.extend(sizes.map(|head_size| Settings {
        head_size,
        v_head_size: None,
        ..settings.clone()
    }));
    found.extend(
        below(settings.rel_extent, 1).map(|rel_extent| Settings { rel_extent, ..settings.clone() }),
    );
    found.extend(below(settings.parts, 2).map(|parts| Settings { parts, ..settings.clone() }));
    for key in ["window_left", "window_right"] {
        let window = settings.params.get(key).and_then(Value::as_u64).unwrap_or(0);
        found.extend(below(window as usize, 1).map(|size| {
            let mut settings = settings.clone();
            settings.params.insert(key.to_owned(), size.into());
            settings
        }));
    }
    found
}
