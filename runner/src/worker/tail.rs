//! Keeps the end of what a process writes to a pipe.

use std::io::{PipeWriter, Read, Write};
use std::sync::mpsc::{self, Receiver};

const KEPT_BYTES: usize = 4000;
/// The runner writes this into the pipe. When it comes out, all that came before has been read.
const MARK: &[u8] = b"\0kernproof\xFFmark\0";

pub struct Tail {
    writer: PipeWriter,
    marked: Receiver<Vec<u8>>,
}

impl Tail {
    /// Also returns the end that the process writes to.
    pub fn new() -> std::io::Result<(Self, PipeWriter)> {
        let (mut reader, writer) = std::io::pipe()?;
        let (sender, marked) = mpsc::channel();
        std::thread::spawn(move || {
            let mut kept = Vec::new();
            let mut piece = [0; 1 << 14];
            while let Ok(count @ 1..) = reader.read(&mut piece) {
                kept.extend(&piece[..count]);
                if let Some(at) = kept.windows(MARK.len()).position(|window| window == MARK) {
                    let _ = sender.send(kept[at.saturating_sub(KEPT_BYTES)..at].to_vec());
                    kept.drain(..at + MARK.len());
                }
                kept.drain(..kept.len().saturating_sub(KEPT_BYTES));
            }
        });
        Ok((Self { writer: writer.try_clone()?, marked }, writer))
    }

    /// The end of what was written since the last call.
    pub fn take(&mut self) -> String {
        let bytes = self.writer.write_all(MARK).ok().and_then(|()| self.marked.recv().ok());
        let bytes = bytes.unwrap_or_default();
        // Python colours its tracebacks, and a report would show the codes as escapes.
        console::strip_ansi_codes(&String::from_utf8_lossy(&bytes)).trim_end().to_owned()
    }
}
