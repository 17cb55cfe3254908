"""Runs every ready adapter of a library, side by side, and writes a report for each.

python3 peers/row.py flashinfer --reports FOLDER [--record] [-- ARGUMENTS OF kernproof run]

A name stands for the adapters that start with it, and with `=` before it for that adapter alone.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import tomllib

import record
import unpacked

READY = Path(__file__).resolve().parents[1] / "python/kernproof/adapters/ready.toml"
DEFAULT_ARGUMENTS = ["--tier", "full", "--timeout", "300"]


def select(names: list[str]) -> list[dict[str, Any]]:
    adapters = tomllib.loads(READY.read_text("utf-8"))["adapter"]
    chosen: dict[str, dict[str, Any]] = {}
    for name in names:
        found = [a for a in adapters if f"={a['name']}" == name or a["name"].startswith(name)]
        if not found:
            raise SystemExit(f"no ready adapter is named {name}; see `kernproof adapters`")
        chosen |= {adapter["name"]: adapter for adapter in found}
    return list(chosen.values())


def start(
    adapter: dict[str, Any], args: argparse.Namespace, arguments: list[str]
) -> subprocess.Popen[bytes]:
    name, environment = adapter["name"], dict(os.environ)
    if args.packs:
        library = adapter["libraries"][0].partition("-")[0]
        environment |= unpacked.environment(args.packs.resolve(), name, library)
    report = args.reports / f"{name}.jsonl"
    command = [args.kernproof, "run", "--backend", name, "--jsonl", str(report), *arguments]
    # A run that cannot start must not leave an older report to be recorded.
    if "--resume" not in arguments:
        report.unlink(missing_ok=True)
    with report.with_suffix(".txt").open("wb") as log:
        return subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--reports", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--record", action="store_true", help="put the results in docs/findings.md")
    parser.add_argument("--packs", type=Path, metavar="FOLDER", help="where they were unpacked")
    parser.add_argument("--kernproof", default="kernproof", metavar="PROGRAM")
    parser.add_argument("--seconds", type=float, help="stop then, and keep the results so far")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    args = parser.parse_args(words[:split])
    args.reports.mkdir(parents=True, exist_ok=True)

    arguments = words[split + 1 :] or DEFAULT_ARGUMENTS
    runs = {adapter["name"]: start(adapter, args, arguments) for adapter in select(args.names)}
    deadline = time.monotonic() + (args.seconds or float("inf"))
    while time.monotonic() < deadline and any(run.poll() is None for run in runs.values()):
        time.sleep(0.2)
    for run in runs.values():
        run.send_signal(signal.SIGINT)
    for name, run in runs.items():
        code = run.wait()
        lines = (args.reports / f"{name}.txt").read_text("utf-8").splitlines()
        print(f"{name}: exit {code}: {lines[-1] if lines else 'no output'}")
    if args.record:
        record.add([args.reports / f"{name}.jsonl" for name in runs])
    return int(any(run.returncode for run in runs.values()))


if __name__ == "__main__":
    sys.exit(main())
