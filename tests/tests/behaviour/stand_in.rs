//! The `cuda` back end on machines that we do not have: real NVRTC wheels, and a stand-in for the
//! driver. It runs no kernel, so a call that gets as far as its launch is `wrong`.
//!
//! `scripts/test` installs the wheels: NVRTC 13.0 for the `python3` on PATH, and 12.1 where
//! `KERNPROOF_TEST_OLD_NVRTC` says.

#![cfg(target_os = "linux")]

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use kernproof_tests::{Finished, Run, kernproof};
use rstest::rstest;
use serde_json::{Value, json};

use crate::{Scratch, build, run};

const PLAIN: &str = "cast/e2m1/encode/edges";
const FENCED: &str = "rope_frequencies/plain-rope/head2200/fenced/normal";

/// The folder of the stand-in, and of the kernels that are compiled for it.
static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in");
    drop(std::fs::remove_dir_all(&folder));
    std::fs::create_dir_all(&folder).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", concat!(env!("CARGO_MANIFEST_DIR"), "/data/libcuda.c"), "-o"]);
    cc.arg(folder.join("libcuda.so")).finish().expect(0, &[]);
    folder
});

fn nvrtc(release: &str) -> PathBuf {
    if release == "12.1" {
        return std::env::var_os("KERNPROOF_TEST_OLD_NVRTC").expect("see scripts/test").into();
    }
    let script = "import nvidia.cu13 as wheel; print(*wheel.__path__, end='')";
    let wheel = Command::new("python3").args(["-c", script]).finish().expect(0, &[]).stdout;
    Path::new(&wheel).join("lib/libnvrtc.so.13")
}

/// The command on a GPU of this capability, whose driver runs this CUDA. NVRTC 12.1 comes first on
/// the library path, as a toolkit's would.
fn on_gpu(mut command: Command, sm: u32, cuda: u32) -> Command {
    let folders = [DRIVER.clone(), nvrtc("12.1").parent().unwrap().into()];
    command.env("LD_LIBRARY_PATH", std::env::join_paths(folders).unwrap());
    command.env("STAND_IN_SM", sm.to_string()).env("STAND_IN_CUDA", cuda.to_string());
    command.env("KERNPROOF_CACHE", &*DRIVER).env_remove("KERNPROOF_NVRTC");
    command
}

/// Whether a machine has no NVRTC but those of the test.
fn has_no_toolkit() -> bool {
    let listed = Command::new("/sbin/ldconfig").arg("-p").finish().stdout;
    !listed.contains("libnvrtc") && !Path::new("/usr/local/cuda").exists()
}

#[track_caller]
fn assert_launched(run: Finished, release: &str) {
    assert_eq!(run.expect(1, &[&format!(", NVRTC {release}")]).statuses(), ["wrong"]);
}

#[rstest]
#[case::the_first_that_fits(86, "12.1")]
#[case::fp8_on_ada(89, "13.0")]
#[case::fp8_on_hopper(90, "13.0")]
#[case::blackwell(100, "13.0")]
#[case::desktop_blackwell(120, "13.0")]
#[ignore = "needs NVRTC wheels"]
fn pythons_wheel_is_taken_if_the_toolkit_does_not_fit(#[case] sm: u32, #[case] release: &str) {
    assert_launched(on_gpu(run(&[PLAIN], "cuda"), sm, 13000).report(), release);
}

#[rstest]
#[case("12.1", 100, 13000, "cuda", "NVRTC 12.1 cannot compile for SM 10.0")]
#[case("12.1", 89, 12020, "cuda", "NVRTC 12.1 lacks the FP8 products of SM 8.9")]
#[case("13.0", 107, 13050, "cuda", "NVRTC 13.0 cannot compile for SM 10.7")]
#[case("13.0", 90, 12080, "cuda", "NVRTC 13.0 is newer than the driver, which runs CUDA 12.8")]
#[case("12.1", 90, 12000, "cuda:8.6", "NVRTC 12.1 is newer than the driver")]
#[ignore = "needs NVRTC wheels"]
fn a_named_library_that_does_not_fit_is_not_replaced(
    #[case] release: &str,
    #[case] sm: u32,
    #[case] cuda: u32,
    #[case] backend: &str,
    #[case] why: &str,
) {
    let mut command = on_gpu(run(&[PLAIN], backend), sm, cuda);
    let run = command.env("KERNPROOF_NVRTC", nvrtc(release)).report();
    assert_eq!(run.expect(2, &["is unavailable", "KERNPROOF_NVRTC", why]).statuses(), [""; 0]);
}

#[rstest]
#[case(107, 13050, "nvidia-cuda-nvrtc<13.6")]
#[case(120, 12080, "nvidia-cuda-nvrtc-cu12<12.10")]
#[ignore = "needs NVRTC wheels"]
fn if_none_fits_the_wheel_to_install_is_named(
    #[case] sm: u32,
    #[case] cuda: u32,
    #[case] wheel: &str,
) {
    if !has_no_toolkit() {
        return eprintln!("skipped: this machine's own NVRTC may fit");
    }
    let phrases = ["cuda is unavailable", "NVRTC 12.1 cannot", "NVRTC 13.0", wheel];
    on_gpu(run(&[PLAIN], "cuda"), sm, cuda).finish().expect(2, &phrases);

    let mut setup = Command::new("bash");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/setup");
    setup.args(["-c", r#"source "$0" && advised_wheel "$1""#, script]);
    setup.arg(kernproof!().get_program());
    assert_eq!(on_gpu(setup, sm, cuda).finish().expect(0, &[]).stdout.trim(), wheel);
}

#[test]
#[ignore = "needs NVRTC wheels"]
fn a_library_that_is_broken_is_passed_over() {
    let scratch = Scratch::new();
    scratch.file("libnvrtc.so.13", "not a library");
    // This one opens, but its second library is not beside it.
    std::os::unix::fs::symlink(nvrtc("13.0"), scratch.path("libnvrtc.so")).unwrap();
    let mut command = on_gpu(run(&[PLAIN], "cuda"), 86, 13000);
    command.env("LD_LIBRARY_PATH", std::env::join_paths([&DRIVER, scratch.0.path()]).unwrap());
    assert_launched(command.report(), "13.0");

    command = on_gpu(run(&[PLAIN], "cuda"), 86, 13000);
    command.env("KERNPROOF_NVRTC", scratch.path("libnvrtc.so"));
    command.finish().expect(2, &["NVRTC 13.0 cannot compile", "libnvrtc-builtins"]);
}

#[test]
#[ignore = "needs NVRTC wheels"]
fn an_older_gpu_is_emulated_with_ptx_that_the_driver_knows() {
    assert_launched(on_gpu(run(&[PLAIN], "cuda:8.6"), 90, 12010).report(), "12.1");
}

#[test]
#[ignore = "needs NVRTC wheels"]
fn a_fence_without_virtual_memory_is_unsupported() {
    assert_launched(on_gpu(run(&[FENCED], "cuda"), 86, 12020).report(), "12.1");
    let mut command = on_gpu(run(&[FENCED, PLAIN], "cuda"), 86, 12020);
    let run = command.env("STAND_IN_NO_VMM", "1").report().expect(1, &["virtual memory API"]);
    let status = |id| &run.records.iter().find(|record| record["id"] == id).unwrap()["status"];
    assert_eq!([status(FENCED), status(PLAIN)], ["unsupported", "wrong"]);
}

/// `bench` and `tune` time only right kernels, so this speaks to the worker.
#[test]
#[ignore = "needs NVRTC wheels"]
fn a_driver_before_570_times_a_call() {
    let case = build(PLAIN);
    let buffers = case.memory.buffers().iter().map(|buffer| buffer.bytes());
    let shape = |bytes: &[u8]| json!({"bytes": bytes.len(), "extents": [[0, bytes.len()]]});
    let mut request = json!(case.calls[0]);
    request["buffers"] = buffers.clone().map(shape).collect();
    request["time"] = true.into();
    let line = format!("{request}\n");
    let scratch = Scratch::new();
    let input = Vec::from_iter([line.as_bytes()].into_iter().chain(buffers)).concat();

    let mut worker = on_gpu(kernproof!("worker", "cuda"), 86, 12020);
    worker.stdin(File::open(scratch.file("request", input)).unwrap());
    let output = worker.finish().expect(0, &[]).stdout;
    let reply: Value = serde_json::from_str(output.lines().nth(1).unwrap()).unwrap();
    assert_eq!(reply["ms"], 0.25, "{reply}");
}
