"""The ready adapters for libraries that need no GPU."""

import os

import pytest

from kernproof.adapters._libraries import LIBRARIES

# In f32 these kernels round nothing that would need a declaration.
ATTENTION = [
    f"attention/4q2kv-d64/{shape}/f32/{rest}"
    for shape, rest in [
        ("prefill-70", "ladder"),
        ("chunk-5of90", "paged16/normal"),
        ("decode-33", "paged16/hnd/ladder"),
        ("mixed-short", "window_left=9/padded/ladder"),
    ]
]
TOPK = "topk/latent-1h/around-100/top100/normal"
OTHERS = {
    "ggml": [
        TOPK,
        "cast/bf16/encode/edges",
        "kv_cache_write/4q2kv-d64/mixed-short/f16/paged16/holes/normal",
        "fused_moe/e5-top2-h256-n128/tokens-9/bf16/unquantized/normal",
    ],
    "mlx": [TOPK, "cast/bf16/encode/edges", "cast/e4m3fn/decode/edges"],
}


def need(library):
    """CI installs every one of them, so there a missing one fails its test."""
    if LIBRARIES[library].installed() is None and not os.environ.get(
        "KERNPROOF_TEST_ALL_LIBRARIES"
    ):
        pytest.skip(f"{library} is not installed")


@pytest.mark.parametrize(
    "name", ["ggml", "mlx", "onnxruntime", "onnxruntime-gqa", "onnxruntime-mha"]
)
def test_a_library_passes_in_f32(judge, name):
    need(name.split("-")[0])
    cases = ATTENTION + OTHERS.get(name, [])
    assert judge(name, *cases).expect(0).statuses == ["pass"] * len(cases)


def test_the_f16_sum_of_ggml_is_caught(judge):
    need("ggml")
    case = "attention/llama3-8b/decode-4099/f16/paged16/flat"
    judge("ggml", case, "--no-known-failures").expect(1, "sum-stalls", "34% too small")
    assert judge("ggml", case).expect(0).statuses == ["known-failure"]


def test_the_padding_keys_of_ggml_are_caught(judge):
    need("ggml")
    cases = [f"attention/4q2kv-d64/prefill-{n}/f32/non-causal/softcap5/normal" for n in (63, 65)]
    assert judge("ggml", *cases, "--no-known-failures").expect(1).statuses == ["pass", "wrong"]


def test_a_side_input_is_converted_exactly_or_refused():
    import torch

    import kernproof
    from kernproof.adapters._shared import exactly

    assert exactly(torch.tensor([1.5, -torch.inf]), torch.half, "sinks").dtype == torch.half
    with pytest.raises(kernproof.Unsupported, match="would round them"):
        exactly(torch.tensor([1.5, 0.1]), torch.half, "sinks")


def test_the_layers_of_transformers_pass(judge):
    need("transformers")
    run = judge("transformers", "rms_norm", "gated_activation", "rope", "rope_frequencies")
    passed = {record["op"] for record in run.expect(0).records if record["status"] == "pass"}
    assert passed == {"rms_norm", "gated_activation", "rope", "rope_frequencies"}


def passed_ids(run):
    return [record["id"] for record in run.expect(0).records if record["status"] == "pass"]


def test_the_experts_and_routers_of_transformers_pass(judge):
    need("transformers")
    passed = "\n".join(passed_ids(judge("transformers", "moe_route", "fused_moe")))
    for part in (
        "fused_moe/",
        "/hashed/",
        "/gemma4-26b-moe/",
        "/deepseek-v4-flash-moe/",
    ):
        assert part in passed


def test_ggml_passes_in_each_of_its_weight_formats(judge):
    need("ggml")
    passed = passed_ids(judge("ggml", "linear", "weight_dequantize"))
    for op in "linear", "weight_dequantize":
        for weights in "q8_0", "q4_0", "q4_k", "q6_k":
            assert any(id.startswith(f"{op}/") and f"/w-{weights}/" in id for id in passed)


def test_the_linear_of_torch_passes(judge):
    cases = ["linear/n200-k328/tokens-19/bf16/bias/normal", "linear/n64-k4096/tokens-5/bf16/flat"]
    assert passed_ids(judge("torch-linear", *cases)) == cases


def test_the_recurrent_layers_of_transformers_pass(judge):
    need("transformers")
    ops = "gated_delta_rule", "selective_scan", "causal_conv1d"
    passed = passed_ids(judge("transformers", *ops))
    assert {case.partition("/")[0] for case in passed} == set(ops)
