//! JUnit XML: a suite for each back end, and a test for each case.

use std::time::Duration;

use anyhow::Result;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use crate::report::summary::Standing;
use crate::report::{BackEnd, Record, Status, Summary, printable};

/// A CI system sums the times, so a damaged report must not make them overflow.
const MAX_SECONDS: f64 = 1e9;

pub fn render(summary: &Summary, records: &[Record]) -> Result<String> {
    let mut report = Report::new(printable(&summary.title()));
    for backend in &summary.backends {
        let mut suite = TestSuite::new(printable(&backend.name));
        for (label, value) in summary.facts().into_iter().chain(backend.facts()) {
            suite.add_property((label, printable(&value).as_str()));
        }
        for (label, text) in backend.conditions.lines() {
            suite.add_property((label, printable(&text).as_str()));
        }
        for op in backend.operations.keys() {
            let caught = backend.conditions.error_caught(op);
            if !caught.is_empty() {
                let label = printable(&format!("error caught in {op}"));
                suite.add_property((label.as_str(), caught.as_str()));
            }
        }
        suite.add_test_cases(backend.own(records).map(test_case));
        report.add_test_suite(suite);
        report.add_test_suites(kernels(summary, backend, records));
    }
    // Otherwise a run that was stopped early would show as green.
    if !summary.finished {
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
        status.set_message(printable(&summary.caveats(records).join("\n")));
        let mut suite = TestSuite::new("kernproof");
        suite.add_test_case(TestCase::new("the run finished", status));
        report.add_test_suite(suite);
    }
    Ok(report.to_string()?)
}

/// A test for each kernel of the model. One that is not covered is a skip.
fn kernels(summary: &Summary, backend: &BackEnd, records: &[Record]) -> Option<TestSuite> {
    let model = summary.model.as_ref()?;
    let mut suite =
        TestSuite::new(printable(&format!("{}: kernels of {}", backend.name, model.title())));
    for one in &model.kernels {
        // A known failure does not fail a run, so it must not fail this test.
        let has_cases = |record: &&Record| {
            one.kernel
                .cases
                .as_ref()
                .is_some_and(|cases| record.id.starts_with(&format!("{cases}/")))
        };
        let fails =
            || backend.own(records).filter(has_cases).any(|record| record.status.is_failure());
        let mut status = match one.on(backend) {
            Standing::Qualified => TestCaseStatus::success(),
            Standing::Failed if fails() => TestCaseStatus::non_success(NonSuccessKind::Failure),
            Standing::Failed | Standing::NotCovered => TestCaseStatus::skipped(),
        };
        status.set_message(summary.word(one.on(backend)));
        let name = format!(
            "{} ({}): {}",
            one.kernel.name,
            one.kernel.layers_in_short(),
            one.kernel.details()
        );
        let mut case = TestCase::new(printable(&name), status);
        case.set_classname(printable(&format!("{}.kernels", backend.name)));
        suite.add_test_case(case);
    }
    Some(suite)
}

fn test_case(record: &Record) -> TestCase {
    let mut status = match record.status {
        Status::Pass => TestCaseStatus::success(),
        Status::Wrong | Status::UnexpectedPass => {
            TestCaseStatus::non_success(NonSuccessKind::Failure)
        }
        Status::Crash | Status::Timeout => TestCaseStatus::non_success(NonSuccessKind::Error),
        Status::Unsupported | Status::KnownFailure => TestCaseStatus::skipped(),
    };
    let why = record.known.as_deref().or(record.reason.as_deref()).unwrap_or_default();
    let message = format!("{}: {}", record.status, why.lines().next().unwrap_or_default());
    status.set_type(record.status.to_string()).set_message(printable(&message));
    status.set_description(printable(&record.describe()));

    let mut case = TestCase::new(printable(&record.title()), status);
    case.set_classname(printable(&format!("{}.{}", record.backend_name(), record.op)));
    if record.loose.is_some() {
        case.set_system_out(printable(&record.describe()));
    }
    case.set_time(Duration::from_secs_f64(record.seconds.clamp(0.0, MAX_SECONDS)));
    case
}
