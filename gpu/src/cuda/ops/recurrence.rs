//! The delta rule and the scan: a prefill in chunks on tensor cores, and all else token by token.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::ops::recurrent::delta::GatedDeltaRule;
use kernproof_reference::ops::recurrent::recurrence::{Kind, Problem};
use kernproof_reference::ops::recurrent::scan::SelectiveScan;
use kernproof_reference::{DType, Op, Precision, Selection};

use super::states::States;
use super::{Implementation, Launch, Planner, int, require_aligned};
use crate::cuda::args::{Tensor, c_struct};
use crate::cuda::{Kernel, Target, wgmma};
use crate::token_by_token;

const CHUNKED: &str = "chunked";
const CHUNK: usize = 64;
/// The key channels that each kernel is built for. Fewer are padded.
const CHUNKED_KEYS: [usize; 2] = [64, 128];
const RECURRENT_KEYS: [usize; 3] = [64, 128, 256];
/// The value channels that a block takes, and its threads.
const CHUNKED_COLUMNS: usize = 64;
const RECURRENT_COLUMNS: usize = 32;
const THREADS: usize = 128;
/// That of a swizzled tile, and so of all that holds one.
const TILE_ALIGNMENT: usize = 1024;
/// Shorter sequences would leave most of a chunk empty.
const LEAST_MEAN_LENGTH: usize = 16;
/// It follows the values of `Gate`.
const SCAN_GATE: i32 = 3;

c_struct!(Args {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    /// `beta`, or the scan's `dt`.
    beta: Tensor,
    /// `a_log`, or the scan's `a`.
    a: Tensor,
    dt_bias: Tensor,
    d: Tensor,
    z: Tensor,
    out: Tensor,
    /// By entry, head, key channel and value channel.
    states: States,
    /// Room for the `Operands` of `chunk.cuh`.
    operands: u64,
    heads: i32,
    /// The heads that share a key head.
    group: i32,
    key_size: i32,
    value_size: i32,
    gate: i32,
    is_by_channel: i32,
    normalises: i32,
    /// β passes through a sigmoid, or the scan's step through a softplus.
    squashes_beta: i32,
    /// The states are f32, and have all the kernel's key channels side by side, in aligned fours.
    has_key_vectors: i32,
    scale: f32,
    eps: f32,
    gate_lower_bound: f32,
    beta_scale: f32,
    least_step: f32,
    largest_step: f32,
    padding: i32,
});

pub const GATED_DELTA_RULE: Implementation = Implementation {
    op: GatedDeltaRule::NAME,
    plan: |planner| plan(planner, &planner.problem::<GatedDeltaRule>()?),
    precision,
    kernels,
};

pub const SELECTIVE_SCAN: Implementation = Implementation {
    op: SelectiveScan::NAME,
    plan: |planner| plan(planner, &planner.problem::<SelectiveScan>()?),
    precision,
    kernels,
};

/// A build of the two kernels of a prefill.
#[derive(Clone, Copy)]
struct Chunked {
    dtype: DType,
    keys: usize,
}

fn kernel(name: &'static str, defines: Vec<(&'static str, usize)>) -> Kernel {
    Kernel { name, args: States::declaration() + &Args::declaration(), defines }
}

fn recurrent_kernel(keys: usize) -> Kernel {
    kernel("recurrent", vec![("KEYS", keys), ("RESIDENT", if keys <= 128 { 4 } else { 3 })])
}

impl Chunked {
    fn operand_bytes(self) -> usize {
        (2 * CHUNK * (3 * self.keys + 2 * CHUNK) + 4 * self.keys).next_multiple_of(TILE_ALIGNMENT)
    }

    /// The kernel, and its shared memory.
    fn build(
        self,
        name: &'static str,
        bytes: usize,
        own: &[(&'static str, usize)],
    ) -> (Kernel, usize) {
        let common = [
            ("IS_BF16", (self.dtype == DType::BF16).into()),
            ("KEYS", self.keys),
            ("OPERAND_BYTES", self.operand_bytes()),
            ("SHARED_BYTES", bytes),
        ];
        (kernel(name, [&common, own].concat()), bytes)
    }

    fn prepare(self, is_by_channel: bool) -> (Kernel, usize) {
        let floats = CHUNK + 4 + 5 + if is_by_channel { self.keys } else { 0 };
        let bytes = CHUNK * (4 * (self.keys + 8) + 4 * floats);
        let resident = if is_by_channel { 2 } else { 4 };
        self.build(
            "chunk_prepare",
            bytes,
            &[("BY_CHANNEL", is_by_channel.into()), ("RESIDENT", resident)],
        )
    }

    fn scan(self, is_scan: bool, target: &Target) -> (Kernel, usize) {
        // Hopper's barrier takes the last term.
        let stage = self.operand_bytes() + 2 * CHUNK * CHUNKED_COLUMNS + TILE_ALIGNMENT;
        let stages = (target.shared_bytes / stage).clamp(1, 3);
        let is_hopper = target.is_hopper();
        let defines =
            [("IS_SCAN", is_scan.into()), ("BUFFERS", stages), ("IS_HOPPER", is_hopper.into())];
        let (mut kernel, bytes) = self.build("chunk_scan", stages * stage, &defines);
        if is_hopper {
            kernel.args += &wgmma::declarations(self.dtype, &[self.keys]);
            kernel.args += &wgmma::by_rows(self.dtype, CHUNK);
        }
        (kernel, bytes)
    }
}

fn kernels(target: &Target) -> Vec<Kernel> {
    let builds =
        [DType::BF16, DType::F16].map(|dtype| CHUNKED_KEYS.map(|keys| Chunked { dtype, keys }));
    let both = |build: &Chunked| {
        [false, true].map(|flag| [build.prepare(flag).0, build.scan(flag, target).0])
    };
    let chunked = builds.as_flattened().iter().flat_map(both).flatten();
    chunked.chain(RECURRENT_KEYS.map(recurrent_kernel)).collect()
}

/// It depends only on shapes, which a replayed graph keeps.
fn selection(call: &Call) -> Selection {
    let names = if call.op == SelectiveScan::NAME { ["c", "b", "x"] } else { ["q", "k", "v"] };
    let inputs = names.iter().filter_map(|name| call.inputs.get(*name));
    let views = Vec::from_iter(inputs.chain(call.outputs.get("out")));
    let [q, _, v, _] = views[..] else { return Selection::default() };
    let sequences =
        call.inputs.get("cu_seqlens_q").map_or(1, |offsets| offsets.count().saturating_sub(1));
    let is_long = v.count() > 0 && v.shape[0] > LEAST_MEAN_LENGTH * sequences;
    let are_aligned =
        views.iter().all(|view| view.width() % 8 == 0 && require_aligned("", view, 8).is_ok());
    let needs = [
        (is_long, "more than 16 tokens in a sequence, on average"),
        (!call.inputs.contains_key("num_accepted"), "no drafts"),
        (views.iter().all(|view| view.dtype == v.dtype) && v.dtype.size() == 2, "one 16-bit type"),
        (q.width() <= 128, "at most 128 key channels"),
        (are_aligned, "rows in multiples of 16 bytes"),
    ];
    let fits = [(q.width() <= 256, "at most 256 key channels")];
    Selection::default().consider(CHUNKED, &needs).consider("token by token", &fits)
}

fn precision(call: &Call) -> Precision {
    let mut precision = token_by_token(call);
    if selection(call).selected().is_ok_and(|name| name == CHUNKED) {
        (precision.intermediates, precision.chunk) = (None, Some(CHUNK));
    }
    precision
}

fn plan(planner: &mut Planner, problem: &Problem) -> Result<Vec<Launch>> {
    let is_chunked = planner.select(selection(planner.call))? == CHUNKED;
    let Problem { heads, key_size, value_size, .. } = *problem;
    let mut args = arguments(planner, problem)?;
    let sequences = problem.states.sequences.len();
    let blocks = |columns: usize| sequences * heads * value_size.div_ceil(columns);
    let keys = key_size.next_power_of_two().max(RECURRENT_KEYS[0]);
    if !is_chunked {
        let has_vectors = |states: Tensor| {
            let [slot, head, key, value] = states.byte_strides;
            let are_aligned =
                [slot, head, value, states.data as i64].iter().all(|bytes| bytes % 16 == 0);
            states.data == 0 || (states.dtype == DType::F32 as i32 && key == 4 && are_aligned)
        };
        args.has_key_vectors =
            (key_size == keys && has_vectors(args.states.from) && has_vectors(args.states.to))
                .into();
        return Ok(vec![Launch::simple(
            recurrent_kernel(keys),
            blocks(RECURRENT_COLUMNS),
            THREADS,
            &args,
        )]);
    }

    let build = Chunked { dtype: problem.v.dtype(), keys };
    let tasks = (problem.tokens / CHUNK + sequences) * heads;
    let room = planner.temporary(DType::U8, &[tasks * build.operand_bytes() + TILE_ALIGNMENT])?;
    args.operands = room.data.next_multiple_of(TILE_ALIGNMENT as u64);
    let launch = |(kernel, shared_bytes), blocks| Launch {
        shared_bytes,
        ..Launch::simple(kernel, blocks, THREADS, &args)
    };
    Ok(vec![
        launch(build.prepare(args.is_by_channel != 0), tasks),
        launch(build.scan(args.gate == SCAN_GATE, planner.target), blocks(CHUNKED_COLUMNS)),
    ])
}

fn arguments(planner: &Planner, problem: &Problem) -> Result<Args> {
    let common = Args {
        q: planner.tensor(problem.q.view),
        k: planner.tensor(problem.k.view),
        v: planner.tensor(problem.v.view),
        dt_bias: planner.input("dt_bias"),
        out: planner.output("out")?,
        states: planner.states(&problem.states, problem.tokens, problem.is_transposed())?,
        heads: int(problem.heads)?,
        group: int(problem.heads / problem.key_heads)?,
        key_size: int(problem.key_size)?,
        value_size: int(problem.value_size)?,
        ..Args::default()
    };
    Ok(match problem.kind {
        Kind::Delta(gates) => Args {
            g: planner.input("g"),
            beta: planner.input("beta"),
            a: planner.input("a_log"),
            gate: gates.settings.gate as i32,
            is_by_channel: gates.is_by_channel.into(),
            normalises: gates.settings.qk_l2norm.into(),
            squashes_beta: gates.settings.beta_sigmoid.into(),
            scale: gates.scale as f32,
            eps: gates.settings.eps as f32,
            gate_lower_bound: gates.settings.gate_lower_bound as f32,
            beta_scale: gates.settings.beta_scale as f32,
            ..common
        },
        Kind::Scan(gates) => Args {
            beta: planner.input("dt"),
            a: planner.input("a"),
            d: planner.input("d"),
            z: planner.input("z"),
            gate: SCAN_GATE,
            squashes_beta: gates.settings.dt_softplus.into(),
            scale: 1.0,
            least_step: gates.settings.dt_min as f32,
            largest_step: gates.settings.dt_max.unwrap_or(f64::INFINITY) as f32,
            ..common
        },
    })
}
