import os
import signal
import statistics
import subprocess
import time
from pathlib import Path

import pytest

# Only the second is f16, which the adapters here call `odd`.
IDS = [
    f"attention/4q2kv-d64/{rest}/normal"
    for rest in ("prefill-5/bf16", "prefill-5/f16", "prefill-6/bf16")
]


@pytest.mark.parametrize(
    ("statement", "status", "phrases"),
    [
        ("raise ValueError('no luck')", "crash", ["ValueError: no luck", 'mine.py", line']),
        ("sys.exit(3)", "crash", ["SystemExit: 3"]),
        ("os.abort()", "crash", ["SIGABRT", "mine.py"]),
        ("time.sleep(1000)", "timeout", ["no answer within 2s"]),
        ("out = out[1:]", "wrong", ["has shape [4, 4, 64]; expected [5, 4, 64]"]),
        ("out = out.bfloat16()", "wrong", ["has type bf16; expected f16 or wider"]),
        ("out = out.bool()", "wrong", ["has type torch.bool"]),
        ("out = out.tolist()", "wrong", ["is a list, not a tensor"]),
        ("return out", "wrong", ['not a dict like {"out": tensor}']),
        ("return {'output': out}", "wrong", ["`output` is not an output"]),
        ("return None", "wrong", ["`out` is missing"]),
        ("tensors['k'][3, 1, 7] = 99", "wrong", ["in the input `k`, at [3, 1, 7]"]),
        ("print('my clue'); out *= 2", "wrong", ["it printed:", "my clue"]),
        ("raise kernproof.Unsupported('no f16')", "unsupported", ["no f16"]),
    ],
)
def test_a_bad_adapter_costs_one_case(judge, adapter, statement, status, phrases):
    run = judge(adapter(f"if odd: {statement}"), *IDS, "--timeout=2")
    run.expect(0 if status == "unsupported" else 1, *phrases)
    assert run.statuses == ["pass", status, "pass"]


def test_refusing_everything_is_no_success(judge, adapter):
    judge(adapter("raise kernproof.Unsupported('never')"), *IDS).expect(2, "no case was judged")


def test_prints_reads_and_wider_results_do_no_harm(judge, adapter):
    body = """
        print('{"status": "done"}'); os.write(1, bytes(range(256)) * 999); os.system('echo hi; cat')
        out = out.double().numpy() if odd else out.float()
    """
    judge(adapter(body), *IDS).expect(0, "3 pass")


def test_the_first_call_may_take_longer(judge, adapter):
    body = "if not hasattr(attention, 'compiled'): attention.compiled = time.sleep(3)"
    judge(adapter(body), *IDS, "--timeout=2").expect(0, "3 pass")


def test_the_offered_buffers_are_poisoned_and_guarded(judge, adapter):
    body = """
        assert outputs['out'].isnan().all()
        outputs['out'].copy_(out)
        if odd: outputs['out'].as_strided([1], [1], outputs['out'].storage_offset() - 1).zero_()
        return None
    """
    run = judge(adapter(body, signature="params, tensors, outputs"), *IDS)
    assert run.expect(1, "guard zone, 2 bytes before `out`").statuses == ["pass", "wrong", "pass"]


def test_a_result_may_have_the_bytes_that_its_buffer_started_with(judge, adapter):
    case = "moe_align/e300-top3/tokens-1/block5/dropped/mapped/mixed-strides/fenced/normal"
    judge("python:kernproof.starters.moe_align", case).expect(0, "1 pass")

    body = """
        if odd: return {'out': torch.full_like(out, torch.nan)}
        outputs['out'].fill_(torch.nan)
        return None
    """
    run = judge(adapter(body, signature="params, tensors, outputs"), *IDS[:2]).expect(1)
    assert "missing" not in run.text
    assert all("of them NaN" in record["reason"] for record in run.records)


def test_what_an_adapter_leaves_out_is_reported(judge, adapter):
    run = judge(adapter(""), IDS[0], "attention/4q2kv-d64/prefill-5/bf16/paged16/normal")
    run.expect(0, "not judged: `lse`, which the kernel did not return, in 2 cases")
    run.expect(0, "not tested: paging, which the adapter did for the kernel, in 1 case")


def test_an_edited_adapter_is_not_resumed(judge, adapter):
    judge(adapter(""), IDS[0]).expect(0)
    judge(adapter(""), IDS[0], "--resume").expect(0, "1 of 1 results are kept")
    judge(adapter("out *= 2"), IDS[0], "--resume").expect(2, "its code has changed")


def test_tensors_have_the_strides_of_the_case(judge, adapter):
    body = """
        k, v = (tensors.get(name, tensors.get(name + '_cache')) for name in 'kv')
        print(k.stride()[:2], k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr())
    """
    kinds = ["bf16", "transposed", "paged16/fused", "paged16/fused/past2e31"]
    run = judge(adapter(body), *(f"attention/4q2kv-d64/prefill-5/{kind}/normal" for kind in kinds))
    logs = [record["log"] for record in run.expect(0, "4 pass").records]
    assert logs == ["(128, 64) False", "(64, 320) False", "(4096, 128) True", "(4096, 128) True"]


def test_fixed_parameters_replace_those_of_the_case(judge, adapter):
    backend = adapter("assert params['scale'] == 0.5", keywords="fixed={'scale': 0.5}")
    run = judge(backend, "attention/llama3-8b/mixed-short/bf16/ladder")
    assert run.expect(0, 'fixed for attention: {"scale":0.5}').records[0]["fixed"] == {"scale": 0.5}


def test_set_derives_cases_that_supports_would_skip(judge, adapter):
    keywords = "supports={'page_size': [64], 'dtype': torch.bfloat16}"
    backend = adapter("assert tensors['k_cache'].shape[1] == 64 and not odd", keywords=keywords)
    judge(backend, *IDS).expect(2, "--set page_size=64")
    run = judge(backend, *IDS, "--set", "page_size=64", "--set", "dtype=bf16").expect(0, "2 pass")
    assert run.records[0]["id"] == "attention/4q2kv-d64/prefill-5/bf16/paged64/normal"


def test_the_sweep_stays_inside_supports_and_takes_its_sizes(command, judge):
    op = "merge_attention_states"
    command("kernproof", "init", op, "-o", "mine.py").expect(0)
    supports = {"head_size": [88], "dtype": ["f32"], "parts": [2]}
    starter = Path("mine.py").read_text()
    Path("mine.py").write_text(starter.replace(f'("{op}")', f'("{op}", supports={supports})'))
    run = judge("python:mine.py", op, "--tier", "full").expect(0)
    swept = [record for record in run.records if record.get("sweep")]
    assert len(swept) > 100
    assert all(record["status"] == "pass" and "88" in record["id"] for record in swept)


def test_a_declared_precision_is_honoured(judge, adapter):
    body, case = "out *= 1.02", "attention/4q2kv-d64/prefill-3/bf16/normal"
    assert "would pass" not in judge(adapter(body), case).expect(1, "2.0% too large").text
    judge(adapter(body, keywords="precision={'p': torch.float8_e4m3fn}"), case).expect(0)


@pytest.mark.parametrize(
    ("keywords", "phrase"),
    [
        ("fixed={'lse_bass': '2'}", "did you mean `lse_base`?"),
        ("supports={'headsize': [64]}", "did you mean `head_size`?"),
        ("precision={'acumulator': 'f16'}", "did you mean `accumulator`?"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_bad_declaration_is_a_usage_error(judge, adapter, keywords, phrase):
    judge(adapter("", keywords=keywords), *IDS).expect(2, phrase)


def test_an_adapter_is_found_as_a_file_or_a_module(judge, adapter, monkeypatch):
    adapter("")
    judge("python:mine", IDS[0]).expect(0)
    judge("python:absent.py", IDS[0]).expect(2, "no such file")
    Path("empty.py").touch()
    judge("python:empty.py", IDS[0]).expect(2, "no function with @kernproof.kernel")
    monkeypatch.setenv("KERNPROOF_PYTHON", "no-such-python")
    judge("python:mine.py", IDS[0]).expect(2, "no-such-python")


def test_a_kernel_that_only_reads_stale_memory_is_told_so(judge, adapter):
    backend = adapter("out += 0 * tensors['v_cache'].mean()")
    cases = [f"attention/4q2kv-d64/decode-5/bf16/paged16/{x}normal" for x in ("", "nan/")]
    run = judge(backend, *cases).expect(1, "the kernel reads stale memory")
    assert [record.get("tags") for record in run.records] == [None, ["stale-memory"]]
    judge(backend, *cases, "--skip-tag", "stale-memory").expect(0, "1 pass")


def test_ctrl_c_keeps_the_results_and_leaves_no_worker(adapter):
    backend = adapter("if odd: open('pid', 'w').write(str(os.getpid())); time.sleep(1000)")
    words = ["kernproof", "run", *IDS, "--backend", backend, "--jsonl", "r.jsonl"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
        while not (os.path.exists("pid") and os.path.getsize("pid")) and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert len(Path("r.jsonl").read_text().splitlines()) == 1
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)


def test_one_worker_serves_every_case(judge, adapter):
    cases = [f"attention/4q2kv-d64/prefill-{n}/bf16/normal" for n in range(1, 30)]
    run = judge(adapter("print(os.getpid())"), *cases).expect(0)
    assert len({record["log"] for record in run.records if "log" in record}) == 1
    print("median seconds a case:", statistics.median(record["seconds"] for record in run.records))


def test_a_read_past_a_fenced_input_is_a_crash(judge, adapter):
    backend = adapter(
        "import ctypes; q = tensors['q']; ctypes.string_at(q.data_ptr() + q.nbytes + 16, 1)",
        keywords="device='cpu'",
    )
    case = "attention/4q2kv-d64/prefill-5/bf16/fenced/normal"
    assert judge(backend, case).expect(1, "why: fenced: the kernel reads past").statuses == [
        "crash"
    ]


def test_an_adapter_on_a_gpu_names_it_and_its_driver(monkeypatch):
    import torch

    from kernproof import _hardware

    module = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.95.05  Tue\nGCC version: 12.2.0"
    monkeypatch.setattr(_hardware, "_read", lambda path: module if "nvidia" in path else "")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "X1")
    described = _hardware.describe(torch.device("cuda"))
    assert [described[key] for key in ("vendor", "name", "driver")] == ["nvidia", "X1", "580.95.05"]


def test_a_fence_or_a_graph_that_a_device_lacks_is_refused(monkeypatch):
    import ctypes
    from types import SimpleNamespace

    import torch

    import kernproof
    from kernproof import _fence, _graphs

    other = torch.device("xpu")
    with pytest.raises(kernproof.Unsupported, match="cannot be fenced"):
        _fence.fenced(8, other)
    with pytest.raises(kernproof.Unsupported, match="cannot be captured"):
        _graphs.place({"capture": 0}, [], other)
    # ROCm's devices are called "cuda" too.
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(kernproof.Unsupported, match="cannot be fenced"):
        _fence.fenced(8, torch.device("cuda"))
    driver = SimpleNamespace(cuMemAddressReserve=lambda: 801)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    with pytest.raises(kernproof.Unsupported, match="virtual memory"):
        _fence._driver("cuMemAddressReserve")


def test_gpus_of_intel_and_apple_are_named(monkeypatch):
    from types import SimpleNamespace

    import torch

    from kernproof import _hardware

    arc = SimpleNamespace(name="Arc B580", driver_version="1.6.3")
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: arc)
    monkeypatch.setattr(_hardware.subprocess, "check_output", lambda *_, **__: "Apple M4\n")
    monkeypatch.setattr(_hardware.platform, "mac_ver", lambda: ("15.2", "", ""))
    described = (_hardware.describe(torch.device(kind)) for kind in ("xpu", "mps"))
    assert [(one["vendor"], one["name"], one["driver"]) for one in described] == [
        ("intel", "Arc B580", "1.6.3"),
        ("apple", "Apple M4", "15.2"),
    ]
