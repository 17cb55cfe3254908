"""What a watch has found, and its summary."""

import json
import re
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._check import Verdict

# A server may be watched for days, so later passes are only counted.
MOST_CALLS = 100_000


@dataclass(frozen=True)
class Call:
    """One call that was judged."""

    module: str
    """The module's name in the model, or the function's if no module was running."""
    step: int
    """The number of the model's forward pass, from 0."""
    op: str
    verdict: Verdict
    file: Path | None = None
    """The tensor file of a wrong call, for `kernproof verify`."""

    def __str__(self) -> str:
        saved = f"\n    rerun: kernproof verify {shlex.quote(str(self.file))}" if self.file else ""
        return f"{self.module}, step {self.step}\n{self.verdict}{saved}"


@dataclass
class Unjudged:
    """Calls that were seen and could not be judged, all for one reason."""

    op: str
    """The operation, or else the class of the modules."""
    reason: str
    modules: Counter[str]
    """The number of calls of each."""


class Findings:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        """The calls that were judged, in order."""
        self.first_wrong: Call | None = None
        self._unjudged: dict[tuple[str, str], Unjudged] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._measured: dict[str, dict[str, Any]] = {}
        self._wrong_modules: Counter[str] = Counter()

    @property
    def not_judged(self) -> list[Unjudged]:
        return list(self._unjudged.values())

    def _add(self, call: Call) -> None:
        self._counts[call.op, "pass" if call.verdict.ok else "wrong"] += 1
        if len(self.calls) < MOST_CALLS or not call.verdict.ok:
            self.calls.append(call)
        if not call.verdict.ok:
            self.first_wrong = self.first_wrong or call
            self._wrong_modules[f"{call.module} ({call.op})"] += 1

    def _add_unjudged(self, module: str, op: str, reason: str) -> bool:
        """Says whether the reason is new for that module. Numbers in a reason do not count."""
        key = op, re.sub(r"\d+", "", reason)
        if key not in self._unjudged:
            self._unjudged[key] = Unjudged(op, reason, Counter())
        self._unjudged[key].modules[module] += 1
        return self._unjudged[key].modules[module] == 1

    def __str__(self) -> str:
        lines = []
        if self.first_wrong:
            lines += [f"first wrong call: {self.first_wrong}", "", "wrong calls by module:"]
            lines += [f"{count:>7} x {name}" for name, count in self._wrong_modules.items()]
            lines.append("")
        if self._unjudged:
            lines.append("not judged:")
            for one in self._unjudged.values():
                name, *others = one.modules
                where = f"{name} and {len(others)} more" if others else name
                lines.append(f"{one.modules.total():>7} x {one.op} in {where}: {one.reason}")
            lines.append("")
        columns = "pass", "wrong", "not sampled"
        if self._counts:
            lines.append(f"{'operation':<24}" + "".join(f"{name:>13}" for name in columns))
        for op in sorted({op for op, _ in self._counts}):
            lines.append(f"{op:<24}" + "".join(f"{self._counts[op, x]:>13}" for x in columns))
        lines += [f"measured: {name}: {json.dumps(keys)}" for name, keys in self._measured.items()]
        totals = {x: sum(n for key, n in self._counts.items() if key[1] == x) for x in columns}
        if not self.calls:
            lines.append("no call was judged")
        totals["not judged"] = sum(one.modules.total() for one in self._unjudged.values())
        lines.append(", ".join(f"{count} {name}" for name, count in totals.items()))
        return "\n".join(lines)
