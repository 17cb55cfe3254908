//! A worker for tests: `model-worker QUIRK[,QUIRK...] [PRECISION_JSON]`.
//!
//! Attention is a plain model with honest or wrong quirks; other operations, and all with the quirk
//! `cpu`, go to `cpu`. The quirks
//! in this file misbehave around the kernel. Those with `-f16` spare other types, so that a test
//! can see the run go on. `QUIRK@N` holds only in the process's Nth call.
//!
//! So that one back end can differ between runs, `MODEL_QUIRKS` adds quirks, and `MODEL_GPU` is
//! `[VENDOR, NAME, DRIVER, COMPILER]` as JSON.

mod attention;
mod general;
mod layer;
mod linear;
mod lossy;
mod recurrent;
mod sparse;
mod turboquant;
mod weights;

use anyhow::{Result, anyhow, bail};

use kernproof_gpu::{Backend, Hardware, Unsupported};
use kernproof_reference::call::Call;
use kernproof_reference::{DType, Memory, Precision, View};

/// A file in the current folder that outlasts the process, as the loss of a GPU does.
const LOST: &str = "device-is-lost";

struct Model {
    listed: String,
    calls: usize,
    /// Those that hold in this call.
    quirks: Vec<String>,
    precision: Precision,
    first_scale: Option<serde_json::Value>,
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let added = std::env::var("MODEL_QUIRKS").unwrap_or_default();
    let listed = format!("{},{added}", arguments.next().unwrap_or_default());
    let precision = serde_json::from_str(&arguments.next().unwrap_or("{}".into()))?;
    if std::path::Path::new(LOST).exists() {
        return kernproof::serve(Err(anyhow!("the GPU fell off the bus")));
    }
    let model = Model { listed, calls: 0, quirks: Vec::new(), precision, first_scale: None };
    kernproof::serve(Ok(Box::new(model)))
}

impl Model {
    fn has(&self, quirk: &str) -> bool {
        self.quirks.iter().any(|known| known == quirk)
    }

    fn begin_call(&mut self) {
        self.calls += 1;
        let now = format!("@{}", self.calls);
        let quirks = self.listed.split(',').map(|quirk| quirk.trim_end_matches(&now).to_owned());
        self.quirks = quirks.collect();
    }

    fn exp(&self, x: f32) -> f32 {
        if self.has("exp2") { (x * std::f32::consts::LOG2_E).exp2() } else { x.exp() }
    }

    /// `key=JSON` replaces a parameter, and `-name` drops an input. With `only-with:name` the
    /// kernel refuses calls without it, which shows that it knows of it.
    fn misread(&mut self, call: &Call) -> Result<Call> {
        for name in self.quirks.iter().filter_map(|quirk| quirk.strip_prefix("only-with:")) {
            let is_default = call.params.get(name) == call.operation()?.defaults().get(name);
            if !call.inputs.contains_key(name) && is_default {
                return Err(Unsupported(format!("calls without `{name}`")).into());
            }
        }
        let mut call = call.clone();
        for (key, value) in self.quirks.iter().filter_map(|quirk| quirk.split_once('=')) {
            if let Some(param) = call.params.get_mut(key) {
                *param = serde_json::from_str(value)?;
            }
        }
        if let Some(scale) = call.params.get_mut("scale").filter(|_| self.has("keep-scale")) {
            *scale = self.first_scale.get_or_insert(scale.clone()).clone();
        }
        call.inputs.retain(|name, _| !self.has(&format!("-{name}")));
        Ok(call)
    }

    fn misbehave_before(&self, call: &Call) -> Result<()> {
        let is_f16 = call.inputs.values().any(|view| view.dtype == DType::F16);
        for quirk in self.quirks.iter().filter(|quirk| is_f16 || !quirk.ends_with("-f16")) {
            match quirk.as_str() {
                "abort-f16" => {
                    eprintln!("last words");
                    std::process::abort();
                }
                "hang-f16" => loop {
                    std::thread::park();
                },
                // Unlike a hang, it ends with the runner.
                #[cfg(unix)]
                "stall-f16" => {
                    let runner = std::os::unix::process::parent_id();
                    while std::os::unix::process::parent_id() == runner {
                        std::thread::sleep(std::time::Duration::from_millis(20));
                    }
                }
                "lose-device-f16" => {
                    std::fs::write(LOST, "")?;
                    bail!("device lost")
                }
                "fail-without-tokens" if call.outputs.values().any(|view| view.count() == 0) => {
                    bail!("invalid configuration argument")
                }
                "fail-f16" => bail!("illegal address"),
                "chatter-f16" => println!("hello \u{1b}[31mthere"),
                "refuse" | "refuse-f16" => return Err(Unsupported("not today".into()).into()),
                _ => {}
            }
        }
        Ok(())
    }

    fn misbehave_after(&self, call: &Call, memory: &mut Memory) {
        let mut flip = |view: &View, offset: isize| {
            memory.buffers_mut()[view.buffer].bytes_mut()[view.offset.strict_add_signed(offset)] ^=
                1;
        };
        for quirk in &self.quirks {
            let out = call.outputs.get("out");
            match (quirk.as_str(), out) {
                ("write-past-end", Some(out)) => {
                    flip(out, (out.count() * out.dtype.size()) as isize)
                }
                ("write-before-start", Some(out)) => flip(out, -1),
                ("write-padding", Some(out)) => {
                    flip(out, (out.width() * out.dtype.size()) as isize)
                }
                ("write-input", Some(_)) => flip(&call.inputs["q"], 2),
                ("write-page-0", None) => {
                    call.outputs.get("v_cache").into_iter().for_each(|v| flip(v, 0))
                }
                _ => {}
            }
        }
    }
}

impl Backend for Model {
    fn device(&self) -> String {
        "a model".into()
    }

    fn hardware(&self) -> Option<Hardware> {
        let [vendor, name, driver, compiler]: [String; 4] =
            serde_json::from_str(&std::env::var("MODEL_GPU").ok()?).ok()?;
        Some(Hardware { vendor, name, driver, compiler, software: false })
    }

    fn precision(&self, _: &Call) -> Precision {
        self.precision.clone()
    }

    fn run(&mut self, call: &Call, memory: &mut Memory) -> Result<()> {
        self.begin_call();
        let mut call = self.misread(call)?;
        general::change_inputs(self, &mut call, memory)?;
        layer::change_inputs(self, &mut call, memory)?;
        weights::change_inputs(self, &mut call, memory)?;
        recurrent::change_inputs(self, &mut call, memory)?;
        let call = &call;
        self.misbehave_before(call)?;
        match call.op.as_str() {
            _ if self.has("write-nothing") => {}
            "attention" if !self.has("cpu") => attention::run(self, call, memory)?,
            op if op.starts_with("turboquant") => turboquant::run(self, call, memory)?,
            op if op.starts_with("fp8_") || op.contains("moe") => linear::run(self, call, memory)?,
            _ => sparse::run(self, call, memory)?,
        }
        general::change_output(self, call, memory)?;
        layer::change_outputs(self, call, memory)?;
        weights::change_outputs(self, call, memory)?;
        recurrent::change_outputs(self, call, memory)?;
        self.misbehave_after(call, memory);
        Ok(())
    }
}
