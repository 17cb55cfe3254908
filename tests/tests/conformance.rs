//! Each smoke case as a test, on the best back end present or on `KERNPROOF_BACKEND`.

use kernproof_tests::{Run, kernproof};
use libtest_mimic::{Arguments, Completion, Trial};

fn main() {
    let listing = kernproof!("list").finish().expect(0, &[]);
    let trials = listing.stdout.lines().map(str::to_owned).map(|id| {
        Trial::ignorable_test(id.clone(), move || {
            let backend =
                std::env::var("KERNPROOF_BACKEND").map(|name| format!("--backend={name}"));
            let run = kernproof!("run", id).args(backend.ok()).report();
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
