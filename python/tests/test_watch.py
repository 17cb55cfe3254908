"""`watch` on small random models of transformers, with and without planted faults."""

import json
import textwrap
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers
from torch.nn import functional

import kernproof

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
ROWWISE = {"attention", "linear", "rms_norm", "rope"}
FAMILIES = {
    "llama": ({}, ROWWISE | {"gated_activation"}),
    "gemma2": ({"sliding_window": 4}, ROWWISE | {"gated_activation"}),
    "gpt_oss": ({"sliding_window": 4, "num_local_experts": 4}, ROWWISE | {"fused_moe"}),
    "mixtral": ({"sliding_window": 4}, ROWWISE | {"fused_moe"}),
    "gpt2": ({}, {"attention", "linear", "rms_norm", "gated_activation"}),
}


def small(family="llama", implementation="sdpa", dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family][0])
    options = {"attn_implementation": implementation, "dtype": dtype}
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def generate(model, is_padded=True):
    """Four steps. Returns the logits and the cache."""
    ids = torch.arange(2, 20).view(2, 9)
    ids[1, : 3 * is_padded] = 0
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    done = model.generate(ids, attention_mask=ids != 0, do_sample=False, **options)
    return [*done.logits, *(x for layer in done.past_key_values for x in layer[:2])]


def watched(model, **options):
    with kernproof.watch(model, quiet=True, **options) as seen:
        generate(model)
    return seen


@pytest.mark.parametrize(
    ("family", "implementation", "dtype"),
    [
        ("llama", "sdpa", torch.float32),
        ("llama", "eager", torch.bfloat16),
        ("gemma2", "eager", torch.bfloat16),
        ("gpt_oss", "eager", torch.bfloat16),
        ("mixtral", "sdpa", torch.float16),
        ("gpt2", "eager", torch.bfloat16),
    ],
)
def test_a_right_model_is_not_accused_and_not_changed(family, implementation, dtype):
    model = small(family, implementation, dtype)
    alone, call = generate(model), torch.nn.Module.__call__
    with kernproof.watch(model, everything=True) as seen:
        assert all(map(torch.equal, generate(model), alone))
    assert seen.first_wrong is None, seen
    assert {call.op for call in seen.calls} == FAMILIES[family][1]
    assert [call.step for call in seen.calls if call.op == "attention"] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert all(
        one.op.endswith(("RotaryEmbedding", "Norm", "Router", "WordEmbedding"))
        for one in seen.not_judged
    )
    if family == "llama":
        assert ('"scores": "bf16"' in str(seen)) == (implementation == "eager")
    assert torch.nn.Module.__call__ is call and not Path("kernproof-watch").exists()


def spoil_call(module, number):
    calls = iter(range(1000))

    def hook(module, args, y):
        if next(calls) == number:
            y[..., 5] += y.abs().max() / 4

    module.register_forward_hook(hook)


@pytest.mark.parametrize(
    ("family", "name", "op"),
    [
        ("llama", "model.layers.1.input_layernorm", "rms_norm"),
        ("llama", "model.layers.1.mlp.down_proj", "linear"),
        ("llama", "model.layers.0.mlp.act_fn", "gated_activation"),
        ("gpt_oss", "model.layers.1.mlp.experts", "fused_moe"),
        ("gpt2", "transformer.h.1.attn.c_attn", "linear"),
        ("gpt2", "transformer.h.1.ln_2", "rms_norm"),
    ],
)
def test_a_fault_in_one_call_is_found_and_saved(command, family, name, op):
    model = small(family, "eager", torch.bfloat16)
    spoil_call(model.get_submodule(name), 2)
    seen = watched(model)
    (wrong,) = [call for call in seen.calls if not call.verdict.ok]
    assert (wrong.module, wrong.step, wrong.op) == (name, 2, op) and wrong is seen.first_wrong
    command("kernproof", "verify", wrong.file).expect(1, "channel 5")


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_custom_attention_function_is_judged_and_its_fault_named(command, is_padded):
    def attend(module, q, k, v, mask, scaling, **options):
        scaling = 1.0 if module.layer_idx == 1 and k.shape[2] > 9 else scaling
        return ALL["sdpa"](module, q, k, v, mask, scaling=scaling, **options)

    ALL = transformers.AttentionInterface()
    transformers.AttentionInterface.register("mine", attend)
    transformers.AttentionMaskInterface.register("mine", transformers.masking_utils.sdpa_mask)
    model = small("llama", "mine", torch.bfloat16)
    with kernproof.watch(model) as seen:
        generate(model, is_padded)
    wrong = seen.first_wrong
    assert (wrong.module, wrong.step) == ("model.layers.1.self_attn", 1)
    assert wrong.verdict.causes == ["scale-missing"]
    command("kernproof", "verify", wrong.file).expect(1, "scale-missing")


def test_a_fault_is_named_through_the_noise_of_eager_attention(monkeypatch):
    source = transformers.models.gpt_oss.modeling_gpt_oss
    eager = source.eager_attention_forward

    def one_too_wide(module, q, k, v, mask, **options):
        return eager(
            module, q, k, v, torch.maximum(mask, mask.roll(-1, 3).tril() + mask.triu(1)), **options
        )

    monkeypatch.setattr(source, "eager_attention_forward", one_too_wide)
    model = small("gpt_oss", "eager", torch.bfloat16)
    with kernproof.watch(model) as seen:
        model(torch.arange(2, 20)[None])
    assert seen.first_wrong.verdict.causes == ["window-one-too-wide"], seen


def test_a_rope_that_turns_backwards_is_found(monkeypatch):
    source = transformers.models.llama.modeling_llama
    rotate = source.rotate_half
    monkeypatch.setattr(source, "rotate_half", lambda x: -rotate(x))
    wrong = watched(small()).first_wrong
    assert (wrong.module, wrong.step, wrong.op) == ("model.layers.0.self_attn", 0, "rope")


def test_what_only_looks_like_a_known_module_is_listed_and_not_accused():
    class Adapted(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.shift

    adapted = Adapted(8, 8)
    adapted.shift = torch.nn.Parameter(torch.ones(8))
    steered = torch.nn.Linear(8, 8)
    steered.register_forward_pre_hook(lambda module, args: args[0] + 1)
    # It has the attributes of Gemma's norm, but adds nothing to its weight.
    moshi = transformers.models.moshi.modeling_moshi.MoshiRMSNorm(8)
    model = torch.nn.Sequential(adapted, steered, torch.nn.SiLU(True), moshi, torch.nn.PReLU())
    with kernproof.watch(model) as seen:
        model(torch.randn(3, 8)).sum().backward()
    assert [(call.module, call.verdict.ok) for call in seen.calls] == [("1", True), ("2", True)]
    assert [list(one.modules) for one in seen.not_judged] == [["0"], ["3"], ["4"]]


def test_only_the_given_model_is_watched_also_on_another_thread_and_under_autocast():
    model, other = small(), small()
    spoil_call(other.lm_head, 0)

    def run():
        with torch.autocast("cpu"):
            generate(other), generate(model)

    with kernproof.watch(model, everything=True) as seen:
        thread = threading.Thread(target=run)
        thread.start(), thread.join()
    assert seen.first_wrong is None, seen
    assert [call.step for call in seen.calls if call.module == "lm_head"] == [0, 1, 2, 3]


def test_a_long_run_is_sampled():
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8)), torch.ones(1, 8)
    with kernproof.watch(model) as seen:
        while "not sampled" not in str(seen) or ", 0 not sampled" in str(seen):
            model(x)
    assert seen.calls and seen.first_wrong is None


def test_it_steps_aside_under_compile_and_capture(monkeypatch):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU()), torch.ones(1, 8)
    options = {"backend": "eager", "fullgraph": True}
    for compiled in torch.compile(model, **options), torch.compile(lambda x: model(x), **options):
        with pytest.warns(UserWarning, match="torch.compile"), kernproof.watch(model) as seen:
            y = compiled(x)
        assert torch.equal(y, model(x)) and not seen.calls and "steps aside" in str(seen)

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.warns(UserWarning, match="captured"), kernproof.watch(model) as seen:
        model(x)
    assert not seen.calls


def test_one_line_registers_a_function_whose_precision_is_then_measured():
    @kernproof.watched("attention", layout="bhsd", names={"factor": "scale"}, causal=True)
    def attend(q, k, v, factor, diagonal=0):
        hidden = torch.ones(24, 24).triu(1 + diagonal).bool()
        return (q @ k.mT * factor).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    torch.manual_seed(0)
    q, k, v = (4 * torch.randn(3, 2, 2, 24, 32)).bfloat16()
    with kernproof.watch(everything=True) as seen:
        attend(q, k, v, 0.2), attend(q, k, v, 0.2, diagonal=1)
        functional.scaled_dot_product_attention(q[0], k[0], v[0], is_causal=True)
    assert [call.verdict.causes for call in seen.calls] == [[], ["causal-one-ahead"], []]
    assert (seen.first_wrong.module, seen.first_wrong.step) == ("attend", 1)

    misspelt = kernproof.watched("rms_norm", esp=1)(lambda x: x)
    with kernproof.watch() as seen:
        misspelt(q)
    assert not seen.calls and "unknown key `esp`" in str(seen)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"html": "missing/page.html"}, "cannot write"), ({"precision": {"pp": "bf16"}}, "pp")],
)
def test_bad_options_are_refused_before_the_model_runs(options, message):
    with pytest.raises(ValueError, match=message), kernproof.watch(**options):
        pytest.fail("it ran")


def test_the_command_watches_a_script_and_writes_the_reports(command):
    Path("helper.py").write_text("FACTOR = 1.1")
    script = """
        import sys, torch, helper
        from torch.nn.functional import scaled_dot_product_attention
        assert __name__ == "__main__" and sys.argv[1:] == ["--html", "-x"]
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.PReLU())
        x = model(torch.randn(1, 2, 5, 64))
        scaled_dot_product_attention(x, x, x)
        model[0].register_forward_hook(lambda module, args, y: y * helper.FACTOR)
        model(x)
        raise KeyError("its own")
    """
    Path("serve.py").write_text(textwrap.dedent(script))
    flags = ["--jsonl=r.jsonl", "--junit=r.xml", "--html=r.html", "--markdown=r.md", "--save=bad"]
    run = command("kernproof", "watch", *flags, "serve.py", "--html", "-x")
    run.expect(1, "first wrong call: 0, step 1", "constant-factor", "PReLU", "'its own'")
    records = map(json.loads, Path("r.jsonl").read_text().splitlines())
    assert [record["status"] for record in records] == ["pass", "unsupported", "pass", "wrong"]
    assert len(ElementTree.parse("r.xml").findall(".//failure")) == 1
    assert all("constant-factor" in Path(name).read_text() for name in ("r.html", "r.md"))
    command("kernproof", "verify", "bad").expect(1, "constant-factor")
    command("kernproof", "watch", "absent.py").expect(2, "absent.py")


def test_a_script_in_which_nothing_is_judged_does_not_pass(command):
    Path("idle.py").write_text("print('hello')")
    command("kernproof", "watch", "idle.py").expect(2, "hello", "no call was judged")


def test_a_model_from_the_hub_is_not_accused():
    name = "distilbert/distilgpt2"
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager"}
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    except OSError:
        pytest.skip("the model cannot be downloaded")
    seen = watched(model)
    assert seen.first_wrong is None and sum(call.op == "attention" for call in seen.calls) >= 6


PUBLISHED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        "attention": "model.layers.7.self_attn",
        "rms_norm": "model.layers.7.input_layernorm",
        "linear": "model.layers.7.mlp.down_proj",
    },
    "openai-community/gpt2": {
        "attention": "transformer.h.7.attn",
        "rms_norm": "transformer.h.7.ln_2",
        "linear": "transformer.h.7.mlp.c_proj",
    },
}


def published(name, implementation, dtype):
    options = {"attn_implementation": implementation, "dtype": dtype}
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    except OSError:
        pytest.skip("the model cannot be downloaded")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_is_not_accused(name, implementation, dtype):
    seen = watched(published(name, implementation, dtype))
    assert seen.first_wrong is None, seen
    judged = {(call.op, call.module) for call in seen.calls}
    assert judged >= set(PUBLISHED[name].items())


@pytest.mark.parametrize("op", ["attention", "rms_norm", "linear"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_fault_in_a_published_model_is_found_at_its_module_and_step(name, op):
    def attend(module, q, k, v, mask, scaling, **options):
        if op == "attention" and module is faulty and k.shape[2] == 11:
            scaling *= 1.25
        return transformers.AttentionInterface()["sdpa"](
            module, q, k, v, mask, scaling=scaling, **options
        )

    transformers.AttentionInterface.register("planted", attend)
    transformers.AttentionMaskInterface.register("planted", transformers.masking_utils.sdpa_mask)
    model = published(name, "planted", torch.bfloat16)
    faulty = model.get_submodule(PUBLISHED[name][op])
    if op != "attention":
        spoil_call(faulty, 2)
    # A sample depends on the clock, and may skip a step on a busy machine.
    wrong = watched(model, everything=True).first_wrong
    assert (wrong.op, wrong.module, wrong.step) == (op, PUBLISHED[name][op], 2)
