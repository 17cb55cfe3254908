"""Adapters and masks: who is judged on them, and the types that a mask may have."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

MASKED = [
    f"attention/4q2kv-d64/mixed-short/bf16/{variant}/normal"
    for variant in ("masked", "masked/by-head/biased", "paged16/chunks24", "spans9/left20")
]


def test_an_adapter_from_before_masks_is_not_accused(judge, adapter):
    run = judge(adapter(""), "attention/4q2kv-d64/prefill-5/bf16/normal", *MASKED).expect(0)
    assert run.statuses == ["pass"] + ["unsupported"] * len(MASKED)


@pytest.mark.parametrize(
    ("body", "keywords"), [("tensors.get('mask')", ""), ("", "supports={'mask': ['random']}")]
)
def test_an_adapter_that_knows_of_masks_may_not_ignore_one(judge, adapter, body, keywords):
    judge(adapter(body, keywords), MASKED[0]).expect(1, "mask-ignored")


def test_sdpa_passes_under_every_kind_of_mask(judge):
    assert judge("sdpa-math", *MASKED).expect(0).statuses == ["pass"] * len(MASKED)


def test_a_mask_may_be_boolean(command):
    tensors = {
        "in.q": torch.zeros(1, 1, 1),
        "in.k": torch.ones(3, 1, 1),
        "in.v": torch.tensor([1.0, 100.0, 3.0]).view(3, 1, 1),
        "in.mask": torch.tensor([True, False, True]).view(1, 1, 1, 3),
    }
    save_file(tensors, "call.safetensors", {"case": json.dumps({"op": "attention"})})
    command("kernproof", "eval", "call.safetensors", "-o", "out.safetensors").expect(0)
    assert load_file(Path("out.safetensors"))["out.out"].item() == 2
