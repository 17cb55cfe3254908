//! Gathers failures by cause, so that a hundred with one cause are shown as one.

use std::cmp::{Ordering, Reverse};

use kernproof_judge::Cause;

use super::harm::{Harm, excess, holds_nan};
use super::{Record, Status};

#[derive(Default)]
pub struct Groups(Vec<Group>);

struct Group {
    /// What the failures look like, for those without a known cause.
    symptom: String,
    /// The causes that explain every member.
    causes: Vec<Cause>,
    ids: Vec<String>,
}

/// The failures of one cause.
pub struct Gathered<'a> {
    pub what: String,
    /// The segments that all of its ids have.
    pub shared: String,
    /// The worst comes first.
    pub records: Vec<&'a Record>,
}

/// The failures of one back end, in the order in which a reader should meet them.
pub struct Failures<'a> {
    pub faults: Vec<Gathered<'a>>,
    /// Those that are only arithmetic which was measured, but not declared.
    pub arithmetic: Vec<Gathered<'a>>,
    pub known: Vec<Gathered<'a>>,
}

impl Groups {
    /// Returns whether the failure is the first of its kind.
    pub fn add(&mut self, record: &Record) -> bool {
        let before = self.0.len();
        self.join(record) == before
    }

    /// Returns the number of the group that took the failure.
    fn join(&mut self, record: &Record) -> usize {
        // A known failure goes by the reason that its entry gives.
        let causes = if record.known.is_some() { &[][..] } else { &record.diagnosis.causes };
        let symptom = symptom(record);
        let explains = |cause: &Cause| causes.iter().any(|own| own.name == cause.name);
        let joined = self.0.iter().position(|group| match causes.is_empty() {
            true => group.causes.is_empty() && group.symptom == symptom,
            false => group.causes.iter().any(explains),
        });
        let at = joined.unwrap_or_else(|| {
            self.0.push(Group { symptom, causes: causes.to_vec(), ids: Vec::new() });
            self.0.len() - 1
        });
        self.0[at].causes.retain(explains);
        self.0[at].ids.push(record.id.clone());
        at
    }

    /// A few lines for each group, the largest first. Nothing if every failure was shown in full.
    pub fn summary(mut self) -> Vec<String> {
        if self.0.iter().all(|group| group.ids.len() == 1) {
            return Vec::new();
        }
        self.0.sort_by_key(|group| Reverse(group.ids.len()));
        let mut lines = vec!["\nfailures by cause:".to_owned()];
        for group in &self.0 {
            lines.push(format!("{:>5} x {}", group.ids.len(), group.what()));
            let shared = group.shared();
            lines.extend((!shared.is_empty()).then(|| format!("        all have: {shared}")));
            lines.push(format!("        first: {}", group.ids[0]));
        }
        lines
    }
}

impl Group {
    fn what(&self) -> String {
        let named = |cause: &Cause| format!("{}: {}", cause.name, cause.explanation);
        self.causes.first().map_or_else(|| self.symptom.clone(), named)
    }

    fn shared(&self) -> String {
        let ids = &self.ids;
        let everywhere =
            |segment: &&str| ids.iter().all(|id| id.split('/').any(|other| other == *segment));
        // Nearly every case of the sweep is `normal`, so that segment alone is no clue.
        match Vec::from_iter(ids[0].split('/').skip(1).filter(everywhere)).join(", ") {
            shared if ids.len() > 2 && shared != "normal" => shared,
            _ => String::new(),
        }
    }
}

impl<'a> Failures<'a> {
    pub fn of(records: impl IntoIterator<Item = &'a Record>) -> Self {
        let is_failed =
            |record: &&Record| !matches!(record.status, Status::Pass | Status::Unsupported);
        let mut failed = Vec::from_iter(records.into_iter().filter(is_failed));
        failed.sort_by(|a, b| worse_first(a, b));
        let gather = |is_wanted: fn(Harm) -> bool| {
            gather(failed.iter().copied().filter(|record| is_wanted(Harm::of(record))))
        };
        Self {
            faults: gather(|harm| harm < Harm::Arithmetic),
            arithmetic: gather(|harm| harm == Harm::Arithmetic),
            known: gather(|harm| harm == Harm::Known),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Gathered<'a>> {
        self.faults.iter().chain(&self.arithmetic).chain(&self.known)
    }
}

impl<'a> Gathered<'a> {
    pub fn worst(&self) -> &'a Record {
        self.records[0]
    }

    pub fn harm(&self) -> String {
        Harm::describe(self.worst())
    }
}

/// The number of cases in these groups.
pub fn cases_in(groups: &[Gathered]) -> usize {
    groups.iter().map(|group| group.records.len()).sum()
}

/// Groups come in the order of their first records.
fn gather<'a>(records: impl Iterator<Item = &'a Record>) -> Vec<Gathered<'a>> {
    let mut groups = Groups::default();
    let mut members = Vec::new();
    for record in records {
        let at = groups.join(record);
        members.resize(groups.0.len(), Vec::new());
        members[at].push(record);
    }
    let gathered = |(group, records): (&Group, _)| Gathered {
        what: group.what(),
        shared: group.shared(),
        records,
    };
    groups.0.iter().zip(members).map(gathered).collect()
}

/// At equal harm, a listed case comes before one of the sweep, since it is more like a served call.
/// The id settles ties, so that the order in which the cases ran does not show.
fn worse_first(a: &Record, b: &Record) -> Ordering {
    let kind = |record: &Record| (Harm::of(record), record.sweep);
    let size = |record| excess(record).unwrap_or_default();
    (kind(a).cmp(&kind(b)))
        .then_with(|| size(b).total_cmp(&size(a)))
        .then_with(|| (a.id.len(), &a.id, a.seed).cmp(&(b.id.len(), &b.id, b.seed)))
}

/// The kind of failure, without the numbers that vary from case to case.
pub(super) fn symptom(record: &Record) -> String {
    let op = record.failed_step.as_ref().unwrap_or(&record.op);
    let reason = record.reason.as_deref();
    if let Some(known) = &record.known {
        return match record.status {
            Status::KnownFailure => format!("{op}: {known}"),
            status => format!("{op}: {status}: {known}"),
        };
    }
    if let Some(output) = record.outputs.iter().find(|output| output.fails()) {
        let how = match holds_nan(output) {
            true => "holds NaN or infinity",
            false => "is wrong, with no known cause",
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
