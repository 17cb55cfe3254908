"""The script that `shrink` writes gives the verdict that `run` gives."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# The fault is chosen when the kernel runs, so one script can be held to many verdicts.
ADAPTER = """
from __future__ import annotations
import importlib, os, sys, torch, kernproof
from unittest import mock

found = []
with mock.patch.object(kernproof, "kernel", lambda *_, **__: lambda f: found.append(f) or f):
    importlib.import_module("kernproof.starters.OP")
json = Path = "names that the script uses too"

@kernproof.kernel("OP")
@torch.inference_mode()
def mine(params, tensors, fault=None):
    assert fault is None
    result = found[0](params, tensors) or {}
    exec(os.environ["FAULT"])
    return result

if __name__ == "__main__":
    sys.exit(0)
"""

FAULTS = {
    "cast/e4m3fn/decode/edges": [
        "result['y'] = result['y'] + 0.0",
        "result['y'] = result['y'].nan_to_num()",
        "result['y'] = result['y'].half()",
    ],
    "attention/2q1kv-d64/prefill-9/bf16/normal": [
        "result['out'] = result['out'] * 1.1",
        "result['lse'] = result['lse'] + 0.01",
        "result['out'] = result['out'].to(torch.float8_e5m2)",
        "tensors['v'][0] += 1",
        "del result['out']",
    ],
    "topk/latent-1h/decode-2x300/normal": [
        "result['indices'][:, 0] = -2",
        "result['indices'][:, 0] = -3",
    ],
}
HARMLESS = {
    "cast": "result['y'] = result['y'].double()",
    "attention": "del result['lse']",
    "topk": "result['indices'] = result['indices'].flip(1); del result['values']",
}


@pytest.mark.parametrize("case", FAULTS)
def test_the_script_agrees_with_the_verdict(command, monkeypatch, case):
    op = case.split("/")[0]
    Path("mine.py").write_text(ADAPTER.replace("OP", op))
    monkeypatch.setenv("FAULT", FAULTS[case][0])
    shrink = ["kernproof", "shrink", case, "--backend", "python:mine.py", "--max-time", "0.001"]
    command(*shrink).expect(0)
    os.remove("mine.py")

    def start(fault):
        environment = os.environ | {"FAULT": fault}
        script = [sys.executable, "shrunk/repro.py"]
        return subprocess.Popen(script, env=environment, stdout=subprocess.PIPE, text=True)

    runs = {fault: start(fault) for fault in [*FAULTS[case], HARMLESS[op]]}
    for fault, run in runs.items():
        verdict = "right" if fault == HARMLESS[op] else "wrong"
        assert run.communicate()[0].endswith(f"the result is {verdict}\n"), fault
        assert run.returncode == (verdict == "wrong")
