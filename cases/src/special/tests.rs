use rstest::rstest;

use crate::{Case, Catalog, Instance, Tag};

fn case(variant: &str) -> anyhow::Result<Case> {
    Catalog::load(&[])?.unlisted(&format!("attention/4q2kv-d8/batch-3x2of5/{variant}/normal"))
}

fn input(Instance { memory, calls }: &Instance, name: &str) -> Vec<f64> {
    memory.tensor(&calls[0].inputs[name]).unwrap().to_vec()
}

#[rstest]
#[case("f16/values=v.zeros", 0.0)]
#[case("f16/values=v.subnormal", 1023.0 / (1 << 24) as f64)]
#[case("f16/values=v.tiny", 2.0 / (1 << 24) as f64)]
#[case("f32/values=v.small", 1.0 / (1 << 15) as f64)]
#[case("f16/values=v.large", 65504.0)]
#[case("bf16/values=v.large", 65280.0)]
#[case("f32/values=k+v.huge", 1e6)]
#[case("bf16/kv-e4m3/values=v.huge", 448.0)]
fn special_values_have_the_size_that_they_name(#[case] variant: &str, #[case] largest: f64) {
    let values = input(&case(variant).unwrap().build(0).unwrap(), "v");
    assert_eq!(values.iter().fold(0.0, |top, x| x.abs().max(top)), largest);
}

#[test]
fn unused_slots_of_a_cache_stay_nan() {
    let built = case("bf16/paged4/nan/values=k.zeros").unwrap().build(0).unwrap();
    let (zeros, others): (Vec<f64>, Vec<f64>) =
        input(&built, "k_cache").into_iter().partition(|x| *x == 0.0);
    assert_eq!(zeros.len(), (5 + 6 + 7) * 2 * 8);
    assert!(others.iter().all(|x| x.is_nan()));
}

#[rstest]
#[case("padded", [96, 24, 1], &[Tag::OddStrides])]
#[case("transposed", [8, 48, 1], &[Tag::OddStrides])]
#[case("column-major", [32, 1, 4], &[Tag::OddStrides])]
#[case("unaligned", [36, 9, 1], &[Tag::Unaligned, Tag::OddStrides])]
#[case("far-bytes", [1 << 28, 8, 1], &[Tag::HugeOffsets, Tag::OddStrides])]
#[case("far-elements", [1 << 29, 8, 1], &[Tag::HugeOffsets, Tag::OddStrides])]
#[case("far-heads", [8, 715827968, 1], &[Tag::HugeOffsets, Tag::OddStrides])]
fn a_moved_tensor_keeps_its_values(
    #[case] place: &str,
    #[case] strides: [usize; 3],
    #[case] tags: &[Tag],
) {
    let moved = case(&format!("bf16/place=q.{place}")).unwrap();
    let built = moved.build(0).unwrap();
    let own = &built.calls[0].inputs["q"].strides;
    assert!(place == "padded" && own[0] > strides[0] || *own == strides, "{own:?}");
    assert_eq!(input(&built, "q"), input(&Tag::OddStrides.lifted(&moved).build(0).unwrap(), "q"));
    assert!(built.memory.resident_bytes() < 50_000);
    assert_eq!(moved.tags(), tags);
}

#[test]
fn nan_fills_the_keys_of_one_request_but_not_a_prefix_that_it_shares() {
    let case = case("bf16/paged2/shared2/values=v.nan").unwrap();
    let Instance { memory, calls } = case.build(0).unwrap();
    let nan = case.nan_request(&calls[0], &memory).unwrap().unwrap();
    assert_eq!(nan.request.tokens, 2..4);
    let values = input(&Instance { memory: nan.memory, calls }, "v_cache");
    assert_eq!(values.iter().filter(|x| x.is_nan()).count(), (6 - 2) * 2 * 8);
}

#[rstest]
#[case("values=zeros", "not of the form TENSOR.KIND")]
#[case("values=k.zero", "did you mean `zeros`?")]
#[case("values=out.zeros", "unknown tensor `out`")]
#[case("values=sinks.zeros", "the call has no `sinks`")]
#[case("values=cu_seqlens_q.zeros", "has the type i32")]
#[case("paged4/write/values=q.zeros", "the case makes 2")]
#[case("place=cu_seqlens_q.padded", "needs 2 axes")]
fn what_cannot_be_done_is_refused(#[case] variant: &str, #[case] phrase: &str) {
    let error = case(variant).and_then(|case| case.build(0)).err().unwrap();
    assert!(format!("{error:#}").contains(phrase), "{error:#}");
}
