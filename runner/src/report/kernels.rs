//! The verdict of each kernel of a model, which is that of its operation and geometry.

use std::collections::BTreeMap;

use kernproof_cases::{Kernel, KernelList};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::summary::Standing;
use super::{BackEnd, Summary, aligned, say};

/// The model whose cases were run.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ModelVerdicts {
    pub model_type: String,
    /// The tensor parallelism.
    pub tp: usize,
    pub kernels: Vec<KernelVerdicts>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct KernelVerdicts {
    #[serde(flatten)]
    pub kernel: Kernel,
    /// The verdict of each back end, by its name. A kernel without cases is not covered.
    pub verdicts: BTreeMap<String, Standing>,
}

impl ModelVerdicts {
    pub fn new(KernelList { model_type, tp, kernels, .. }: KernelList) -> Self {
        let unjudged = |kernel| KernelVerdicts { kernel, verdicts: BTreeMap::new() };
        Self { model_type, tp, kernels: kernels.into_iter().map(unjudged).collect() }
    }

    pub(super) fn tally(&mut self, backends: &[BackEnd]) {
        for KernelVerdicts { kernel, verdicts } in &mut self.kernels {
            let verdict = |backend: &BackEnd| {
                let (op, geometry) = kernel.cases.as_deref()?.split_once('/')?;
                Some(backend.operations.get(op)?.get(geometry)?.verdict)
            };
            let named =
                |backend: &BackEnd| (backend.name.clone(), verdict(backend).unwrap_or_default());
            *verdicts = backends.iter().map(named).collect();
        }
    }

    pub fn title(&self) -> String {
        format!("{} with --tp {}", self.model_type, self.tp)
    }

    /// Counts the kernels of each verdict, as in "31 qualified, 0 failed, 4 not covered".
    pub fn standings(&self, summary: &Summary, backend: &BackEnd) -> String {
        let count = |standing| {
            let alike = self.kernels.iter().filter(|kernel| kernel.on(backend) == standing);
            format!("{} {}", alike.count(), summary.word(standing))
        };
        Standing::ALL.map(count).join(", ")
    }
}

impl KernelVerdicts {
    pub(super) fn on(&self, backend: &BackEnd) -> Standing {
        self.verdicts.get(&backend.name).copied().unwrap_or_default()
    }
}

impl Summary {
    /// Adds the kernels of a model, if the cases are those of one.
    pub fn with_model(self, kernels: Option<KernelList>) -> Self {
        let mut model = kernels.map(ModelVerdicts::new);
        model.iter_mut().for_each(|model| model.tally(&self.backends));
        Self { model, ..self }
    }

    /// Prints the verdict of each kernel of the model, if there is one.
    pub fn say_kernels(&self) {
        let Some(model) = &self.model else { return };
        let row = |one: &KernelVerdicts| {
            let verdicts =
                self.backends.iter().map(|backend| self.word(one.on(backend)).to_owned());
            let start = [one.kernel.name.clone(), one.kernel.layers_in_short()];
            start.into_iter().chain(verdicts).chain([one.kernel.details()]).collect()
        };
        let backends = self.backends.iter().map(|backend| backend.name.as_str());
        let headings = ["kernel", "layers"].into_iter().chain(backends).chain(["geometry"]);
        let lines = aligned(headings.map(String::from).collect(), model.kernels.iter().map(row));
        lines.iter().for_each(|line| say(line));
        say(&format!("\nkernels of {}:", model.title()));
        for backend in &self.backends {
            say(&format!("    {}: {}", backend.name, model.standings(self, backend)));
        }
    }
}
