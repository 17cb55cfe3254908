//! Gathers failures by cause, so that a hundred with one cause are shown as one.

use super::{Record, Status};
use kernproof_judge::Cause;

#[derive(Default)]
pub struct Groups(Vec<Group>);

struct Group {
    /// What the failures look like, for those without a known cause.
    symptom: String,
    /// The causes that explain every member.
    causes: Vec<Cause>,
    ids: Vec<String>,
}

/// What a reader is told of one group.
pub struct Gathered {
    pub count: usize,
    pub what: String,
    /// The segments that all of its ids have.
    pub shared: String,
    pub first: String,
}

impl Groups {
    /// Returns whether the failure is the first of its kind.
    pub fn add(&mut self, record: &Record) -> bool {
        let causes = &record.diagnosis.causes;
        let symptom = symptom(record);
        let explains = |cause: &Cause| causes.iter().any(|own| own.name == cause.name);
        let joined = self.0.iter_mut().find(|group| match causes.is_empty() {
            true => group.causes.is_empty() && group.symptom == symptom,
            false => group.causes.iter().any(explains),
        });
        let Some(group) = joined else {
            self.0.push(Group { symptom, causes: causes.clone(), ids: vec![record.id.clone()] });
            return true;
        };
        group.causes.retain(explains);
        group.ids.push(record.id.clone());
        false
    }

    /// A few lines for each group, the largest first. Nothing if every failure was shown in full.
    pub fn summary(self) -> Vec<String> {
        if self.0.iter().all(|group| group.ids.len() == 1) {
            return Vec::new();
        }
        let mut lines = vec!["\nfailures by cause (--verbose shows each):".to_owned()];
        for Gathered { count, what, shared, first } in self.gathered() {
            lines.push(format!("{count:>5} x {what}"));
            if !shared.is_empty() {
                lines.push(format!("        all have: {shared}"));
            }
            lines.push(format!("        first: {first}"));
        }
        lines
    }

    /// Each group, the largest first.
    pub fn gathered(mut self) -> Vec<Gathered> {
        self.0.sort_by_key(|group| std::cmp::Reverse(group.ids.len()));
        let gather = |Group { symptom, causes, ids }| {
            let what = causes
                .first()
                .map_or(symptom, |cause| format!("{}: {}", cause.name, cause.explanation));
            let everywhere =
                |segment: &&str| ids.iter().all(|id| id.split('/').any(|other| other == *segment));
            let shared = ids[0].split('/').skip(1).filter(everywhere).filter(|_| ids.len() > 2);
            let shared = Vec::from_iter(shared).join(", ");
            Gathered { count: ids.len(), what, shared, first: ids[0].clone() }
        };
        self.0.into_iter().map(gather).collect()
    }
}

/// The kind of failure, without the numbers that vary from case to case.
pub(super) fn symptom(record: &Record) -> String {
    let op = record.failed_step.as_ref().unwrap_or(&record.op);
    let reason = record.reason.as_deref();
    if let Some(known) = &record.known {
        return format!("{op}: {}: {known}", record.status);
    }
    if let Some(output) = record.outputs.iter().find(|output| output.fails()) {
        let how = if output.broken.is_some() {
            "breaks its rule"
        } else if output.not_finite > 0 {
            "holds NaN or infinity"
        } else {
            "is off, with no known cause"
        };
        return format!("{op}: `{}` {how}", output.name);
    }
    let line = reason.and_then(|reason| reason.lines().next()).unwrap_or_default();
    let words = line.split(' ').map(|word| {
        let is_number =
            word.trim_matches(|c: char| c.is_ascii_punctuation()).parse::<f64>().is_ok();
        if is_number && record.status != Status::Timeout { "#" } else { word }
    });
    format!("{op}: {}", words.take(24).collect::<Vec<_>>().join(" "))
}
