//! Sums up what the probes found on the cases of one operation.

use std::collections::BTreeMap;

use kernproof_reference::probe::coarseness;
use kernproof_reference::{Params, Precision};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Record;

/// The failures of one operation that are only measured, undeclared arithmetic.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Undeclared {
    /// The number of cases for each cause, which is given with its explanation.
    causes: BTreeMap<String, usize>,
    /// One declaration under which all those cases pass.
    precision: Params,
    /// The line that declares it, in the back end's language.
    declaration: String,
    /// The id of the first such case.
    first: String,
}

impl Undeclared {
    /// `records` are those of one back end and operation.
    pub fn of(records: &[&Record]) -> Option<Self> {
        let failed = Vec::from_iter(records.iter().filter(|record| record.is_arithmetic()));
        let first = failed.iter().min_by_key(|record| &record.id)?;
        let mut causes = BTreeMap::new();
        for cause in failed.iter().map(|record| &record.diagnosis.causes[0]) {
            *causes.entry(format!("{}: {}", cause.name, cause.explanation)).or_default() += 1;
        }
        let offered =
            failed.iter().filter_map(|record| record.diagnosis.causes[0].passes_with.as_ref());
        let precision = combined(offered, records);
        let declaration = declaration(&precision, first.backend_name());
        Some(Self { causes, precision, declaration, first: first.id.clone() })
    }

    pub fn paragraph(&self, op: &str) -> String {
        let mut lines = vec![format!(
            "{} of the failures of {op} are not faults, but only arithmetic that was not declared.",
            self.causes.values().sum::<usize>()
        )];
        lines.extend(self.causes.iter().map(|(cause, count)| format!("{count:>5} x {cause}")));
        lines.push(format!("        for example: {}", self.first));
        lines.push("    To accept it, run with --precision measured, or declare".to_owned());
        lines.push(format!("        {}", self.declaration));
        lines.join("\n")
    }
}

/// One declaration that allows what each of `precisions` does. It holds for every call, so each of
/// its keys must also allow what was measured on the other records.
pub fn combined<'a>(
    precisions: impl Iterator<Item = &'a Precision>,
    records: &[&Record],
) -> Params {
    let keys = precisions.filter_map(|precision| json!(precision).as_object().cloned());
    let mut all = Params::new();
    for (key, value) in keys.flatten() {
        let measured = records.iter().filter_map(|record| record.measured.get(&key));
        let coarsest = coarsest(measured.chain(all.get(&key)).chain([&value]));
        all.insert(key, coarsest);
    }
    all
}

fn coarsest<'a>(values: impl Iterator<Item = &'a Value>) -> Value {
    values.max_by(|a, b| coarseness(a).total_cmp(&coarseness(b))).cloned().unwrap_or_default()
}

/// The keys that were declared weaker than needed on every record that measured them, each with the
/// coarsest value that was found.
pub fn overdeclared(records: &[&Record]) -> Params {
    let mut found = Params::new();
    for key in records.iter().flat_map(|record| &record.overdeclared) {
        let mut measured = records.iter().filter(|record| record.measured.contains_key(key));
        let values = measured.clone().map(|record| &record.measured[key]);
        if !found.contains_key(key) && measured.all(|record| record.overdeclared.contains(key)) {
            found.insert(key.clone(), coarsest(values));
        }
    }
    found
}

/// The line to paste: a keyword of `@kernproof.kernel`, or a key of a worker's greeting.
pub fn declaration(precision: &Params, backend: &str) -> String {
    let is_python = backend.starts_with("python:");
    let entry = |(key, value): (&String, &Value)| match value {
        Value::Bool(true) if is_python => format!("\"{key}\": True"),
        _ => format!("\"{key}\": {value}"),
    };
    let entries = Vec::from_iter(precision.iter().map(entry)).join(", ");
    if is_python {
        format!("precision={{{entries}}}")
    } else {
        format!("\"precision\": {{{entries}}}")
    }
}
