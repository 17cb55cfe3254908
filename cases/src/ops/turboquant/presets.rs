//! What each TurboQuant preset costs in accuracy, on the values of a case.

use anyhow::Result;
use kernproof_reference::turboquant::{KeyFormat, Preset, Slot};
use serde_json::json;

use super::attention::Attention;
use super::key_and_value;
use crate::Case;
use crate::batch::{Lengths, Place};
use crate::ops::designer::Designer;
use crate::random::Random;
use crate::step::Step;

/// The sample is one head of a sequence with these lengths.
const SAMPLE: Lengths = Lengths { q: 64, k: 512 };

type Rows = Vec<Vec<f64>>;

impl Case {
    /// A table, as lines of text. It is empty unless the case has a preset.
    pub fn preset_costs(&self, seed: u64) -> Result<Vec<String>> {
        let common = self.description.common();
        if !common.params.contains_key("preset") || !self.op.starts_with("turboquant") {
            return Ok(Vec::new());
        }
        let cache =
            Step::new("turboquant_attention", &self.description)?.knobs::<Attention>()?.cache;
        let own = cache.slot()?;
        let layer = cache.layer.unmasked();
        let designer = Designer::new(&layer, common, &[SAMPLE], Random::new(seed).named(&self.id));
        let place = |token: usize| Place { sequence: 0, token, head: 0 };
        let query = |token: usize| {
            let mut row = vec![0.0; own.width];
            designer.query(place(token), &mut row);
            row
        };
        let queries: Rows = (0..SAMPLE.q).map(query).collect();
        let (keys, values): (Rows, Rows) = (0..SAMPLE.k)
            .map(|token| key_and_value(&designer, place(token), own.width).into())
            .unzip();
        let exact = attend(&queries, &keys, &values);

        let mut lines = vec![
            format!("relative RMS error of each preset, on {} keys of this design:", SAMPLE.k),
            format!("    {:<28}{:>6}{:>9}{:>9}{:>11}", "", "bytes", "keys", "values", "attention"),
        ];
        let flavours = [(Preset::K8v4, KeyFormat::E4b15)]
            .into_iter()
            .chain(Preset::ALL.map(|preset| (preset, KeyFormat::E4m3)));
        for slot in
            flavours.filter_map(|(preset, format)| Slot::new(Some(preset), format, own.width).ok())
        {
            let (k, v): (Rows, Rows) = keys
                .iter()
                .zip(&values)
                .map(|(key, value)| slot.round_trip(key, value).into())
                .unzip();
            let errors =
                [error(&keys, &k), error(&values, &v), error(&exact, &attend(&queries, &k, &v))];
            let is_own = slot.preset == own.preset
                && (slot.has_codebook() || slot.key_format == own.key_format);
            let flavour = if slot.has_codebook() {
                String::new()
            } else {
                format!(", {}", json!(slot.key_format))
            };
            let name = format!("{}{flavour}", json!(slot.preset)).replace('"', "");
            let [k, v, out] = errors.map(|error| format!("{:.1}%", 100.0 * error));
            lines.push(format!(
                "  {} {name:<28}{:>6}{k:>9}{v:>9}{out:>11}",
                if is_own { '*' } else { ' ' },
                slot.bytes()
            ));
        }
        let largest = KeyFormat::E4b15.largest();
        let clipped = keys.iter().flatten().filter(|x| x.abs() > largest).count() as f64
            / (SAMPLE.k * own.width) as f64;
        lines.push(format!(
            "* is this case. Ampere has e4b15, which clips keys to ±{largest}: {:.1}% of their coordinates here.",
            100.0 * clipped
        ));
        Ok(lines)
    }
}

fn attend(queries: &Rows, keys: &Rows, values: &Rows) -> Rows {
    let row = |query: &Vec<f64>| {
        let score = |key: &Vec<f64>| {
            query.iter().zip(key).map(|(q, k)| q * k).sum::<f64>() / (key.len() as f64).sqrt()
        };
        let scores: Vec<f64> = keys.iter().map(score).collect();
        let top = scores.iter().copied().fold(f64::MIN, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score - top).exp()).collect();
        let total: f64 = weights.iter().sum();
        (0..query.len())
            .map(|at| {
                weights.iter().zip(values).map(|(weight, value)| weight * value[at]).sum::<f64>()
                    / total
            })
            .collect()
    };
    queries.iter().map(row).collect()
}

fn error(exact: &Rows, got: &Rows) -> f64 {
    let pairs = || exact.iter().flatten().zip(got.iter().flatten());
    (pairs().map(|(a, b)| (a - b).powi(2)).sum::<f64>() / pairs().map(|(a, _)| a * a).sum::<f64>())
        .sqrt()
}
