//! Fits the spaces of the sweep and of the fuzzer to a kernel, so that their cases lie inside what
//! it serves.

use anyhow::{Result, ensure};
use kernproof_cases::{Case, Catalog, Instance, Override, Space, Tag};
use kernproof_gpu::cuda::{self, Target};
use kernproof_gpu::{Unsupported, wgpu};
use kernproof_reference::call::Call;

use crate::report::Status;
use crate::worker::{BackendName, Builtin, Declarations, Outcome, Worker, interrupted};

/// After this number of rows in a row that taught nothing, the rest are taken to be served. Reading
/// a declaration is cheap, while a call may have to compile a kernel.
const DECLARED_PATIENCE: usize = 60;
const CALLED_PATIENCE: usize = 30;
/// Asking about a small space must not cost as much as running it.
const CASES_PER_QUESTION: usize = 8;
/// A worker that dies or hangs has to be started again, so it is soon asked no more.
const MAX_LOST_WORKERS: usize = 3;

/// What decides, before any call, whether an id of a space is run.
pub struct Fitter<'a> {
    pub catalog: &'a Catalog,
    pub overrides: &'a [Override],
    pub skipped_tags: &'a [Tag],
    /// Without a back end, everything counts as served.
    pub declarations: Option<Declarations>,
    pub own_kernels: Option<OwnKernels>,
}

/// A GPU back end of our own. Its launch plans say what it serves, without a GPU or a compiler.
pub enum OwnKernels {
    Cuda(Target),
    Wgpu,
}

impl OwnKernels {
    pub fn of(worker: &Worker) -> Option<Self> {
        match worker.name {
            BackendName::Builtin(Builtin::Wgpu) => Some(Self::Wgpu),
            BackendName::Builtin(Builtin::Cuda) | BackendName::Emulated(_) => {
                Some(Self::Cuda(Target::typical(worker.capability?)))
            }
            _ => None,
        }
    }

    /// Any other error is left for the run to report.
    fn refusal(&self, case: &Case) -> Option<String> {
        let Instance { memory, calls } = case.build(0).ok()?;
        let refusal = |call: &Call| {
            let checked = match self {
                Self::Cuda(target) => cuda::check_support(call, &memory, target).map(drop),
                Self::Wgpu => wgpu::check_support(call, &memory),
            };
            Some(checked.err()?.downcast::<Unsupported>().ok()?.0)
        };
        calls.iter().filter(|call| !call.outputs.is_empty()).find_map(refusal)
    }
}

impl Fitter<'_> {
    /// The case of an id, or why it is left out. The outer error is a mistake in the declarations.
    pub fn case(&self, id: &str) -> Result<Result<Case, String>> {
        let case = match self.derived(id) {
            Ok(case) => case,
            Err(cause) => return Ok(Err(format!("{cause:#}"))),
        };
        let Some(declarations) = &self.declarations else { return Ok(Ok(case)) };
        let refusal = declarations.refusal(&case.with_params(&declarations.fixed(&case)))?;
        let refusal = refusal.or_else(|| self.own_kernels.as_ref()?.refusal(&case));
        Ok(refusal.map_or(Ok(case), Err))
    }

    /// Whether the back end may have a kernel for the operation.
    pub fn serves(&self, op: &str) -> bool {
        self.declarations.as_ref().is_none_or(|all| all.is_absent() || all.of(op).is_some())
    }

    /// Adds the sizes that `supports` names.
    pub fn add_declared_sizes(&self, space: &mut Space) {
        let declared = self.declarations.as_ref().and_then(|all| all.of(space.op));
        for (key, sizes) in declared.iter().flat_map(|declared| declared.supports.sizes()) {
            space.add_values(self.catalog, key, &sizes);
        }
    }

    /// Excludes what `supports`, a launch plan or a skipped tag rules out.
    pub fn fit_to_declarations(&self, space: &mut Space) -> Result<()> {
        let may_refuse = self.declarations.as_ref().is_some_and(|all| !all.is_built_in)
            || self.own_kernels.is_some();
        if may_refuse || !self.overrides.is_empty() || !self.skipped_tags.is_empty() {
            space.exclude_refused(DECLARED_PATIENCE, &mut |id| Ok(self.case(id)?.err()))?;
        }
        Ok(())
    }

    /// Excludes what the kernel refuses when it is called. Nothing that it returns is judged here.
    /// `lost_workers` counts those that the questions have cost so far.
    pub fn fit_to_answers(
        &self,
        space: &mut Space,
        worker: &mut Worker,
        lost_workers: &mut usize,
    ) -> Result<()> {
        if worker.declarations.is_built_in {
            return Ok(());
        }
        let patience = CALLED_PATIENCE.min(space.sweep().len() / CASES_PER_QUESTION);
        space.exclude_refused(patience, &mut |id| match self.case(id)? {
            Err(reason) => Ok(Some(reason)),
            Ok(_) if *lost_workers >= MAX_LOST_WORKERS || interrupted() => Ok(None),
            Ok(case) => refusal_when_called(&case, worker, lost_workers),
        })
    }

    fn derived(&self, id: &str) -> Result<Case> {
        let case = self.catalog.with_overrides(self.catalog.swept(id)?, self.overrides)?;
        for tag in self.skipped_tags {
            ensure!(!case.has_tag(*tag), "it has the tag {tag}, which is skipped");
        }
        Ok(case)
    }
}

fn refusal_when_called(
    case: &Case,
    worker: &mut Worker,
    lost_workers: &mut usize,
) -> Result<Option<String>> {
    let fixed = case.with_params(&worker.declarations.fixed(case));
    let Instance { memory, calls } = match fixed.build(0) {
        Ok(instance) => instance,
        Err(cause) => return Ok(Some(cause.root_cause().to_string())),
    };
    // The calls that `then` adds have inputs of their own. Those of a later step are not yet written.
    let count = fixed.variants().len();
    for call in calls.iter().take(if calls.len() == count { count } else { 1 }) {
        match worker.call(call, &memory, false)? {
            Outcome::Stopped(Status::Unsupported, reason) => return Ok(Some(reason)),
            Outcome::Stopped(Status::Timeout, _) => *lost_workers = MAX_LOST_WORKERS,
            Outcome::Stopped(..) => *lost_workers += usize::from(worker.is_fresh()),
            Outcome::Done(_) => continue,
        }
        break;
    }
    Ok(None)
}
