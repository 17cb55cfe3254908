//! Which device runs.

use kernproof_tests::{Run, kernproof};
use rstest::rstest;

use crate::Scratch;

const ID: &str = "merge_attention_states/2q1kv-d8/prefill-3/f32/parts2/normal";

#[rstest]
#[case("--backend=cpu --device=0", "--device is for the back ends cuda and wgpu")]
#[case("--backend=wgpu --device=99", "wgpu is unavailable")]
#[case("--backend=cuda --device=99", "cuda is unavailable")]
#[case("--device=99", "--device 99 is not a usable GPU")]
fn a_device_that_is_not_there_is_never_replaced(#[case] arguments: &str, #[case] phrase: &str) {
    kernproof!("run", ID).args(arguments.split(' ')).finish().expect(2, &[phrase]);
}

#[test]
#[ignore = "needs lavapipe"]
fn a_software_adapter_is_labelled_and_must_be_asked_for() {
    let adapters = kernproof_gpu::wgpu::adapters();
    let number = adapters.iter().position(|adapter| adapter.software).expect("no lavapipe");
    let device = format!("--device={number}");
    kernproof!("devices").finish().expect(0, &["software, used only with --backend wgpu"]);
    let mut unasked = kernproof!("run", ID, device);
    unasked.env("CUDA_VISIBLE_DEVICES", "").finish().expect(2, &["runs only with --backend wgpu"]);

    let scratch = Scratch::new();
    let mut asked = kernproof!("qualify", "cast/e2m1", "--tier=smoke", "--backend=wgpu", device);
    let run = asked.arg("-o").arg(scratch.path("q")).finish();
    assert!(run.stdout.lines().next().unwrap().contains("software"), "{run:?}");
    assert_eq!(scratch.summary("q")["backends"][0]["hardware"]["software"], true);
    for name in ["q/summary.md", "q/index.html"] {
        assert!(scratch.text(name).contains("ran on a software adapter, not on a GPU"), "{name}");
    }
}
