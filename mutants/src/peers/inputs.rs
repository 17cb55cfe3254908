//! Random inputs of the kind that a peer's tests use.

use std::collections::BTreeMap;

use kernproof_cases::Instance;
use serde::Deserialize;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Draw {
    /// With this standard deviation.
    Normal(f64),
    Uniform(f64, f64),
}

/// Every element of the named inputs is drawn anew, the unused slots of a cache included.
pub fn refill(instance: &mut Instance, fill: &BTreeMap<String, Draw>, seed: u64) {
    let views = instance.calls.iter().flat_map(|call| &call.inputs);
    for (view, draw) in views.filter_map(|(name, view)| Some((view, fill.get(name)?))) {
        instance.memory.write_rows(view, view.rows(), |row, values: &mut [f64]| {
            let mut random =
                fastrand::Rng::with_seed(seed << 56 ^ (view.buffer as u64) << 40 ^ row as u64)
                    .fork();
            let largest = view.dtype.largest();
            values.fill_with(|| match *draw {
                Draw::Uniform(low, high) => low + (high - low) * random.f64(),
                Draw::Normal(deviation) => {
                    let radius = (-2.0 * (1.0 - random.f64()).ln()).sqrt();
                    (deviation * radius * (std::f64::consts::TAU * random.f64()).cos())
                        .clamp(-largest, largest)
                }
            });
            row
        });
    }
}
