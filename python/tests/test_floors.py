"""Old releases of what the package works with. `scripts/floors` runs the oldest real PyTorch."""

import sys
from importlib import metadata
from pathlib import Path

import pytest

from kernproof._floors import TORCH

CASE = "attention/4q2kv-d64/prefill-5/bf16/normal"


@pytest.mark.parametrize(
    ("releases", "code", "phrase"),
    [
        (["pytest==6.2.5", "pluggy==0.13.1"], 4, "--kernproof needs pytest 7 or later"),
        (["pytest==7.0.0", "pluggy==1.0.0"], 0, "2 passed"),
    ],
)
def test_the_plug_in_is_harmless_under_an_old_pytest(command, monkeypatch, releases, code, phrase):
    command(sys.executable, "-m", "pip", "install", "--target", "old", *releases).expect(0)
    monkeypatch.setenv("PYTHONPATH", str(Path("old").resolve()), prepend=":")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    Path("test_theirs.py").write_text("def test_theirs(): pass")
    words = [sys.executable, "-m", "pytest", "-p", "kernproof.pytest_plugin", "test_theirs.py"]
    command(*words).expect(0, "1 passed", *(name.replace("==", "-") for name in releases))
    command(*words, "--kernproof=cpu", f"--kernproof-args={CASE}").expect(code, phrase)


def test_an_old_torch_is_named_and_no_kernel_is_blamed(command, judge, adapter, monkeypatch):
    backend = adapter("")
    Path("old").mkdir()
    Path("old/torch.py").write_text("__version__ = '2.4.1+cu121'")
    monkeypatch.setenv("PYTHONPATH", str(Path("old").resolve()), prepend=":")
    phrase = "has PyTorch 2.4.1+cu121; kernproof needs 2.5 or later"
    assert judge(backend, CASE).expect(2, phrase).records == []
    command("kernproof", "watch", "mine.py").expect(2, phrase)


def test_the_wheel_declares_the_floor_that_is_checked():
    assert any(
        line.startswith(f"torch>={TORCH[0]}.{TORCH[1]}") for line in metadata.requires("kernproof")
    )
