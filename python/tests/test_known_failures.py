"""The known failures that ship with the ready adapters, and the record that they come from."""

import json
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import tomllib

import kernproof

FOLDER = Path(kernproof.__file__).parent / "adapters"
READY = {one["name"] for one in tomllib.loads((FOLDER / "ready.toml").read_text())["adapter"]}
RECORDS = sorted((Path(__file__).parents[2] / "peers/record").glob("*.json"))
CASES = [f"attention/4q2kv-d64/prefill-5/{dtype}/normal" for dtype in ("bf16", "f16")]


def entries_of(adapter):
    file = FOLDER / f"known/{adapter}.toml"
    return tomllib.loads(file.read_text())["failure"] if file.exists() else []


def filters_of(entry):
    return [entry["case"]] if isinstance(entry["case"], str) else entry["case"]


@pytest.mark.parametrize(
    ("keys", "statuses"),
    [
        (f"case = {CASES[1:]}", "pass known-failure"),
        (f"case = {CASES}", "unexpected-pass known-failure"),
        (f"case = {CASES}\nmay_pass = true", "pass known-failure"),
        ("case = 'attention'\ncause = 'constant-factor'", "pass known-failure"),
        ("case = 'attention'\ncause = 'stale-memory'", "pass wrong"),
        ("case = '*/prefill-5/f16/*'\nlibrary = 'torch >=2, <99'", "pass known-failure"),
        ("case = '*/prefill-5/f16/*'\nlibrary = 'torch<2'", "pass wrong"),
        ("case = '*/prefill-5/f16/*'\nlibrary = 'vllm'", "pass wrong"),
    ],
)
def test_an_entry_can_name_cases_a_cause_and_a_library(judge, adapter, keys, statuses):
    Path("known.toml").write_text(f"version = 1\n[[failure]]\nreason = 'bug 7'\n{keys}\n")
    backend = adapter("out *= 1.5 if odd else 1")
    assert judge(backend, *CASES, "--known-failures", "known.toml").statuses == statuses.split()


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ("case = []", "`case` is empty"),
        ("case = 3", "a filter, or a list of filters"),
        ("case = 'cast'\nlibrary = '>=0.36'", "names no library"),
        ("case = 'cast'\nlibrary = 'vllm ~0.36'", "is not a version"),
        ("case = 'cast'\ncause = ' '", "`cause` is empty"),
    ],
)
def test_a_bad_entry_is_named(judge, keys, phrase):
    Path("known.toml").write_text(f"version = 1\n[[failure]]\nreason = 'bug 7'\n{keys}\n")
    judge("cpu", CASES[0], "--known-failures", "known.toml").expect(2, "known.toml:", phrase)


def test_each_shipped_entry_matches_cases_and_names_versions(judge):
    files = sorted(FOLDER.glob("known/*.toml"))
    assert files and {file.stem for file in files} <= READY
    texts = (file.read_text().replace("version = 1\n", "") for file in files)
    Path("all.toml").write_text("version = 1\n" + "".join(texts))
    run = judge("cpu", CASES[0], "--known-failures", "all.toml").expect(0)
    assert "warning" not in run.text
    assert all("<" in entry["library"] for file in files for entry in entries_of(file.stem))


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.stem)
def test_each_recorded_failure_is_known(record):
    entries = entries_of(record.stem)

    def is_known(case, causes):
        return any(
            (fnmatchcase(case, pattern) or case.startswith(f"{pattern}/"))
            and ("cause" not in entry or entry["cause"] in causes.split())
            for entry in entries
            for pattern in filters_of(entry)
        )

    failures = json.loads(record.read_text())["failures"]
    assert [case for case, causes in failures.items() if not is_known(case, causes)] == []


def test_a_row_is_recorded_and_shown(command, repository):
    shutil.copytree(repository / "peers", "peers")
    Path("docs").mkdir()
    page = Path(shutil.copy(repository / "docs/findings.md", "docs"))
    Path("python/kernproof/adapters").mkdir(parents=True)
    shutil.copy(FOLDER / "ready.toml", "python/kernproof/adapters")
    check = "python3", "peers/record.py", "--check"
    command(*check).expect(0)

    row = "python3", "peers/row.py", "sdpa-math", "--reports", "reports", "--record"
    command(*row, "--", *CASES).expect(0)
    shown = next(line for line in page.read_text().splitlines() if "| `sdpa-math` |" in line)
    assert "| CPU | 2 | 0 | 0 | 0 | 0 |" in shown
    Path("peers/record/sdpa-math.json").unlink()
    command(*check).expect(1, "out of date")
    command("python3", "peers/record.py", "docs/findings.md").expect(1, "is no report")
