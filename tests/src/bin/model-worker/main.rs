//! A worker for tests: `model-worker QUIRK[,QUIRK...] [PRECISION_JSON]`.
//!
//! Attention is a plain model with honest or wrong quirks; other operations, and all with the quirk
//! `cpu`, go to `cpu`. The quirks
//! in this file misbehave around the kernel. Those with `-f16` spare other types, so that a test
//! can see the run go on.

mod attention;
mod linear;
mod lossy;
mod sparse;
mod turboquant;

use anyhow::{Result, bail};

use kernproof_gpu::{Backend, Unsupported};
use kernproof_reference::call::Call;
use kernproof_reference::{DType, Memory, Precision, View};

struct Model {
    quirks: Vec<String>,
    precision: Precision,
    first_scale: Option<serde_json::Value>,
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let quirks = arguments.next().unwrap_or_default().split(',').map(str::to_owned).collect();
    let precision = serde_json::from_str(&arguments.next().unwrap_or("{}".into()))?;
    kernproof::serve(Ok(Box::new(Model { quirks, precision, first_scale: None })))
}

impl Model {
    fn has(&self, quirk: &str) -> bool {
        self.quirks.iter().any(|known| known == quirk)
    }

    fn exp(&self, x: f32) -> f32 {
        if self.has("exp2") { (x * std::f32::consts::LOG2_E).exp2() } else { x.exp() }
    }

    /// `key=JSON` replaces a parameter, and `-name` drops an input.
    fn misread(&mut self, call: &Call) -> Result<Call> {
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

    fn precision(&self, _: &Call) -> Precision {
        self.precision.clone()
    }

    fn run(&mut self, call: &Call, memory: &mut Memory) -> Result<()> {
        let call = &self.misread(call)?;
        self.misbehave_before(call)?;
        match call.op.as_str() {
            _ if self.has("write-nothing") => {}
            "attention" if !self.has("cpu") => attention::run(self, call, memory)?,
            op if op.starts_with("turboquant") => turboquant::run(self, call, memory)?,
            op if op.starts_with("fp8_") || op.contains("moe") => linear::run(self, call, memory)?,
            _ => sparse::run(self, call, memory)?,
        }
        self.misbehave_after(call, memory);
        Ok(())
    }
}
