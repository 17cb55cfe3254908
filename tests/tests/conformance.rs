//! Each smoke case as a test, on the best back end present or on `KERNPROOF_BACKEND`.

use std::sync::LazyLock;

use kernproof_tests::{Run, kernproof};
use libtest_mimic::{Arguments, Completion, Trial};

/// The best one is looked for only once, since that takes longer than most cases.
static BACKEND: LazyLock<String> = LazyLock::new(|| {
    std::env::var("KERNPROOF_BACKEND").unwrap_or_else(|_| {
        let run = kernproof!("run", "cast/bf16/encode/edges").report();
        let name = run.records.first().and_then(|record| record["backend"].as_str());
        name.unwrap_or_else(|| panic!("{}", run.stderr)).to_owned()
    })
});

fn main() {
    let listing = kernproof!("list").finish().expect(0, &[]);
    let trials = listing.stdout.lines().map(str::to_owned).map(|id| {
        Trial::ignorable_test(id.clone(), move || {
            let run = kernproof!("run", id, "--backend", *BACKEND).report();
            match run.statuses()[..] {
                ["pass"] => Ok(Completion::Completed),
                ["unsupported"] => {
                    Ok(Completion::ignored_with(run.records[0]["reason"].to_string()))
                }
                _ => Err((run.stdout + &run.stderr).into()),
            }
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
