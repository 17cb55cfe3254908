"""What every ready adapter does without its library, and the parts of the API that they need."""

import ast
import importlib.util
import json
import struct
import subprocess
from pathlib import Path

import pytest
import tomllib

import kernproof
from kernproof.adapters._libraries import LIBRARIES

FOLDER = Path(kernproof.__file__).parent / "adapters"
READY = tomllib.loads((FOLDER / "ready.toml").read_text())["adapter"]
CASE = "attention/4q2kv-d64/prefill-5/bf16/normal"


def pretend_installed(monkeypatch, name, version):
    metadata = Path(f"site/{name.replace('-', '_')}-{version}.dist-info/METADATA")
    metadata.parent.mkdir(parents=True)
    metadata.write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))


@pytest.mark.parametrize("adapter", READY, ids=lambda adapter: adapter["name"])
def test_a_name_stands_for_code_that_exists(adapter):
    module, _, function = adapter["target"].partition(":")
    tree = ast.parse((FOLDER / f"{module.replace('.', '/')}.py").read_text())
    decorated = [node.name for node in tree.body if getattr(node, "decorator_list", None)]
    assert not function or function in decorated
    assert set(adapter["libraries"]) <= set(LIBRARIES)


def test_the_list_shows_what_is_installed(command, monkeypatch):
    pretend_installed(monkeypatch, "vllm", "0.9.2+cu128")
    pretend_installed(monkeypatch, "sglang", "1.10.0rc1")
    listed = command("kernproof", "adapters").expect(0, "pip install 'vllm>=")
    rows = {line.split()[0]: line for line in listed.text.splitlines()[1 : 1 + len(READY)]}
    assert list(rows) == [adapter["name"] for adapter in READY]
    assert "vllm 0.9.2+cu128: too old" in rows["flashmla"]
    assert "sglang 1.10.0rc1  " in rows["sglang"]
    assert f"torch {LIBRARIES['torch'].installed()}  " in rows["sdpa-math"]


def test_the_list_survives_a_missing_python(command, monkeypatch):
    monkeypatch.setenv("KERNPROOF_PYTHON", "no-such-python")
    command("kernproof", "adapters").expect(2, "flashinfer-fa3", "cannot start no-such-python")


@pytest.mark.skipif(importlib.util.find_spec("flashinfer"), reason="it is installed")
def test_a_missing_library_costs_one_line(judge):
    run = judge("flashinfer", CASE).expect(2, "not installed; pip install 'flashinfer-python>=")
    assert len(run.text.splitlines()) == 1


def test_an_old_library_costs_one_line(judge, monkeypatch):
    pretend_installed(monkeypatch, "vllm", "0.35.0")
    run = judge("flashmla", CASE).expect(2, "vllm 0.35.0 is older than 0.36; pip install")
    assert len(run.text.splitlines()) == 1


def test_a_library_may_put_any_object_among_the_modules(judge, adapter):
    backend = adapter("", keywords="device=sys.modules.setdefault('odd', object()) and 'cpu'")
    judge(backend, CASE).expect(0, "1 pass")


def test_supports_takes_conditions(judge, adapter):
    supports = {
        "head_size": {"multiple_of": 64, "at_most": 128},
        "q_dtype": {"same_as": "kv_dtype"},
        "page_size": [None, {"at_least": 16}],
    }
    variants = ["", "paged16/", "paged8/", "head_size=96/", "head_size=192/", "kv-e4m3/"]
    cases = [f"attention/4q2kv-d64/prefill-5/bf16/{variant}normal" for variant in variants]
    run = judge(adapter("", keywords=f"supports={supports}"), *cases)
    run.expect(0, "a multiple of 64 and at most 128; --set head_size=64", "the same as `kv_dtype`")
    assert run.statuses == ["pass"] * 2 + ["unsupported"] * 4


@pytest.mark.parametrize(("factor", "code"), [(1, 0), (2, 1)])
def test_the_run_that_a_plan_returns_is_judged(judge, adapter, factor, code):
    backend = adapter(f"return lambda: {{'out': out * {factor}}}")
    assert judge(backend, CASE).expect(code).statuses == ["wrong" if code else "pass"]


def test_a_reproducer_runs_a_plan(command, adapter):
    backend = adapter("return lambda: {'out': out * float(os.environ.get('FACTOR', 2))}")
    command("kernproof", "shrink", CASE, "--backend", backend)
    command("python3", "shrunk/repro.py").expect(1, "the result is wrong")
    command("env", "FACTOR=1", "python3", "shrunk/repro.py").expect(0, "the result is right")


def test_one_command_runs_the_adapters_of_a_library(command, repository):
    row = "python3", str(repository / "peers/row.py"), "--reports", "reports"
    command(*row, "sdpa-math", "=sdpa-flash", "--", CASE).expect(0, "sdpa-flash: exit 0: 1 pass")
    reports = sorted(path.name for path in Path("reports").glob("*.jsonl"))
    assert reports == ["sdpa-flash.jsonl", "sdpa-math.jsonl"]
    command(*row, "=sdpa").expect(1, "no ready adapter is named")


def test_the_worker_sends_the_first_release_only_keys_that_it_knows():
    def view(buffer, dtype, length):
        shape = {"shape": [1, length], "strides": [length, 1]}
        return {"buffer": buffer, "offset": 0, "dtype": dtype, **shape}

    request = {
        "op": "topk",
        "params": {"k": 1, "live_first": False},
        "inputs": {"logits": view(0, "f32", 2)},
        "outputs": {"indices": view(1, "i32", 1), "values": view(2, "f32", 1)},
        "buffers": [{"bytes": size, "extents": [[0, size]]} for size in (8, 4, 4)],
        "time": False,
    }
    sent = json.dumps(request).encode() + b"\n" + struct.pack("<ffif", 1, 2, -1, 0)
    worker = ["python3", "-m", "kernproof._worker", "kernproof.adapters.torch_topk"]
    answer = subprocess.run(worker, input=sent, capture_output=True, check=True).stdout
    greeting, reply, _ = answer.split(b"\n", 2)
    assert set(json.loads(greeting)) == {"protocol", "hardware", "device", "operations"}
    assert set(json.loads(reply)) == {"status", "buffers", "retyped", "omitted"}
    assert json.loads(reply)["status"] == "done"
