//! What a back end's verdicts rest on and what they leave out: its declarations, the outputs and
//! features that were not judged, and how small an error the cases would have caught.

use std::collections::BTreeMap;

use kernproof_judge::{LOOSE_ABOVE, percent};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::arithmetic::{self, Undeclared};
use super::print::counted;
use super::{Loose, Record, Status};

/// A longer list of operations is cut short in a line of text.
const MOST_NAMED: usize = 4;

/// The conditions of each operation.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Conditions(BTreeMap<String, OfOperation>);

/// Each key, with every value that it had in some case.
type Values = BTreeMap<String, Vec<Value>>;
/// Each name, with its number of cases.
type Counts = BTreeMap<String, usize>;

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
struct OfOperation {
    /// Each key of the declared precision, with every value that it had.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    declared: Values,
    /// The same for cases that were judged under the arithmetic that the probes found.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    measured: Values,
    /// Each key that was declared weaker than any probe found it, with what they found.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    overdeclared: Values,
    #[serde(skip_serializing_if = "Option::is_none")]
    undeclared: Option<Undeclared>,
    /// The parameters that replaced those of the cases.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    fixed: Values,
    /// Each optional output that the kernel did not return, with its number of cases.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    not_returned: Counts,
    /// Each feature that the adapter handled in the kernel's place, with its number of cases.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    not_tested: Counts,
    /// How many passes the declared precision made too loose to count toward "qualified".
    loose: usize,
    /// How many passes are too loose for any kernel.
    always_loose: usize,
    /// The smallest relative error of the main output that a passing case would have caught.
    #[serde(skip_serializing_if = "Option::is_none")]
    detectable_error: Option<Spread>,
    #[serde(skip_serializing_if = "Option::is_none")]
    batch_invariance: Option<BatchInvariance>,
}

/// Whether a request's bits depend on the rest of its batch.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
struct BatchInvariance {
    compared: usize,
    changed: usize,
    /// The case with the shortest id in which they changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    example: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
struct Spread {
    best: f64,
    median: f64,
    worst: f64,
}

impl Conditions {
    pub fn of<'a>(records: impl IntoIterator<Item = &'a Record>) -> Self {
        let mut all: BTreeMap<String, OfOperation> = BTreeMap::new();
        let mut errors: BTreeMap<&String, Vec<f64>> = BTreeMap::new();
        let mut probed: BTreeMap<&String, Vec<&Record>> = BTreeMap::new();
        for record in records.into_iter().filter(|record| record.status != Status::Unsupported) {
            for (op, precision) in record.precisions() {
                if let Ok(Value::Object(keys)) = serde_json::to_value(precision) {
                    let own = all.entry(op.clone()).or_default();
                    let is_declared = record.precision_source.is_declared();
                    add_values(
                        if is_declared { &mut own.declared } else { &mut own.measured },
                        &keys,
                    );
                }
            }
            if let Some(last) = record.outputs.last().filter(|_| !record.measured.is_empty()) {
                probed.entry(&last.op).or_default().push(record);
            }
            let own = all.entry(record.op.clone()).or_default();
            add_values(&mut own.fixed, &record.fixed);
            add_counts(&mut own.not_returned, &record.not_returned);
            add_counts(&mut own.not_tested, &record.not_tested);
            if let Some(is_invariant) = record.batch_invariant {
                own.batch_invariance.get_or_insert_default().add(record, is_invariant);
            }
            // Many cases of the sweep are there for a crash or a NaN, and are loose on purpose.
            if record.status == Status::Pass && !record.sweep {
                own.loose += usize::from(record.loose == Some(Loose::Declaration));
                own.always_loose += usize::from(record.loose == Some(Loose::Case));
                errors.entry(&record.op).or_default().extend(record.detectable_error());
            }
        }
        for (op, errors) in errors {
            all.entry(op.clone()).or_default().detectable_error = Spread::of(errors);
        }
        for (op, records) in probed {
            let own = all.entry(op.clone()).or_default();
            own.undeclared = Undeclared::of(&records);
            add_values(&mut own.overdeclared, &arithmetic::overdeclared(&records));
        }
        Self(all)
    }

    /// The median and the worst of an operation's detectable errors, as text. It is empty if the
    /// operation's main output must be exact, or no case passed.
    pub fn error_caught(&self, op: &str) -> String {
        let Some(spread) = self.0.get(op).and_then(|own| own.detectable_error) else {
            return String::new();
        };
        let median = percent(spread.median);
        match percent(spread.worst) {
            worst if worst == median => median,
            worst => format!("{median}, at worst {worst}"),
        }
    }

    /// For each operation that fails by undeclared arithmetic, what it is and how to accept it.
    pub fn arithmetic(&self) -> Vec<String> {
        self.0.iter().filter_map(|(op, own)| Some(own.undeclared.as_ref()?.paragraph(op))).collect()
    }

    /// A few lines for a reader, each with its label.
    pub fn lines(&self) -> Vec<(&'static str, String)> {
        let arithmetic = self.arithmetic().into_iter().map(|text| ("coarse arithmetic", text));
        arithmetic.chain(self.terms()).collect()
    }

    /// What the verdicts rest on and leave out, each with its label. Operations that are alike share
    /// a line.
    pub fn terms(&self) -> Vec<(&'static str, String)> {
        let mut lines = Vec::new();
        let mut add = |label, texts: Vec<String>| {
            lines.extend(texts.into_iter().map(|text| (label, text)));
        };
        add("declared", self.shared_values(|own| &own.declared));
        add(
            "declared weaker than measured",
            self.shared_values(|own| &own.overdeclared)
                .iter()
                .map(|found| format!("probes found {found}"))
                .collect(),
        );
        add("measured", self.shared_values(|own| &own.measured));
        add("fixed", self.shared_values(|own| &own.fixed));
        for (name, cases) in self.cases_by_name(|own| own.not_returned.clone()) {
            add(
                "not judged",
                vec![format!("`{name}`, which the kernel did not return, in {cases}")],
            );
        }
        for (name, cases) in self.cases_by_name(|own| own.not_tested.clone()) {
            add(
                "not tested",
                vec![format!("{name}, which the adapter did for the kernel, in {cases}")],
            );
        }
        let error = percent(LOOSE_ABOVE);
        for (_, cases) in self.cases_by_name(|own| [(String::new(), own.loose)].into()) {
            let text = format!(
                "{cases} would pass with an error of {error} under this declaration, which keeps a geometry from being qualified"
            );
            add("too loose", vec![text]);
        }
        for (_, cases) in self.cases_by_name(|own| [(String::new(), own.always_loose)].into()) {
            let text = format!(
                "{cases} would pass with an error of {error} even with no declaration, so such a pass counts neither for nor against the kernel"
            );
            add("too loose", vec![text]);
        }
        let compared =
            self.0.iter().filter_map(|(op, own)| Some((op, own.batch_invariance.as_ref()?)));
        let (same, changed): (Vec<_>, Vec<_>) = compared.partition(|(_, own)| own.changed == 0);
        let cases: usize = same.iter().map(|(_, own)| own.compared).sum();
        let same = Vec::from_iter(same.iter().map(|(op, _)| op.as_str())).join(", ");
        add(
            "batch-invariant",
            Vec::from_iter((cases > 0).then(|| format!("{same}, in {cases} cases"))),
        );
        add("not batch-invariant", changed.iter().map(|(op, own)| own.describe(op)).collect());
        lines
    }

    /// One text for each set of values, followed by the operations that have it.
    fn shared_values(&self, values: fn(&OfOperation) -> &Values) -> Vec<String> {
        let mut operations: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for (op, own) in self.0.iter().filter(|(_, own)| !values(own).is_empty()) {
            let keys = values(own).iter().map(|(key, values)| {
                format!("{key} = {}", Vec::from_iter(values.iter().map(show)).join(" or "))
            });
            operations.entry(Vec::from_iter(keys).join(", ")).or_default().push(op);
        }
        operations.iter().map(|(text, ops)| format!("{text} ({})", list(ops))).collect()
    }

    /// Each name that has cases, with a text such as "12 cases of attention".
    fn cases_by_name(&self, counts: fn(&OfOperation) -> Counts) -> Vec<(String, String)> {
        let mut totals: BTreeMap<String, (usize, Vec<&str>)> = BTreeMap::new();
        for (op, own) in &self.0 {
            for (name, count) in counts(own).into_iter().filter(|(_, count)| *count > 0) {
                let (total, ops) = totals.entry(name).or_default();
                *total += count;
                ops.push(op);
            }
        }
        let describe = |(name, (total, ops)): (String, (usize, Vec<&str>))| {
            (name, format!("{} of {}", counted(total, "case"), list(&ops)))
        };
        totals.into_iter().map(describe).collect()
    }
}

impl BatchInvariance {
    fn add(&mut self, record: &Record, is_invariant: bool) {
        self.compared += 1;
        if !is_invariant {
            self.changed += 1;
            let ids = self.example.take().into_iter().chain([record.id.clone()]);
            self.example = ids.min_by_key(|id| (id.len(), id.clone()));
        }
    }

    fn describe(&self, op: &str) -> String {
        let Self { compared, changed, example } = self;
        let example = example.as_deref().unwrap_or_default();
        format!(
            "{op}: a request gives other bits alone than in its batch, in {changed} of {compared} cases, such as {example}"
        )
    }
}

impl Spread {
    fn of(mut errors: Vec<f64>) -> Option<Self> {
        errors.sort_by(f64::total_cmp);
        let best = *errors.first()?;
        Some(Self { best, median: errors[errors.len() / 2], worst: *errors.last()? })
    }
}

/// The values stay sorted, so that the order of the cases does not show.
fn add_values<'a>(all: &mut Values, new: impl IntoIterator<Item = (&'a String, &'a Value)>) {
    for (key, value) in new {
        let values = all.entry(key.clone()).or_default();
        if !values.contains(value) {
            values.push(value.clone());
            values.sort_by_cached_key(Value::to_string);
        }
    }
}

fn add_counts<'a>(all: &mut Counts, names: impl IntoIterator<Item = &'a String>) {
    for name in names {
        *all.entry(name.clone()).or_default() += 1;
    }
}

/// A name is shown without quotes, and a small power of two by its exponent.
fn show(value: &Value) -> String {
    match (value.as_str(), value.as_f64().map(f64::log2)) {
        (Some(name), _) => name.to_owned(),
        (_, Some(exponent)) if exponent <= -4.0 && exponent.fract() == 0.0 => {
            format!("2^{exponent}")
        }
        _ => value.to_string(),
    }
}

pub fn list(operations: &[&str]) -> String {
    match operations.len() {
        ..=MOST_NAMED => operations.join(", "),
        count => {
            let named = MOST_NAMED - 1;
            format!("{} and {} more", operations[..named].join(", "), count - named)
        }
    }
}
