"""The kernproof process that judges for this one. `runner/src/commands/library` is its end."""

import atexit
import contextlib
import json
import os
import shutil
import subprocess
import sysconfig
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ._arrays import FRAMEWORK_NAMES, MOST_BYTES, TYPES, Raw, raw

VERSION = 1
Message = dict[str, Any]
Rerun = Callable[[Message, dict[str, Raw]], Any]
"""Calls the kernel again for a probe. It returns one row of an output, or None."""


def program() -> str:
    """The binary that started this process, or else the one that was installed with the package."""
    installed = shutil.which("kernproof", path=sysconfig.get_path("scripts"))
    return os.environ.get("KERNPROOF_BINARY") or installed or "kernproof"


class Judge:
    """It answers one question at a time, and ends when its input is closed."""

    def __init__(self, *arguments: str) -> None:
        try:
            # In a session of its own, it outlives a Ctrl-C for long enough to write its reports.
            self._process = subprocess.Popen(
                [program(), "library", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=1 << 16,
                start_new_session=True,
            )
        except OSError as error:
            raise RuntimeError(f"the kernproof binary cannot be started: {error}") from error
        self._input: Any = self._process.stdin
        self._output: Any = self._process.stdout
        _RUNNING.add(self)
        greeting, _ = self._receive()
        if greeting.get("version") != VERSION:
            self.close()
            raise ValueError(greeting.get("error", f"{program()} is of another release"))

    @property
    def is_open(self) -> bool:
        return not self._input.closed and self._process.poll() is None

    def ask(
        self, request: Message, *tensors: Raw, rerun: Rerun | None = None
    ) -> tuple[Message, dict[str, Raw]]:
        """Raises ValueError if the request is refused."""
        line = _encode(request)
        try:
            self._send(line, *tensors)
            reply, received = self._receive()
            while rerun and "rerun" in reply:
                if (row := rerun(reply["rerun"], received)) is None:
                    self._send(_encode(None))
                else:
                    row = raw("row", row)
                    self._send(_encode(_describe("row", row)), row)
                reply, received = self._receive()
        except BaseException:
            # The conversation was cut off, so the next reply would be that of this request.
            self.close()
            raise
        if "error" in reply:
            raise ValueError(reply["error"])
        return reply, received

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._input.close()
        self._output.close()
        self._process.wait()
        _RUNNING.discard(self)

    def _send(self, line: bytes, *tensors: Raw) -> None:
        try:
            self._input.writelines([line, *(tensor.data for tensor in tensors)])
            self._input.flush()
        except BrokenPipeError:
            raise self._ended() from None

    def _receive(self) -> tuple[Message, dict[str, Raw]]:
        if not (line := self._output.readline()):
            raise self._ended()
        message, tensors = json.loads(line), {}
        for one in message["tensors"]:
            data = memoryview(bytearray(one["size"]))
            if self._output.readinto(data) != len(data):
                raise self._ended()
            tensors[one["name"]] = Raw(one["dtype"], (*one["shape"],), (*one["strides"],), data)
        return message, tensors

    def _ended(self) -> RuntimeError:
        self.close()
        return RuntimeError(f"{program()} ended early, with status {self._process.returncode}")


def question(
    ask: str, op: str, inputs: Any, outputs: Any, params: Any, precision: Any, **more: Any
) -> tuple[Message, list[Raw]]:
    """The request about one call, and the tensors that follow it."""
    if not isinstance(op, str):
        raise ValueError(f'`op` is a {type(op).__name__}; expected a name such as "attention"')
    request = {"ask": ask, "op": op, **more}
    tensors: list[Raw] = []
    for kind, given in ("inputs", inputs), ("outputs", outputs):
        named = {name: raw(name, x) for name, x in _entries(kind, given).items() if x is not None}
        request[kind] = [_describe(name, tensor) for name, tensor in named.items()]
        tensors += named.values()
    if (size := sum(len(tensor.data) for tensor in tensors)) > MOST_BYTES:
        raise ValueError(f"the tensors have {size} bytes, past the limit of {MOST_BYTES >> 30} GiB")
    for kind, given in ("params", params), ("precision", precision):
        request[kind] = _entries(kind, {} if given is None else given)
    return request, tensors


def ask_shared(request: Message, *tensors: Raw) -> tuple[Message, dict[str, Raw]]:
    """Asks the process that all threads share. It starts with the first question."""
    with _Shared.lock:
        if _Shared.judge is None or not _Shared.judge.is_open:
            _close_shared()
            _Shared.judge = Judge()
        return _Shared.judge.ask(request, *tensors)


def _entries(kind: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ValueError(f"`{kind}` must be a dict by name; it is a {type(given).__name__}")
    return dict(given)


def _describe(name: str, tensor: Raw) -> Message:
    dtype, shape, strides, data, _ = tensor
    return {"name": name, "dtype": dtype, "shape": shape, "strides": strides, "size": len(data)}


def _encode(message: Message | None) -> bytes:
    try:
        line = json.dumps(message, default=_plain, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{_culprit(message or {})} cannot be used: {error}") from None
    if len(line) >= 1 << 20:
        raise ValueError("the parameters are past the limit of 1 MiB")
    return line + b"\n"


def _culprit(message: Message) -> str:
    for name, value in (message.get("params", {}) | message.get("precision", {})).items():
        try:
            json.dumps(value, default=_plain, allow_nan=False)
        except (TypeError, ValueError):
            return f"`{name}`"
    return "the call"


def _plain(value: Any) -> Any:
    """A framework's type stands for its name, and its scalar for a number."""
    name = str(getattr(value, "__name__", value)).rpartition(".")[2]
    if name in FRAMEWORK_NAMES.values():
        return TYPES[name][0]
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"it is a {type(value).__name__}")
    return value.tolist()


class _Shared:
    lock = threading.Lock()
    judge: Judge | None = None


_RUNNING: "weakref.WeakSet[Judge]" = weakref.WeakSet()


@atexit.register
def _close_shared() -> None:
    if judge := _Shared.judge:
        # A daemon thread may still wait for its verdict, and hold the pipes.
        judge._process.kill()
        judge.close()
    _Shared.judge = None


def _forget_after_fork() -> None:
    """A copy of the parent's pipe would keep its judge alive, and mix two conversations."""
    for judge in _RUNNING:
        judge._input.raw.close()
        judge._output.raw.close()
        judge._process.returncode = 0
    _RUNNING.clear()
    _Shared.lock, _Shared.judge = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
