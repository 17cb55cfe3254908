"""`check`, `assert_conforms`, `assert_sdpa` and `expected`, on the caller's own tensors."""

import re
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import kernproof

NAN = torch.nan


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def qkv(batch=2, heads=4, queries=9, keys=None, size=16, kv_heads=None, dtype=torch.bfloat16):
    kv = batch, kv_heads or heads, keys or queries, size
    return [torch.randn(shape).to(dtype) for shape in ((batch, heads, queries, size), kv, kv)]


def attention(q, k, v, out, params=None, layout="bhsd", **more):
    inputs = {"q": q, "k": k, "v": v, **more}
    return kernproof.check("attention", inputs, {"out": out}, params, layout=layout)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_one_dropped_key_of_4097_is_caught_where_assert_close_passes(dtype):
    q, k, v = qkv(batch=1, heads=8, queries=1, keys=4097, size=64, dtype=dtype)
    right, dropped = sdpa(q, k, v), sdpa(q, k[:, :, :-1], v[:, :, :-1])
    torch.testing.assert_close(dropped, right, atol=1e-2, rtol=1e-2)
    kernproof.assert_sdpa(right, q, k, v)
    with pytest.raises(AssertionError, match="WRONG attention"):
        kernproof.assert_sdpa(dropped, q, k, v)


@pytest.mark.parametrize(
    ("shapes", "mask", "options"),
    [
        (["2 4 5 8", "2 4 9 8", "2 4 9 16"], None, {"is_causal": True}),
        (["2 4 9 8", "2 2 5 8", "2 2 5 8"], None, {"is_causal": True, "enable_gqa": True}),
        (["2 6 5 8", "2 2 9 8", "2 3 9 8"], None, {"enable_gqa": True, "scale": 0.7}),
        (["2 4 5 8", "1 1 9 8", "1 1 9 8"], "5 9", {}),
        (["1 1 5 8", "2 4 9 8", "2 4 9 8"], "2 1 1 9", {}),
        (["3 5 8", "3 9 8", "3 9 8"], "3 5 9", {}),
        (["5 8", "9 8", "9 8"], "5 1", {}),
        (["2 3 4 5 8", "1 3 4 9 8", "2 1 4 9 8"], "3 1 5 9", {}),
    ],
)
@pytest.mark.parametrize("is_boolean", [False, True])
def test_assert_sdpa_means_what_pytorch_does(shapes, mask, options, is_boolean):
    q, k, v, mask = (x and torch.randn(*map(int, x.split())) for x in (*shapes, mask))
    mask = mask > -0.7 if is_boolean and mask is not None else mask
    out = sdpa(q, k, v, mask, **options)
    kernproof.assert_sdpa(out, q, k, v, mask, **options)
    with pytest.raises(AssertionError, match="constant-factor"):
        kernproof.assert_sdpa(out * 1.02, q, k, v, mask, **options)


def as_numpy(x):
    import ml_dtypes

    return x.float().numpy().astype(ml_dtypes.bfloat16)


def as_jax(x):
    return pytest.importorskip("jax.numpy").asarray(as_numpy(x))


def as_mlx(x):
    mx = pytest.importorskip("mlx.core")
    return mx.array(x.mT.float().numpy()).astype(mx.bfloat16).swapaxes(2, 3)


def reversed_in_memory(x):
    return as_numpy(x.flip(2))[:, :, ::-1]


def padded_in_memory(x):
    return torch.cat([x, x * NAN], dim=3).requires_grad_()[..., : x.shape[3]]


@pytest.mark.parametrize("kind", [as_numpy, as_jax, as_mlx, reversed_in_memory, padded_in_memory])
def test_each_kind_of_array_gets_the_same_verdict(kind):
    q, k, v = qkv()
    for out, causes in (sdpa(q, k, v, is_causal=True), []), (sdpa(q, k, v), ["causal-ignored"]):
        verdict = attention(*map(kind, (q, k, v, out)), {"causal": True})
        assert (verdict.ok, verdict.causes) == (not causes, causes)
        assert str(verdict) == str(attention(q, k, v, out, {"causal": True}))


def test_layouts_and_their_mix_ups():
    q, k, v = qkv(heads=6, queries=6)
    out = sdpa(q, k, v)
    bshd = [x.transpose(1, 2).contiguous() for x in (q, k, v, out)]
    packed = [x[0] for x in bshd]
    assert attention(*bshd, layout="bshd").ok and attention(*packed, layout=None).ok
    longer = [torch.cat([x, x], dim=2) for x in (q, k, v, out)]
    for tensors, layout in [
        (bshd, "bhsd"),
        ((q, k, v, out), "bshd"),
        ((q, k, v, out), None),
        ((q, k, v, bshd[3]), "bhsd"),
        ((*longer[:3], longer[3].transpose(1, 2) * 2), "bhsd"),
        ((q[0], k[0], v[0], out[0]), None),
    ]:
        with pytest.raises(ValueError, match="layout"):
            attention(*tensors, layout=layout)

    out[1, 2, 3, 4] += 1
    assert "the worst element is out[1, 2, 3, 4]" in str(attention(q, k, v, out))


@pytest.mark.parametrize("side", ["left", "right"])
def test_rows_of_padding_may_hold_nan(side):
    tokens = 9
    q, k, v = qkv(queries=tokens)
    is_real = torch.ones(2, tokens, dtype=torch.bool)
    is_real[1, slice(4) if side == "left" else slice(-4, None)] = False
    mask = is_real[:, None, None] & torch.ones(tokens, tokens, dtype=torch.bool).tril()
    tensors = [sdpa(q, k, v, mask), q, k, v]
    for x in tensors:
        x.transpose(1, 2)[~is_real] = NAN
        if side == "left" or x is v:
            kernproof.assert_sdpa(*tensors, mask)

    tensors[0][1, 3, tokens // 2] = NAN
    with pytest.raises(AssertionError, match="NaN"):
        kernproof.assert_sdpa(*tensors, mask)
    v[0, 0, 0, 0] = NAN
    with pytest.raises(ValueError, match="is NaN, and the call uses it"):
        kernproof.assert_sdpa(*tensors, mask)


def test_nan_outside_the_chosen_tokens_must_be_padding_too():
    q, k, v = qkv(batch=1, queries=6000, keys=3, size=256)
    mask = (torch.arange(6000) >= 2000)[:, None]
    out = sdpa(q, k, v).masked_fill(~mask, NAN)
    kernproof.assert_sdpa(out, q, k, v, mask)
    out[0, 1, 4001, 7] = NAN
    with pytest.raises(AssertionError, match="NaN"):
        kernproof.assert_sdpa(out, q, k, v, mask)


def test_packed_tensors_may_end_in_rows_of_nan():
    tensors = qkv(batch=1)
    packed = [x[0].transpose(0, 1) for x in (*tensors, sdpa(*tensors))]
    offsets = {"cu_seqlens_q": [0, 9], "cu_seqlens_k": [0, 9]}
    assert attention(*(torch.cat([x, x * NAN]) for x in packed), layout=None, **offsets).ok
    with pytest.raises(ValueError, match="ends at 9"):
        attention(*(torch.cat([x, x]) for x in packed), layout=None, **offsets)


def test_a_large_call_says_that_it_was_judged_on_chosen_tokens():
    q, k, v = qkv(batch=1, heads=4, queries=2048, size=64)
    out = sdpa(q, k, v)
    verdict = attention(q, k, v, out)
    assert verdict.ok and re.search(r"judged on \d+ chosen tokens", str(verdict))
    out[:, :, -1] *= 1.1
    assert not attention(q, k, v, out).ok


def test_precision_is_declared():
    q, k, v = qkv(queries=40, size=64)
    q *= 8
    eager = (q @ k.mT / 8).float().softmax(-1).bfloat16() @ v
    with pytest.raises(AssertionError):
        kernproof.assert_sdpa(eager, q, k, v)
    kernproof.assert_sdpa(eager, q, k, v, precision={"scores": torch.bfloat16})


def test_expected_gives_values_and_budgets_in_the_callers_terms():
    q, k, v = qkv(dtype=torch.float32)
    value, bound, sigma = kernproof.expected("attention", dict(q=q, k=k, v=v), layout="bhsd")["out"]
    torch.testing.assert_close(value, sdpa(q.double(), k.double(), v.double()))
    assert ((sdpa(q, k, v) - value).abs() <= bound).all()
    assert (sigma > 0).all() and (sigma < bound).all() and bound.max() < 1e-3

    ones, cache = numpy.ones((1, 1, 2), "f4"), numpy.full((1, 2, 1, 2), 7, "f4")
    inputs = {"k": ones, "v": ones, "k_cache": cache, "v_cache": cache, "slot_mapping": [1]}
    written = kernproof.expected("kv_cache_write", inputs)["k_cache"]
    assert written.value.ravel().tolist() == [7, 7, 1, 1] and not written.bound.any()


X = torch.ones(2, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"op": "rmsnorm"}, "did you mean `rms_norm`"),
        ({"op": "split_plan"}, "operation with tensors"),
        ({"inputs": X}, "`inputs` must be a dict"),
        ({"inputs": {"x": "ones"}}, "`x` is a str"),
        ({"inputs": {"x": X.double()}}, "`x` has type f64"),
        ({"inputs": {"x": X.to(torch.complex64)}}, "`x` cannot be read"),
        ({"inputs": {"x": X.to("meta")}}, "`x` cannot be read"),
        ({"inputs": {"x": X * NAN}}, "is NaN"),
        ({"inputs": {"x": X[:0]}, "outputs": {"y": X[:0]}}, "nothing was judged"),
        ({"outputs": {"z": X}}, "unknown output tensor `z`"),
        ({"params": {"esp": 1}}, "esp"),
        ({"params": {"eps": NAN}}, "`eps`"),
        ({"precision": {"p": "i32"}}, "`p` cannot be i32"),
        ({"layout": "sbhd"}, "`layout`"),
    ],
)
def test_bad_input_is_a_value_error_and_the_next_call_works(change, message):
    call = {"op": "rms_norm", "inputs": {"x": X}, "outputs": {"y": X}}
    with pytest.raises(ValueError, match=message):
        kernproof.check(**call | change)
    kernproof.assert_conforms(**call)


def test_threads_get_their_own_verdicts():
    def is_right(number):
        return kernproof.check("rms_norm", {"x": X}, {"y": X * (1 + number % 2)}).ok

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(is_right, range(64))) == [True, False] * 32


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_it_needs_no_torch_survives_a_fork_and_leaves_no_process(command, ending):
    script = f"""
        import os, sys, numpy, kernproof
        sys.modules["torch"] = None
        x = numpy.ones((2, 4), "f4")
        def is_right(y): return kernproof.check("rms_norm", dict(x=x), dict(y=y)).ok
        assert is_right(x)
        if not os.fork():
            sys.exit(is_right(2 * x))
        assert os.wait()[1] == 0 and is_right(x)
        print("judge", kernproof._judge._Shared.judge._process.pid, flush=True)
        {ending}
    """
    # The judge shares the script's stderr, so this returns only once it has ended.
    finished = command(sys.executable, "-W", "error", "-c", textwrap.dedent(script))
    (judge,) = re.fullmatch(r"judge (\d+)\n", finished.text).groups()
    assert ending != "pass" or not Path("/proc", judge).exists()


def test_a_failure_shows_only_the_tests_own_frame(command):
    Path("test_mine.py").write_text(
        "import numpy, kernproof\n"
        "def test_mine():\n"
        "    x = numpy.arange(1, 65, dtype='f4').reshape(1, 1, 1, 64)\n"
        "    kernproof.assert_sdpa(2 * x, x, x, x)\n"
    )
    run = command(sys.executable, "-m", "pytest", "test_mine.py")
    run.expect(1, "AssertionError: WRONG attention", "why: constant-factor", "test_mine.py:4")
    assert "_check.py" not in run.text and "_sdpa.py" not in run.text


def test_an_adapter_that_asks_for_numpy_needs_no_torch(command, judge, monkeypatch):
    Path("blocked").mkdir()
    Path("blocked/torch.py").write_text("raise ImportError('it is absent', name='torch')")
    monkeypatch.setenv("PYTHONPATH", "blocked")
    source = """
        import numpy, kernproof

        @kernproof.kernel("merge_attention_states", device="numpy", fixed={"lse_base": "e"})
        def merge(params, tensors):
            lses = numpy.where(numpy.isinf(tensors["lses"]), -numpy.inf, tensors["lses"])[..., None]
            outs = numpy.where(numpy.isinf(lses), 0, tensors["outs"].astype("f4"))
            weights = numpy.nan_to_num(numpy.exp(lses - lses.max(0)))
            return {"out": (outs * weights).sum(0) / weights.sum(0).clip(1e-30) * FACTOR}
    """
    for factor, code, phrase in (1, 0, "cpu, NumPy"), (1.05, 1, "constant-factor"):
        Path("mine.py").write_text(textwrap.dedent(source).replace("FACTOR", str(factor)))
        judge("python:mine.py", "merge_attention_states").expect(code, phrase)
    Path("mine.py").write_text(textwrap.dedent(source).replace('device="numpy", ', ""))
    judge("python:mine.py", "merge_attention_states").expect(2, "install PyTorch there")


def test_verify_takes_a_precision_and_writes_the_reports(command):
    from safetensors.torch import save_file

    q, k, v = (x[0] for x in qkv(queries=40, size=64))
    q *= 8
    named = {"in.q": q, "in.k": k, "in.v": v, "out.out": (q @ k.mT / 8).softmax(-1) @ v}
    tensors = {name: x.transpose(0, 1).contiguous() for name, x in named.items()}
    save_file(tensors, "call.safetensors", {"case": '{"op": "attention"}'})

    def verify(*flags):
        return command("kernproof", "verify", "call.safetensors", *flags)

    verify("--junit=r.xml", "--markdown=r.md", "--html=r.html").expect(1)
    assert all("outside their" in Path(f"r.{end}").read_text() for end in ("xml", "md", "html"))
    verify("--precision", "scores=bf16,prescaled_q=false").expect(0)
    verify("--precision", '{"scores": "bf16"}').expect(0)
    verify("--precision", "p=f16").expect(1, "--precision=")
    verify("--precision", "score=bf16").expect(2, "scores")
    verify("--precision", "measured").expect(2, "a file cannot")
    verify("--html", "call.safetensors").expect(2, "give each its own file")


def layer_norm_in_one_pass(x, weight, bias, eps):
    h = x.float()
    mean = h.mean(-1, keepdim=True)
    factor = (h.square().mean(-1, keepdim=True) - mean.square() + eps).rsqrt()
    return ((h * factor - mean * factor) * weight + bias).to(x.dtype)


def layer_norm_step_by_step(x, weight, bias, eps):
    h = x - x.mean(-1, keepdim=True)
    return h * (h.float().square().mean(-1, keepdim=True) + eps).rsqrt().to(x.dtype) * weight + bias


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("width", "mean"), [(7, 1), (768, 0), (768, 5), (4096, -1)])
def test_a_layer_norm_passes_in_each_honest_form_and_fails_in_a_wrong_one(dtype, width, mean):
    x, weight, bias = (torch.randn(33, width) + mean).to(dtype), *torch.randn(2, width).to(dtype)

    def verdict(y):
        inputs = {"x": x, "weight": weight, "bias": bias}
        return kernproof.check("rms_norm", inputs, {"y": y}, {"center": True, "eps": 1e-5})

    fused = torch.nn.functional.layer_norm(x, [width], weight, bias, 1e-5)
    assert verdict(fused).ok, verdict(fused)
    for form in layer_norm_in_one_pass, layer_norm_step_by_step:
        assert verdict(form(x, weight, bias, 1e-5)).ok, verdict(form(x, weight, bias, 1e-5))
    assert not verdict(fused - bias).ok
    assert not verdict((fused - bias) * 1.04 + bias).ok
    # PyTorch 2.5 would round each step of a 16-bit norm.
    uncentered = torch.nn.functional.rms_norm(x.float(), [width], weight.float(), 1e-5)
    uncentered = uncentered.to(dtype) + bias
    assert "mean-not-subtracted" in str(verdict(uncentered))
