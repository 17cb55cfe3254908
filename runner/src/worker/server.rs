//! The worker's side of the protocol.

use std::io::{BufReader, Write};

use anyhow::Result;
use kernproof_gpu::{Backend, Unsupported};
use kernproof_reference::Memory;

use super::protocol::{self, CallRequest, Hello, Reply};

/// Serves calls from stdin until it closes.
pub fn serve(backend: Result<Box<dyn Backend>>) -> Result<()> {
    let (mut input, mut output) = (BufReader::new(std::io::stdin().lock()), raw_stdout()?);
    let hello = Hello {
        protocol: protocol::VERSION,
        device: backend.as_ref().map(|backend| backend.device()).unwrap_or_default(),
        hardware: backend.as_ref().ok().and_then(|backend| backend.hardware()),
        capability: backend.as_ref().ok().and_then(|backend| backend.capability()),
        unavailable: backend.as_ref().err().map(|cause| format!("{cause:#}")),
        ..Hello::default()
    };
    protocol::send(&mut output, &hello, [])?;
    let Ok(mut backend) = backend else { return Ok(()) };

    while let Some(CallRequest { call, buffers, time, .. }) = protocol::receive(&mut input)? {
        let mut memory = Memory::default();
        for shape in &buffers {
            let mut buffer = shape.receive(&mut input)?;
            buffer.take_written();
            memory.push(buffer);
        }
        let outcome = match time {
            true => backend.time(&call, &mut memory).map(Some),
            false => backend.run(&call, &mut memory).map(|()| None),
        };
        let mut written = Vec::new();
        let reply = match outcome {
            Ok(ms) => {
                written.extend(
                    (0..buffers.len()).filter(|at| memory.buffers_mut()[*at].take_written()),
                );
                let precision = Some(backend.precision(&call));
                Reply::Done {
                    buffers: written.clone(),
                    retyped: Vec::new(),
                    omitted: Vec::new(),
                    not_tested: Vec::new(),
                    looked_up: Vec::new(),
                    precision,
                    ms,
                    result: None,
                }
            }
            Err(cause) if cause.is::<Unsupported>() => {
                Reply::Unsupported { reason: cause.to_string() }
            }
            Err(cause) => Reply::Failed { reason: format!("{cause:#}"), healthy: false },
        };
        protocol::send(&mut output, &reply, written.iter().map(|at| &memory.buffers()[*at]))?;
    }
    Ok(())
}

/// Without the line buffering that would search every tensor for newlines.
#[cfg(unix)]
pub fn raw_stdout() -> Result<impl Write> {
    use std::os::fd::AsFd;
    Ok(std::fs::File::from(std::io::stdout().as_fd().try_clone_to_owned()?))
}

#[cfg(not(unix))]
pub fn raw_stdout() -> Result<impl Write> {
    Ok(std::io::stdout())
}
