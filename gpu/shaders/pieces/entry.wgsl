// The entry point of every kernel. A kernel defines `Args` and `run_group`.

const LANES = 64u;
// The words of the arena's `Status`.
const CUT_LOOPS_WORD = 0u;
const FINISHED_GROUPS_WORD = 1u;

struct Launch {
    // A long launch is cut into several dispatches.
    first_group: u32,
    items: u32,
    // More than one, which the compiler must not know.
    probe_turns: u32,
    args: Args,
}

@group(0) @binding(0) var<uniform> launch: Launch;
// A copy, because llvmpipe reads uniforms slowly inside loops.
var<private> args: Args;
var<private> lane: u32;

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    args = launch.args;
    lane = index;
    run_group(launch.first_group + group.x);
    report_cut_loops();
    // The host takes a count that is short for a lost device.
    workgroupBarrier();
    if lane == 0 {
        add_word(FINISHED_GROUPS_WORD, 1u);
    }
}

// Once an invocation has looped 65,535 times, llvmpipe silently leaves each loop after one turn.
fn report_cut_loops() {
    var turns = 0u;
    while turns < launch.probe_turns {
        turns++;
    }
    if turns != launch.probe_turns {
        store_word(CUT_LOOPS_WORD, 1u);
    }
}

fn div_ceil(count: u32, size: u32) -> u32 {
    return (count + size - 1) / size;
}
