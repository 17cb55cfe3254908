//! The result of one workload: as a line of JSON, and as a row of the table.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use kernproof_cases::{Work, Workload};
use serde::{Deserialize, Serialize};

use super::peers::{Limits, Reply};
use crate::files;
use crate::report::FORMAT_VERSION;

const MAX_FILE_MIB: u64 = 1;

/// What was not measured is null.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Line {
    version: u32,
    pub id: String,
    case: String,
    pub device: String,
    ms: f64,
    pub peer: String,
    peer_ms: Option<f64>,
    peer_version: Option<String>,
    peer_settings: Option<String>,
    pub peer_error: Option<String>,
    /// The least arithmetic and memory traffic that the workload needs.
    flop: f64,
    bytes: f64,
    #[serde(default)]
    fp8: bool,
    /// The peer's time over ours, and the least that we aim for.
    pub ratio: Option<f64>,
    pub target: Option<f64>,
    limits: Option<Limits>,
    /// The time that the limits allow, and that time over ours.
    floor_ms: Option<f64>,
    share: Option<f64>,
}

impl Line {
    pub fn new(workload: &Workload, device: String, ms: f64, work: &Work) -> Self {
        Self {
            version: FORMAT_VERSION,
            id: workload.id.clone(),
            case: workload.case.id.clone(),
            device,
            ms,
            peer: workload.peer.clone(),
            flop: work.flop,
            bytes: work.total_bytes(),
            fp8: work.is_fp8,
            target: workload.target,
            ..Self::default()
        }
    }

    pub fn compare(&mut self, Reply { ms, version, settings, error, limits }: Reply) {
        (self.peer_ms, self.peer_version, self.peer_settings) = (ms, version, settings);
        (self.peer_error, self.ratio, self.limits) = (error, ms.map(|ms| ms / self.ms), limits);
        self.floor_ms = limits.map(|limits| {
            let rate = limits.fp8_flop.filter(|_| self.fp8).unwrap_or(limits.bf16_flop);
            1e3 * (self.flop / rate).max(self.bytes / limits.bytes)
        });
        self.share = self.floor_ms.map(|floor| floor / self.ms);
    }

    pub fn why_untimed(&self) -> Option<String> {
        Some(format!("{}: {} was not timed: {}", self.id, self.peer, self.peer_error.as_ref()?))
    }

    pub fn misses_target(&self) -> bool {
        self.ratio.zip(self.target).is_some_and(|(ratio, target)| ratio < target)
    }
}

pub fn read(path: &Path) -> Result<Vec<Line>> {
    let parse = |text: &str| -> Result<Line> {
        let line: serde_json::Value = serde_json::from_str(text)?;
        let version = &line["version"];
        ensure!(*version == FORMAT_VERSION, "`version` is {version}, not {FORMAT_VERSION}");
        Ok(kernproof_reference::typed::decode(line)?)
    };
    let text = files::read(path, MAX_FILE_MIB).and_then(files::lines_as_text);
    let text = text.with_context(|| path.display().to_string())?;
    let filled = text.lines().zip(1..).filter(|(text, _)| !text.trim().is_empty());
    let lines =
        filled.map(|(text, at)| parse(text).with_context(|| format!("{}:{at}", path.display())));
    let lines = lines.collect::<Result<Vec<_>>>()?;
    ensure!(!lines.is_empty(), "{}: the file has no line", path.display());
    Ok(lines)
}

pub fn table(lines: &[Line]) -> String {
    let row = |[id, ms, flop, bytes, share, peer, peer_ms, ratio, target, note]: [&str; 10]| {
        let ours = format!("{id:<27}{ms:>10}{flop:>9}{bytes:>7}{share:>10}");
        format!("{ours}  {peer:<18}{peer_ms:>10}{ratio:>7}{target:>7}  {note}")
            .trim_end()
            .to_owned()
    };
    let figure = |x: Option<f64>, digits: usize| x.map_or("-".into(), |x| format!("{x:.digits$}"));
    let mut rows = vec![row([
        "workload", "ms", "TFLOP/s", "TB/s", "of limit", "peer", "peer ms", "ratio", "target", "",
    ])];
    for line in lines {
        let tera = |amount: f64| Some(amount / line.ms / 1e9).filter(|_| amount > 0.0);
        let flop = tera(line.flop);
        rows.push(row([
            &line.id,
            &figure(Some(line.ms), 4),
            &figure(flop, if flop < Some(10.0) { 3 } else { 0 }),
            &figure(tera(line.bytes), 2),
            &line.share.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share)),
            &line.peer,
            &figure(line.peer_ms, 4),
            &figure(line.ratio, 2),
            &figure(line.target, 2),
            if line.misses_target() { "missed" } else { "" },
        ]));
    }
    if let Some(Limits { bf16_flop, fp8_flop, bytes }) = lines.iter().find_map(|line| line.limits) {
        rows.push(format!(
            "limits: cuBLAS reaches {:.0} TFLOP/s in bf16 and {} in FP8, and a copy {:.2} TB/s",
            bf16_flop / 1e12,
            figure(fp8_flop.map(|flop| flop / 1e12), 0),
            bytes / 1e12
        ));
    }
    rows.extend(lines.iter().filter_map(Line::why_untimed));
    rows.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_floor_is_that_of_the_scarcer_resource() {
        let limits = Limits { bf16_flop: 1e3, fp8_flop: Some(2e3), bytes: 1e3 };
        let share = |flop, bytes, fp8, limits| {
            let mut line = Line { ms: 10.0, flop, bytes, fp8, ..Line::default() };
            line.compare(Reply { limits: Some(limits), ..Reply::default() });
            line.share.unwrap()
        };
        assert_eq!(share(8.0, 1.0, false, limits), 0.8);
        assert_eq!(share(8.0, 1.0, true, limits), 0.4);
        assert_eq!(share(8.0, 5.0, true, limits), 0.5);
        assert_eq!(share(8.0, 1.0, true, Limits { fp8_flop: None, ..limits }), 0.8);
    }
}
