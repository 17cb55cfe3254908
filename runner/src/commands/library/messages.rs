//! What the Python library sends, and how tensors travel. A message is a line of JSON, and then the
//! bytes of the tensors that it lists. `python/kernproof/_judge.py` is the other end.

use std::io::{BufRead, Write};

use anyhow::{Context, Result, ensure};
use kernproof_judge::{Array, Check};
use kernproof_reference::call::Call;
use kernproof_reference::probe::Kernel;
use kernproof_reference::{DType, MAX_RESIDENT_BYTES, Memory, Params, Scope, View, typed};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::worker::receive;

/// The package and the binary refuse each other if theirs differ.
pub const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Request {
    /// A verdict.
    Judge(Box<Question>),
    /// The reference's values and budgets.
    Expect(Box<Question>),
    /// The names of an operation's tensors and parameters.
    Names { op: String },
    /// Reports and saves the last wrong call that had an id.
    Accuse,
    /// Reports a call that was seen and could not be judged.
    Unsupported { id: String, op: String, reason: String },
    /// Writes the reports, and ends.
    Finish,
}

/// One call. What the user wrote stays JSON until the bytes are read, so that an error in it
/// does not end the conversation.
#[derive(Deserialize)]
pub struct Question {
    pub op: String,
    pub params: Params,
    #[serde(default)]
    precision: Params,
    layout: Option<Value>,
    pub inputs: Vec<Sent>,
    pub outputs: Vec<Sent>,
    /// Present if `watch` saw the call in a model.
    pub watched: Option<Watched>,
}

#[derive(Deserialize)]
pub struct Watched {
    /// With an id, a pass is reported at once, and a failure waits for [`Request::Accuse`].
    pub id: Option<String>,
    pub max_tokens: Option<usize>,
    /// A token that is judged in any case.
    pub focus: Option<usize>,
    /// The numbers of tokens and of columns that were chosen, if the tensors are only part of the call.
    pub tokens: Option<usize>,
    pub columns: Option<usize>,
    /// The kernel can be called again, for the probes.
    pub can_rerun: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Sent {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    strides: Vec<usize>,
    size: usize,
    #[serde(skip)]
    bytes: Vec<u8>,
}

pub struct Pipes<R, W> {
    pub input: R,
    pub output: W,
}

impl Question {
    pub fn check(&self) -> Result<Check<'_>> {
        let mut scope = Scope::default();
        scope.precision = typed::decode(json!(self.precision)).context("`precision`")?;
        scope.max_tokens = self.watched.as_ref().and_then(|watched| watched.max_tokens);
        scope.focus = self.watched.as_ref().and_then(|watched| watched.focus);
        let mut check = Check::new(&self.op)?.scope(scope);
        if let Some(layout) = &self.layout {
            check = check.layout(typed::decode(layout).context("`layout`")?);
        }
        for (name, value) in &self.params {
            check = check.param(name, value.clone());
        }
        for sent in &self.inputs {
            check = check.input(&sent.name, sent.array()?);
        }
        for sent in &self.outputs {
            check = check.output(&sent.name, sent.array()?);
        }
        Ok(if self.watched.is_some() { check.in_model() } else { check })
    }

    pub fn size(&self) -> usize {
        self.inputs.iter().chain(&self.outputs).fold(0, |all, one| all.saturating_add(one.size))
    }
}

impl Sent {
    pub fn new(name: &str, dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Self {
        let View { shape, strides, .. } = View::packed(0, 0, dtype, shape);
        Self { name: name.to_owned(), dtype, shape, strides, size: bytes.len(), bytes }
    }

    fn array(&self) -> Result<Array<'_>> {
        let array = Array::strided(self.dtype, &self.shape, &self.strides, &self.bytes);
        array.with_context(|| format!("`{}`", self.name))
    }

    /// The elements' bytes in row-major order.
    pub fn packed(&self) -> Result<Vec<u8>> {
        let mut view = View::packed(0, 0, self.dtype, &self.shape);
        view.strides = self.strides.clone();
        Ok(kernproof_reference::Tensor::new(&view, &self.bytes)?.to_bytes())
    }
}

impl<R: BufRead, W: Write> Pipes<R, W> {
    /// `None` once the library has closed the pipe.
    pub fn request(&mut self) -> Result<Option<Request>> {
        let mut request = receive(&mut self.input)?;
        if let Some(Request::Judge(question) | Request::Expect(question)) = &mut request {
            ensure!(question.size() <= MAX_RESIDENT_BYTES, "the tensors are past the limit");
            let mut all = question.inputs.iter_mut().chain(&mut question.outputs);
            all.try_for_each(|sent| self.read(sent))?;
        }
        Ok(request)
    }

    fn read(&mut self, sent: &mut Sent) -> Result<()> {
        sent.bytes = vec![0; sent.size];
        Ok(self.input.read_exact(&mut sent.bytes)?)
    }

    pub fn send(&mut self, mut message: Value, tensors: &[Sent]) -> Result<()> {
        message["tensors"] = json!(tensors);
        self.output.write_all((serde_json::to_string(&message)? + "\n").as_bytes())?;
        tensors.iter().try_for_each(|sent| self.output.write_all(&sent.bytes))?;
        Ok(self.output.flush()?)
    }

    fn rerun(
        &mut self,
        call: &Call,
        memory: &Memory,
        output: &str,
        row: usize,
    ) -> Result<Vec<f64>> {
        let copy = |(name, view): (&String, &View)| {
            Ok(Sent::new(name, view.dtype, &view.shape, memory.tensor(view)?.to_bytes()))
        };
        let inputs = call.inputs.iter().map(copy).collect::<Result<Vec<_>>>()?;
        self.send(
            json!({"rerun": {"params": call.params, "output": output, "row": row}}),
            &inputs,
        )?;
        let answer: Option<Sent> = receive(&mut self.input)?.context("the library has gone")?;
        let mut answer = answer.context("the kernel refused")?;
        self.read(&mut answer)?;
        let mut values = vec![0.0; answer.size / answer.dtype.size()];
        answer.dtype.decode(&answer.bytes, &mut values, |x| x);
        ensure!(values.len() == call.output(output)?.width(), "the row has another length");
        Ok(values)
    }
}

/// The library calls the model's kernel for the probes.
impl<R: BufRead, W: Write> Kernel for Pipes<R, W> {
    fn run(
        &mut self,
        call: &Call,
        memory: &mut Memory,
        output: &str,
        row: usize,
    ) -> Option<Vec<f64>> {
        self.rerun(call, memory, output, row).ok()
    }
}
