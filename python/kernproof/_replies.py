"""The worker's replies, whatever kind of array an adapter takes."""

import inspect
import json
import os
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from . import _untested
from ._registry import Kernel, Misfit, Unavailable, Unsupported, takes_outputs

Reply = tuple[dict[str, Any], list[Any]]


def reply_to(
    kernel: Kernel,
    request: dict[str, Any],
    run: Callable[[], Reply],
    is_healthy: Callable[[], bool],
) -> Reply:
    """`run` makes a call that has tensors. Whatever it raises becomes a reply."""
    _untested.take()
    try:
        if request["outputs"]:
            return run()
        return {"status": "done", "result": _result(kernel, request["params"])}, []
    except Unsupported as refusal:
        return {"status": "unsupported", "reason": str(refusal) or "no reason given"}, []
    except Misfit as misfit:
        return {"status": "wrong", "reason": str(misfit)}, []
    except (Exception, SystemExit) as error:
        return {"status": "failed", "reason": describe(error), "healthy": is_healthy()}, []


def done(
    kernel: Kernel, request: dict[str, Any], returned: Any, changes: list[bool], looked_up: set[str]
) -> dict[str, Any]:
    """The reply to a call that has run. `changes` says which buffers it has written to."""

    def is_omitted(name: str, view: dict[str, Any]) -> bool:
        if view in request["inputs"].values() or (returned or {}).get(name) is not None:
            return False
        # A right result may have the bytes that its buffer started with, such as all -1.
        may_be_written = takes_outputs(kernel) and name not in request.get("optional", [name])
        return not (may_be_written or changes[view["buffer"]])

    reply: dict[str, Any] = {"status": "done"}
    # The first release's runner sends no `optional`, and refuses keys that it does not know.
    if "optional" in request:
        reply["not_tested"] = _untested.take()
        reply["looked_up"] = sorted(looked_up)
    reply["buffers"] = [index for index, is_changed in enumerate(changes) if is_changed]
    reply["omitted"] = [name for name, view in request["outputs"].items() if is_omitted(name, view)]
    return reply


def describe(error: BaseException) -> str:
    """One line, then the traceback from the adapter's first frame on."""
    if isinstance(error, Unavailable):
        return str(error)
    frames = error.__traceback__
    while frames and _is_harness(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    headline = f"{type(error).__name__}: {error}".splitlines()[0]
    details = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return headline[:300] if details == headline else f"{headline[:300]}\n{details[-6000:]}"


def _is_harness(file: str) -> bool:
    return os.path.dirname(file) == os.path.dirname(__file__) or "importlib" in file


def _result(kernel: Kernel, params: dict[str, Any]) -> dict[str, Any]:
    """Of an operation without tensors, for which a refusal is a result."""
    takes_tensors = len(inspect.signature(kernel.function).parameters) > 1
    try:
        result = kernel.function(params, {}) if takes_tensors else kernel.function(params)
    except ValueError as refusal:
        return {"error": str(refusal)}
    if not isinstance(result, Mapping):
        raise Misfit(f"the adapter returned a {type(result).__name__}, not a dict")
    try:
        return dict(json.loads(json.dumps(dict(result), allow_nan=False, default=_as_list)))
    except (TypeError, ValueError) as error:
        raise Misfit(f"the result is not JSON: {error}") from error


def _as_list(array: Any) -> Any:
    if not hasattr(array, "tolist"):
        raise TypeError(f"it holds a {type(array).__name__}")
    return array.tolist()
