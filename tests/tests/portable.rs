//! The `wgpu` back end on the first adapter, which is lavapipe where there is no GPU.

use anyhow::Result;
use kernproof_gpu::wgpu::{Wgpu, adapters};
use kernproof_gpu::{Backend, Unsupported};
use kernproof_reference::call::{Call, Views};
use kernproof_reference::{DType, Memory, Params};
use kernproof_tests::{Run, kernproof};
use libtest_mimic::{Arguments, Completion, Trial};
use serde_json::json;

macro_rules! named {
    ($($test:ident),* $(,)?) => { [$((stringify!($test), $test as fn())),*] };
}

fn main() {
    let has_adapter = !adapters().is_empty();
    let tests = named![
        every_smoke_case_passes,
        a_call_may_span_several_bindings_and_dispatches,
        batches_of_scratch_change_no_result,
        a_limit_that_is_exceeded_is_named,
        loops_that_the_driver_cuts_give_no_result,
        a_lost_device_is_an_error,
        work_that_is_aborted_in_silence_is_a_lost_device,
        an_adapter_that_does_not_exist_is_refused,
    ];
    let trials = tests.map(|(name, test)| {
        Trial::ignorable_test(name, move || {
            if !has_adapter {
                return Ok(Completion::ignored_with("no Vulkan, Metal or DX12 adapter was found"));
            }
            test();
            Ok(Completion::Completed)
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit();
}

/// Runs `topk` with k = 1 on rows whose best columns are known, and checks that it finds them.
fn select(backend: &mut Wgpu, rows: usize, columns: usize) -> Result<()> {
    let best = Vec::from_iter((1..=rows).map(|row| (row * columns / rows - 1) as f64));
    let row = |best: &f64| Vec::from_iter((0..columns).map(|at| -(at as f64 - best).abs()));
    let mut memory = Memory::default();
    let values = Vec::from_iter(best.iter().flat_map(row));
    let logits = memory.add_values(DType::F32, &[rows, columns], &values)?;
    let params = Params::from_iter([("k".into(), 1.into())]);
    let mut call = Call::new("topk", &params, [("logits".into(), logits)].into(), &memory)?;
    call.allocate_outputs(&mut memory)?;
    backend.run(&call, &mut memory)?;
    assert_eq!(memory.tensor(call.output("indices")?)?.to_vec(), best);
    Ok(())
}

fn refusal(outcome: Result<()>) -> String {
    outcome.unwrap_err().downcast::<Unsupported>().unwrap().0
}

fn every_smoke_case_passes() {
    let run = kernproof!("run", "--backend=wgpu", "--deny-unsupported").report().expect(0, &[]);
    let listing = kernproof!("list").finish();
    assert_eq!(run.statuses(), vec!["pass"; listing.stdout.lines().count()]);
    assert_eq!(run.stdout.contains("software adapter"), adapters()[0].software);
}

fn with_small_bindings() -> Wgpu {
    let backend = Wgpu::open_within(None, |limits| {
        limits.max_storage_buffer_binding_size = 1 << 16;
        limits.max_storage_buffers_per_shader_stage = 4;
        limits.max_compute_workgroups_per_dimension = 7;
    });
    backend.unwrap()
}

fn a_call_may_span_several_bindings_and_dispatches() {
    select(&mut with_small_bindings(), 50, 1001).unwrap();
}

fn batches_of_scratch_change_no_result() {
    let mut backends = [Wgpu::open(None).unwrap(), with_small_bindings()];
    let lossy = json!({"p_qdq": "fp8", "skip_softmax_threshold": 0.9, "kv_tile": 16, "q_tile": 7});
    let attention: &[(_, &[usize])] =
        &[("q", &[200, 3, 16]), ("k", &[200, 1, 16]), ("v", &[200, 1, 16])];
    let indexer: &[(_, &[usize])] =
        &[("q", &[30, 2, 16]), ("weights", &[30, 2]), ("k", &[300, 16])];
    for (op, params, shapes) in
        [("attention", lossy, attention), ("indexer_topk", json!({"k": 5}), indexer)]
    {
        let [whole, batched] = backends.each_mut().map(|backend| {
            let mut memory = Memory::default();
            let mut inputs = Views::from_iter(shapes.iter().map(|(name, shape)| {
                let values = (0..shape.iter().product()).map(|at: usize| ((at * at) as f64).sin());
                (
                    name.to_string(),
                    memory.add_values(DType::BF16, shape, &Vec::from_iter(values)).unwrap(),
                )
            }));
            for name in ["cu_seqlens_q", "cu_seqlens_k"].into_iter().filter(|_| op == "attention") {
                inputs.insert(
                    name.into(),
                    memory.add_values(DType::I32, &[3], &[0.0, 60.0, 200.0]).unwrap(),
                );
            }
            let mut call = Call::new(op, params.as_object().unwrap(), inputs, &memory).unwrap();
            call.allocate_outputs(&mut memory).unwrap();
            backend.run(&call, &mut memory).unwrap();
            Vec::from_iter(call.outputs.values().map(|view| memory.tensor(view).unwrap().to_vec()))
        });
        assert!(whole == batched, "{op}");
    }
}

fn a_limit_that_is_exceeded_is_named() {
    let reason = refusal(select(&mut with_small_bindings(), 70, 1001));
    assert!(reason.contains("max_storage_buffer_binding_size is 65536"), "{reason}");

    let backend = Wgpu::open_within(None, |limits| limits.max_compute_workgroup_storage_size = 256);
    let reason = refusal(select(&mut backend.unwrap(), 1, 8));
    assert!(reason.contains("max_compute_workgroup_storage_size is 256"), "{reason}");
}

fn loops_that_the_driver_cuts_give_no_result() {
    let outcome = select(&mut Wgpu::open(None).unwrap(), 1, 1 << 20);
    if outcome.is_err() {
        assert!(adapters()[0].software);
        assert!(refusal(outcome).contains("65,535 loop turns"));
    }
}

fn a_lost_device_is_an_error() {
    let mut backend = Wgpu::open(None).unwrap();
    select(&mut backend, 2, 8).unwrap();
    backend.lose_device();
    for _ in 0..2 {
        let error = format!("{:#}", select(&mut backend, 2, 8).unwrap_err());
        assert!(error.starts_with("the device was lost"), "{error}");
    }
}

fn work_that_is_aborted_in_silence_is_a_lost_device() {
    let mut backend = with_small_bindings();
    let mut abort = |number| {
        backend.abort_submission(number);
        select(&mut backend, 10, 20).err().map(|error| format!("{error:#}"))
    };
    // The upload, two dispatches, the status and the download.
    let endings = ["a transfer", "3 of 10 workgroups ended", "7 of 10 workgroups ended"];
    for (number, ending) in endings.into_iter().chain(["a transfer"; 2]).enumerate() {
        let error = abort(number).unwrap();
        assert!(error.starts_with("the device was lost") && error.ends_with(ending), "{error}");
    }
    assert_eq!(abort(5), None);
}

fn an_adapter_that_does_not_exist_is_refused() {
    let error = Wgpu::open(Some(99)).err().unwrap().to_string();
    assert!(error.starts_with("there is no adapter 99"), "{error}");
}
