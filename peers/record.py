"""Keeps the results of ready adapters in `record/`, and makes the tables of docs/findings.md.

python3 peers/record.py REPORT.jsonl...     records these runs, and writes the tables
python3 peers/record.py --check             fails if the tables do not show the record
"""

import argparse
import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
RECORD, PAGE = HERE / "record", HERE.parent / "docs/findings.md"
FORMAT_VERSION = 1
COLUMNS = {
    "flash-attention-3": "FA3",
    "flash-attention-4": "FA4",
    "flashinfer": "FlashInfer",
    "flashmla": "FlashMLA",
    "deepgemm": "DeepGEMM",
    "vllm": "vLLM",
    "sglang": "SGLang",
    "fla$|fla-": "fla-core",
    "ggml": "ggml",
    "mlx": "MLX",
    "onnxruntime": "ONNX Runtime",
    "sdpa|flex|torch": "PyTorch",
    "": "others",
}
"""The title of each library, by the start of its adapters' names."""
FRAMEWORKS = ["torch", "transformers", "triton"]
"""These are named only for an adapter that has no other library."""
FAILURES = ["demand", "arithmetic", "fault"]
OUTCOMES = ["pass", *FAILURES, "unsupported"]
SWEPT_EXAMPLES = 3
"""The sweep's failures are all counted, but only this many are named for an operation and cause."""

Json = dict[str, Any]


def outcome(line: Json) -> str:
    """It does not depend on which failures were known during the run."""
    if line["status"] in ("pass", "unexpected-pass"):
        return "pass"
    if line["status"] == "unsupported":
        return "unsupported"
    cause = line.get("causes", [{}])[0]
    if cause.get("name") in line.get("tags", []):
        return "demand"
    return "arithmetic" if "passes_with" in cause else "fault"


def named_failures(lines: list[Json]) -> dict[str, str]:
    """The causes of each failure, by its case."""
    named, swept = {}, Counter[tuple[str, str]]()
    for line in sorted(lines, key=lambda line: line["id"]):
        if outcome(line) not in FAILURES:
            continue
        causes = " ".join(cause["name"] for cause in line.get("causes", []))
        if line.get("sweep"):
            swept[line["op"], causes] += 1
            if swept[line["op"], causes] > SWEPT_EXAMPLES:
                continue
        named[line["id"]] = causes
    return named


def summarize(report: Path) -> tuple[str, Json]:
    """The adapter's name, and its record."""
    try:
        lines = [json.loads(text) for text in report.read_text("utf-8").splitlines()]
        first, run = lines[0], lines[0]["run"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SystemExit(f"{report} is no report of `kernproof run`: {error!r}") from error
    name = first["backend"].removeprefix("python:")
    if not re.fullmatch(r"[a-z0-9-]+", name) or name == first["backend"] or run["seeds"] != 1:
        raise SystemExit(f"{report} is not of a ready adapter, on one seed")
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for line in lines:
        counts[line["op"]][outcome(line)] += 1
    return name, {
        "version": FORMAT_VERSION,
        "libraries": first.get("libraries", {}),
        "device": first.get("hardware", {}).get("name", "CPU"),
        "precision": run.get("precision", "declared"),
        "planned": run["lines"],
        "sweep": any(line.get("sweep") for line in lines),
        "unsupported": sum(own.pop("unsupported", 0) for own in counts.values()),
        "not_built": sum("not built ahead" in line.get("reason", "") for line in lines),
        "judged": {op: dict(sorted(own.items())) for op, own in sorted(counts.items()) if own},
        "failures": named_failures(lines),
    }


def read_record() -> dict[str, Json]:
    records = {file.stem: json.loads(file.read_text("utf-8")) for file in RECORD.glob("*.json")}
    for name, record in records.items():
        if record.get("version") != FORMAT_VERSION:
            raise SystemExit(f"{RECORD / name}.json is not of version {FORMAT_VERSION}")
    order = list(COLUMNS.values())
    return dict(sorted(records.items(), key=lambda item: (order.index(column(item[0])), item[0])))


def column(adapter: str) -> str:
    return next(title for start, title in COLUMNS.items() if re.match(start, adapter))


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def by_operation(records: dict[str, Json]) -> str:
    cells: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for name, record in records.items():
        for op, counts in record["judged"].items():
            cells[op][column(name)].update(counts)

    def cell(counts: Counter[str]) -> str:
        text = f"{counts['pass']}/{counts.total()}" if counts else ""
        return f"**{text}**" if counts["fault"] else text

    titles = list(dict.fromkeys(map(column, records)))
    rows = [[f"`{op}`", *(cell(cells[op][title]) for title in titles)] for op in sorted(cells)]
    return table(["operation", *titles], rows)


def by_adapter(records: dict[str, Json]) -> str:
    rows = []
    for name, record in records.items():
        counts = sum(map(Counter, record["judged"].values()), Counter[str]())
        counts["unsupported"] = record["unsupported"]
        versions = record["libraries"]
        versions = {key: versions[key] for key in versions if key not in FRAMEWORKS} or versions
        missing = record["planned"] - counts.total()
        notes = [
            *(["with the sweep"] if record.get("sweep") else []),
            *(["measured precision"] if record["precision"] == "measured" else []),
            *([f"{record['not_built']} not built"] if record["not_built"] else []),
            *([f"{missing:,} not run"] if missing else []),
        ]
        libraries = ", ".join(f"{library} {version}" for library, version in versions.items())
        numbers = (f"{counts[key]:,}" for key in OUTCOMES)
        rows.append([f"`{name}`", libraries, record["device"], *numbers, "; ".join(notes)])
    return table(["adapter", "libraries", "device", *OUTCOMES, "notes"], rows)


def page() -> str:
    """The page as it is, with fresh tables between its markers."""
    text, records = PAGE.read_text("utf-8"), read_record()
    for name, make in ("operations", by_operation), ("adapters", by_adapter):
        start, end = f"<!-- {name}: made by peers/record.py -->\n", "<!-- end -->"
        if start not in text:
            raise SystemExit(f"{PAGE} lacks the line {start.strip()}")
        before, _, rest = text.partition(start)
        text = before + start + make(records) + rest[rest.index(end) :]
    return text


def add(reports: list[Path]) -> None:
    RECORD.mkdir(exist_ok=True)
    for name, record in list(map(summarize, reports)):
        (RECORD / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n", "utf-8")
    PAGE.write_text(page(), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", type=Path, metavar="REPORT")
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    if args.check and args.reports:
        parser.error("--check takes no reports")
    if not args.check:
        add(args.reports)
    elif page() != PAGE.read_text("utf-8"):
        raise SystemExit(f"{PAGE} is out of date; run peers/record.py")
