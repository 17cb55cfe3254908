//! Judges the calls that `kernproof.check` and `kernproof.watch` send over a pipe.

mod log;
mod messages;

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use kernproof_reference::probe::Kernel;
use kernproof_reference::{DType, Element, Operation};
use serde_json::{Value, json};

use self::log::Log;
use self::messages::{Pipes, Question, Request, Sent};
use crate::cli::Exit;
use crate::report::{Record, Reports, Status};
use crate::worker::raw_stdout;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    reports: Reports,
    /// The folder for a tensor file of each wrong call
    #[arg(long)]
    save: Option<PathBuf>,
}

type Reply = (Value, Vec<Sent>);
type Part = fn(&Element) -> f64;

pub fn execute(args: &Args) -> Result<Exit> {
    let mut pipes = Pipes { input: BufReader::new(std::io::stdin().lock()), output: raw_stdout()? };
    let mut log = match Log::begin(&args.reports, args.save.as_deref()) {
        Ok(log) => log,
        Err(cause) => return pipes.send(refusal(&cause).0, &[]).map(|()| Exit::BadInput),
    };
    pipes.send(json!({"version": messages::VERSION}), &[])?;
    // The reports are also written if the script was killed.
    while let Ok(Some(request)) = pipes.request() {
        let plain = |reply: Value| (reply, Vec::new());
        let reply = match request {
            Request::Judge(question) => judge(*question, &mut pipes, &mut log).map(plain),
            Request::Expect(question) => expect(&question),
            Request::Names { op } => names(&op).map(plain),
            Request::Accuse => log.accuse().map(|file| plain(json!({"file": file}))),
            Request::Unsupported { id, op, reason } => {
                let mut record = Record::new(&id, &op);
                record.stop(Status::Unsupported, reason);
                log.add(record).map(|()| plain(json!({})))
            }
            Request::Finish => {
                let reply = log.finish().map_or_else(|cause| refusal(&cause).0, |()| json!({}));
                return pipes.send(reply, &[]).map(|()| Exit::Success);
            }
        };
        let (message, tensors) = reply.unwrap_or_else(|cause| refusal(&cause));
        if pipes.send(message, &tensors).is_err() {
            break;
        }
    }
    log.finish().map(|()| Exit::Success)
}

fn refusal(cause: &anyhow::Error) -> Reply {
    (json!({"error": format!("{cause:#}")}), Vec::new())
}

fn names(op: &str) -> Result<Value> {
    let op = Operation::named(op)?;
    Ok(json!({"inputs": op.input_names(), "outputs": op.output_names(), "params": op.defaults()}))
}

fn judge(
    question: Question,
    pipes: &mut Pipes<impl BufRead, impl Write>,
    log: &mut Log,
) -> Result<Value> {
    let start = Instant::now();
    let watched = question.watched.as_ref();
    let kernel = watched.filter(|call| call.can_rerun).map(|_| pipes as &mut dyn Kernel);
    let mut verdict = question.check()?.sampled().judge_calling(kernel)?;
    let is_empty = verdict.is_ok() && verdict.outputs.iter().all(|output| output.elements == 0);
    ensure!(!is_empty, "the outputs have no elements, or only padding, so nothing was judged");

    let id = watched.and_then(|call| call.id.as_deref());
    let mut record = Record::new(id.unwrap_or(&question.op), &question.op);
    record.judged_tokens = verdict.judged_tokens.or(watched.and_then(|call| call.tokens));
    let columns = watched.and_then(|call| call.columns);
    verdict.notes.extend(columns.map(|columns| format!("judged on {columns} chosen columns")));
    let (notes, precision) = (std::mem::take(&mut verdict.notes), verdict.precision.clone());
    record.add_step(verdict, &precision);
    record.seconds = start.elapsed().as_secs_f64();
    let reply = json!({
        "ok": record.status == Status::Pass,
        "causes": Vec::from_iter(record.diagnosis.causes.iter().map(|cause| &cause.name)),
        "text": notes.iter().fold(record.describe(), |text, note| text + "\n    " + note),
        "precision": precision,
    });
    if id.is_some() {
        log.note(record, question)?;
    }
    Ok(reply)
}

/// Three tensors for each output. What the reference does not list is NaN, or if the output is
/// written in place, what it was before.
fn expect(question: &Question) -> Result<Reply> {
    let parts: [(&str, Part); 3] = [
        ("value", |element| element.value),
        ("bound", |element| element.bound.into()),
        ("sigma", |element| element.sigma.into()),
    ];
    let mut tensors = Vec::new();
    for (output, expected) in question.check()?.expected()? {
        let before = question.inputs.iter().find(|one| output.in_place && one.name == output.name);
        for (part, read) in parts {
            let unlisted = if output.in_place { 0.0 } else { f64::NAN };
            let mut values = vec![unlisted; output.shape.iter().product()];
            if let Some(before) = before.filter(|_| part == "value") {
                before.dtype.decode(&before.packed()?, &mut values, |x| x);
            }
            for (start, elements) in expected.starts.iter().zip(expected.elements.rows()) {
                values[*start..].iter_mut().zip(elements).for_each(|(x, one)| *x = read(one));
            }
            let bytes = values.into_iter().flat_map(f64::to_le_bytes).collect();
            let name = format!("{}.{part}", output.name);
            tensors.push(Sent::new(&name, DType::F64, &output.shape, bytes));
        }
    }
    Ok((json!({}), tensors))
}
