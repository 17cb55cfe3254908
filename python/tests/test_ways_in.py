import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kernproof
from kernproof.starters.attention import attention


def test_these_tests_meet_the_installed_wheel(repository):
    assert repository not in Path(kernproof.__file__).parents
    assert Path(shutil.which("kernproof")).parent == Path(sys.executable).parent


def test_every_starter_passes(command, judge, repository):
    manifest = json.loads((repository / "schemas/manifest.json").read_text())
    operations = [op["name"] for op in manifest["operations"]]
    for op in operations:
        command("kernproof", "init", op).expect(0, f"python:{op}_adapter.py")
    command("kernproof", "init", operations[0]).expect(2, "exists")

    # One worker serves them all, since each start imports PyTorch.
    Path("starters.py").write_text("".join(f"import {op}_adapter\n" for op in operations))
    records = judge("python:starters.py").expect(0).records
    for op in operations:
        statuses = [record["status"] for record in records if record["op"] == op]
        assert "pass" in statuses, op


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("sdpa-flash", "attention"),
        ("sdpa-math", "attention/llama3-8b"),
        ("transformers-inkling", "attention/inkling-global"),
        ("torch-topk", "topk"),
        ("torch-linear", "linear"),
        ("jax", "attention/llama3-8b/mixed-short/bf16"),
    ],
)
def test_a_ready_adapter_passes_on_the_cpu(judge, monkeypatch, name, cases):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert judge(name, cases).expect(0).statuses.count("pass") >= 5


def test_the_c_example_passes(command, judge, repository):
    source = repository / "examples/worker.c"
    command("cc", "-O2", "-Wall", "-Werror", source, "-lcjson", "-lm", "-o", "worker").expect(0)
    assert judge("exec:./worker", "attention/llama3-8b").expect(0).statuses.count("pass") >= 5


def test_exported_inputs_come_back_to_be_verified(command):
    cases = [
        "attention/gpt-oss-local/mixed/f16/paged16/ladder",
        "attention/llama3-8b/varlen/bf16/sunk",
    ]
    command("kernproof", "export", *cases, "-o", "files").expect(0, "wrote 2 files")
    command("kernproof", "verify", "files").expect(1, "`out` is missing")
    for factor, code in (1, 0), (1.05, 1):
        for path in Path("files").iterdir():
            with safe_open(path, "pt") as file:
                metadata = file.metadata()
            stored = {name: x.clone() for name, x in load_file(path).items() if name[:3] == "in."}
            inputs = {name[3:]: tensor for name, tensor in stored.items()}
            out = attention(json.loads(metadata["case"])["params"], inputs)["out"]
            save_file({**stored, "out.out": (out * factor).contiguous()}, path, metadata)
        command("kernproof", "verify", "files").expect(code, "2 wrong" if code else "2 pass")


def test_the_plug_in_makes_each_case_a_test(command, adapter):
    backend = adapter("if odd: out *= 2", keywords="supports={'page_size': None}")
    kinds = ["bf16", "f16", "bf16/paged16"]
    cases = " ".join(f"attention/4q2kv-d64/prefill-5/{kind}/normal" for kind in kinds)
    words = [sys.executable, "-m", "pytest", "--kernproof", backend, "--kernproof-args", cases]
    command(*words).expect(1, "1 failed, 1 passed, 1 skipped", "outside their budget", "rerun:")
    command(*words, "-k", "bf16").expect(0, "1 passed, 1 skipped, 1 deselected")
    command(*words[:-1], "no-such-case").expect(2, "matches no case")


def test_the_plug_in_takes_the_flags_of_run(command):
    cases = ["mla_page_bytes/v4-fp8/page64/unpadded/valid", "mla_page_bytes/v4-fp8/page2/valid"]

    def pytest_on(script, flags):
        Path("w.sh").write_text(f"""echo '{{"protocol": 1}}'; while read -r x; do {script}; done""")
        words = ["--kernproof", "exec:sh w.sh", "--kernproof-args", " ".join([*cases, flags])]
        return command(sys.executable, "-m", "pytest", "-rx", *words)

    Path("known.toml").write_text(
        f"version = 1\n[[failure]]\ncase = '{cases[0]}'\nreason = 'bug 7'"
    )
    run = pytest_on("exit 1", "--known-failures known.toml --seeds 2 --timeout 9")
    run.expect(1, "2 failed, 2 xfailed", "bug 7", "--timeout 9")
    refuse = """echo '{"status": "unsupported", "reason": "no"}'"""
    pytest_on(refuse, "--deny-unsupported").expect(1, "2 failed")
    pytest_on(refuse, "--fail-fast").expect(2, "use pytest's -x")
    run = pytest_on(f"{refuse}; case $x in *page_size?:64*) sleep 0.5; exit 1;; esac", "")
    run.expect(1, f"CRASH {cases[0]}", "after its reply")


def test_shrink_writes_a_script_that_stands_alone(command, adapter):
    body = "out = right(params | {'window_left': params['window_left'] + 1}, tensors)"
    backend = adapter(f"if params['window_left'] >= 0: {body}")
    case = "attention/llama3-8b/chunk-70of200/bf16/left63/ladder"
    shrunk = command("kernproof", "shrink", case, "--backend", backend)
    shrunk.expect(0, "batch = [{ k = 3, q = 1 }]", "window-one-too-wide")
    rerun = shrunk.text.split("rerun: ")[1].splitlines()[0]
    command("sh", "-c", rerun).expect(1, "window-one-too-wide")

    os.remove("mine.py")
    script = Path("shrunk/repro.py").read_text()
    assert len(script) < 24000
    hide_kernproof = "import sys, runpy; sys.modules['kernproof'] = None; "
    run = [sys.executable, "-c", hide_kernproof + "runpy.run_path('x.py', run_name='__main__')"]
    Path("x.py").write_text(script)
    command(*run).expect(1, "expected", "the result is wrong")
    Path("x.py").write_text(script.replace("['window_left'] + 1", "['window_left']"))
    command(*run).expect(0, "the result is right")


def test_shrink_serves_other_back_ends_too(command, repository):
    source = (
        (repository / "examples/worker.c").read_text().replace("head / group", "head % k.shape[1]")
    )
    Path("wrong.c").write_text(source)
    command("cc", "-O2", "wrong.c", "-lcjson", "-lm", "-o", "worker").expect(0)
    case = "attention/llama3-8b/mixed-short/bf16/ladder"
    command("kernproof", "shrink", case, "--backend", "exec:./worker").expect(
        0, "head-mapped-modulo"
    )
    command(sys.executable, "shrunk/repro.py").expect(1, "the result is wrong")
    command("kernproof", "shrink", case, "--backend", "cpu").expect(2, "nothing to shrink")


def test_cargo_install_gives_a_binary_that_needs_no_checkout(command, adapter, repository):
    if subprocess.run(["git", "-C", repository, "rev-parse"], capture_output=True).returncode:
        pytest.skip("this is no git checkout")
    # The dependencies come from the release build. Our crates embed the same files unoptimised.
    built = repository / os.environ.get("CARGO_TARGET_DIR", "target")
    crates = ["kernproof"] + [
        f"kernproof-{x}" for x in ("cases", "golden", "gpu", "judge", "reference")
    ]
    settings = [f"profile.release.package.{crate}.opt-level=0" for crate in crates]
    settings.append(f"build.build-dir={json.dumps(str(built))}")
    options = ["--locked", "--root", "installed", "--target-dir", "built"]
    options += [f"--config={setting}" for setting in settings]

    command("cargo", "install", "--git", repository.as_uri(), *options, "kernproof").expect(0)
    for backend in "cpu", adapter(""):
        run = command("installed/bin/kernproof", "run", "*/varlen/f16/*", "--backend", backend)
        run.expect(0, "1 pass")
