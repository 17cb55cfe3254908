"""These tests run the installed wheel, from a folder outside the checkout."""

import json
import os
import subprocess
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

# OpenMP's idle threads would spin, and take the cores from the tests that run beside them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@dataclass
class Finished:
    code: int
    text: str
    records: list

    @property
    def statuses(self):
        return [record["status"] for record in self.records]

    def expect(self, code, *phrases):
        assert self.code == code, self.text
        for phrase in phrases:
            assert phrase in self.text, self.text
        return self


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def repository():
    return Path(__file__).parents[2]


@pytest.fixture
def command():
    def run(*words):
        done = subprocess.run(words, capture_output=True, text=True, timeout=900)
        return Finished(done.returncode, done.stdout + done.stderr, [])

    return run


@pytest.fixture
def judge(command):
    def run(backend, *arguments):
        finished = command(
            "kernproof", "run", *arguments, "--backend", backend, "--jsonl", "r.jsonl"
        )
        lines = Path("r.jsonl").read_text().splitlines() if Path("r.jsonl").exists() else []
        finished.records = [json.loads(line) for line in lines]
        return finished

    return run


@pytest.fixture
def adapter():
    """Writes an attention adapter around `body`, in which `right()` gives the right outputs."""

    def write(body, keywords="", signature="params, tensors"):
        Path("mine.py").write_text(
            "import os, sys, time, torch, kernproof\n\n"
            "def right(params, tensors):\n"
            "    outs = []\n"
            "    for s in kernproof.sequences(params, tensors):\n"
            "        outs.append(torch.nn.functional.scaled_dot_product_attention(\n"
            "            s.q.float(), s.k.float(), s.v.float(), s.visible, scale=params['scale'],\n"
            "            enable_gqa=True).transpose(0, 1))\n"
            "    return torch.cat(outs).to(tensors['q'].dtype)\n\n"
            f"@kernproof.kernel('attention', {keywords})\n"
            f"def attention({signature}):\n"
            "    out = right(params, tensors)\n"
            "    odd = tensors['q'].dtype == torch.float16\n"
            f"{textwrap.indent(textwrap.dedent(body), '    ')}\n"
            "    return {'out': out}\n"
        )
        return "python:mine.py"

    return write
