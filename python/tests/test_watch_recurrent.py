"""`watch` on the recurrent layers of transformers' models."""

import functools
import sys

import pytest
import torch
import transformers

import kernproof
from kernproof._hub import function_of

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "eos_token_id": None}
DELTA = {
    "intermediate_size": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
FAMILIES = {
    "qwen3_5_text": DELTA,
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 16, "chunk_size": 32},
}


def small(family, dtype):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def generate(model):
    """A prefill of more than one chunk, and three steps of decode."""
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ids = torch.arange(140).view(2, 70) % 61 + 2
    return torch.cat(model.generate(ids, do_sample=False, **options).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "op"), [("qwen3_5_text", "gated_delta_rule"), ("mamba2", "selective_scan")]
)
def test_a_right_layer_is_judged_at_every_step(family, op, dtype):
    model = small(family, dtype)
    alone = generate(model)
    with kernproof.watch(model, everything=True) as seen:
        assert torch.equal(generate(model), alone)
    assert seen.first_wrong is None, seen
    for own in op, "causal_conv1d":
        assert {call.step for call in seen.calls if call.op == own} == {0, 1, 2, 3}, seen
    assert any(call.module.endswith((".linear_attn.norm", ".mixer.norm")) for call in seen.calls)


def loses_its_state(function):
    return lambda *args, initial_state, **kwargs: function(*args, initial_state=None, **kwargs)


def reverses_its_taps(function):
    return lambda x, state, weight, *args, **kw: function(x, state, weight.flip(1), *args, **kw)


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("torch_recurrent_gated_delta_rule", loses_its_state, "initial-state-ignored"),
        ("causal_conv1d_update", reverses_its_taps, "taps-reversed"),
    ],
)
def test_a_fault_in_decode_is_named(monkeypatch, name, fault, cause):
    model = small("qwen3_5_text", torch.bfloat16)
    # As it is drawn, the layer forgets its state within one token.
    model.model.layers[0].linear_attn.A_log.data.fill_(-3)
    source = sys.modules[type(model).__module__]
    right = function_of(getattr(source, name))
    monkeypatch.setattr(source, name, functools.wraps(right)(fault(right)))
    with kernproof.watch(model, quiet=True) as seen:
        generate(model)
    wrong = seen.first_wrong
    assert wrong, str(seen)
    assert (wrong.module, wrong.step) == ("model.layers.0.linear_attn", 1)
    assert cause in wrong.verdict.causes
