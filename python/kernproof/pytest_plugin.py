"""`pytest --kernproof BACKEND` turns each case into a test. One worker serves them all."""

# pytest loads this into every project's run, and before release 7 it lacks some of the types.
from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from ._judge import program


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernproof")
    group.addoption(
        "--kernproof",
        action="append",
        default=[],
        metavar="BACKEND",
        help="judge this back end, such as python:my_kernel.py; may be repeated",
    )
    group.addoption(
        "--kernproof-args",
        default="",
        metavar="ARGS",
        help='filters and flags, as for `kernproof run`: "attention --tier full"',
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("kernproof") and getattr(pytest, "version_tuple", (0,)) < (7,):
        raise pytest.UsageError(f"--kernproof needs pytest 7 or later, not {pytest.__version__}")


# The older kind of wrapper is used because every version of pluggy has it.
@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, None]:
    outcome = yield
    if isinstance(collector, pytest.Session):
        for backend in collector.config.getoption("kernproof"):
            name = f"kernproof[{backend}]"
            suite = Suite.from_parent(collector, name=name, nodeid=name, backend=backend)
            outcome.get_result().result.append(suite)


class Failure(Exception):
    """A case failed, or kernproof could not run it."""


class Suite(pytest.Collector):
    """The cases of one back end, and the kernproof process that runs them."""

    def __init__(self, *, backend: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._backend = backend
        self._late_failures: list[str] = []

    def collect(self) -> Iterator[Case]:
        arguments = shlex.split(self.config.getoption("kernproof_args"))
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [program(), "feed", "--backend", self._backend, *arguments],
            env={"KERNPROOF_PYTHON": sys.executable, **os.environ},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
        )
        self.config.add_cleanup(self._stop)
        try:
            names = self._ask(None)
        except Failure as failure:
            raise self.CollectError(str(failure)) from None
        self._errors.seek(0)
        for line in self._errors.read().splitlines():
            if line.startswith("warning: "):
                self.warn(pytest.PytestWarning(line.removeprefix("warning: ")))
        return (Case.from_parent(self, name=name) for name in names)

    def run(self, name: str) -> Any:
        """Runs a case, or ends the worker if the name is empty."""
        result = self._ask(name)
        if (correction := result["correction"]) and correction["fails"]:
            self._late_failures.append(correction["text"])
        return result

    def teardown(self) -> None:
        """Reports the cases whose worker went wrong after their tests had passed."""
        if self._process.poll() is None:
            self.run("")
        failures, self._late_failures = self._late_failures, []
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)

    def _ask(self, request: str | None) -> Any:
        assert self._process.stdin and self._process.stdout
        if request is not None and self._process.poll() is None:
            self._process.stdin.write(f"{request}\n".encode())
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._process.wait()
        self._errors.seek(0)
        raise Failure(self._errors.read())

    def _stop(self) -> None:
        self._process.communicate()
        self._errors.close()


class Case(pytest.Item):
    def runtest(self) -> None:
        assert isinstance(self.parent, Suite)
        result = self.parent.run(self.name)
        if result["fails"]:
            raise Failure(result["text"])
        if result["status"] == "unsupported":
            pytest.skip(result["reason"])
        if result["status"] == "known-failure":
            pytest.xfail(result["reason"])

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, Failure):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[os.PathLike[str], int, str]:
        return self.path, 0, self.name
