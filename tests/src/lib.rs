//! What the tests share: running the command, and reading and writing tensor files.

pub mod garble;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::process::Command;

use kernproof_reference::DType;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

/// A command that runs kernproof, in a test of this package.
#[macro_export]
macro_rules! kernproof {
    ($($argument:expr),* $(,)?) => {{
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_kernproof-under-test"));
        $(command.arg(&$argument);)*
        command
    }};
}

#[derive(Debug)]
pub struct Finished {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    /// The lines of `--jsonl`, if [`Run::report`] ran the command.
    pub records: Vec<Value>,
}

pub trait Run {
    fn finish(&mut self) -> Finished;
    fn report(&mut self) -> Finished;
}

impl Run for Command {
    fn finish(&mut self) -> Finished {
        let output = self.output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let code = output.status.code().unwrap_or(-1);
        Finished {
            code,
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
            records: Vec::new(),
        }
    }

    fn report(&mut self) -> Finished {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("report.jsonl");
        let finished = self.arg("--jsonl").arg(&path).finish();
        Finished { records: read_lines(&path), ..finished }
    }
}

pub fn read_lines(path: &Path) -> Vec<Value> {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

impl Finished {
    /// Asserts the exit code, and that each phrase was printed.
    #[track_caller]
    pub fn expect(self, code: i32, phrases: &[&str]) -> Self {
        let text = format!("{}{}", self.stdout, self.stderr);
        assert_eq!(self.code, code, "{text}");
        for phrase in phrases {
            assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
        }
        self
    }

    pub fn statuses(&self) -> Vec<&str> {
        self.records.iter().map(|record| record["status"].as_str().unwrap()).collect()
    }
}

#[derive(Clone, Debug, Default)]
pub struct File {
    pub metadata: HashMap<String, String>,
    pub tensors: BTreeMap<String, Array>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

fn stored_as(dtype: DType) -> Dtype {
    let name = if dtype.is_fp8() { format!("F8_{dtype}") } else { dtype.to_string() };
    serde_json::from_value(name.to_uppercase().into()).unwrap()
}

impl File {
    pub fn new(case: Value) -> Self {
        Self { metadata: [("case".to_owned(), case.to_string())].into(), ..Self::default() }
    }

    pub fn with(mut self, name: &str, dtype: DType, shape: &[usize], values: &[f64]) -> Self {
        let values = values.iter().copied().cycle().take(shape.iter().product()).collect();
        self.tensors.insert(name.to_owned(), Array { dtype, shape: shape.to_vec(), values });
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.tensors.remove(name).unwrap();
        self
    }

    pub fn meta(mut self, key: &str, value: impl ToString) -> Self {
        self.metadata.insert(key.to_owned(), value.to_string());
        self
    }

    pub fn read(path: &Path) -> Self {
        let bytes = std::fs::read(path).unwrap();
        let metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
        let array = |(name, tensor): (String, TensorView)| {
            let dtype = tensor.dtype().to_string().to_lowercase().replace("f8_", "");
            let dtype: DType = serde_json::from_value(dtype.into()).unwrap();
            let mut values = vec![0.0; tensor.shape().iter().product()];
            dtype.decode(tensor.data(), &mut values, |x| x);
            (name, Array { dtype, shape: tensor.shape().to_vec(), values })
        };
        let tensors =
            SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(array).collect();
        Self { metadata, tensors }
    }

    pub fn write(&self, path: &Path) {
        let encode = |array: &Array| {
            let mut bytes = vec![0; array.values.len() * array.dtype.size()];
            array.dtype.encode(&array.values, &mut bytes);
            bytes
        };
        let bytes: Vec<Vec<u8>> = self.tensors.values().map(encode).collect();
        let views = self.tensors.iter().zip(&bytes).map(|((name, array), bytes)| {
            (name, TensorView::new(stored_as(array.dtype), array.shape.clone(), bytes).unwrap())
        });
        safetensors::serialize_to_file(views, Some(self.metadata.clone()), path).unwrap();
    }
}
