"""Judges the caller's own tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ._arrays import Raw, is_torch, to_torch
from ._judge import ask_shared, question

Named = Mapping[str, Any]


@dataclass(frozen=True)
class Verdict:
    """Whether a call was right. Its text is what `kernproof run` would print."""

    ok: bool
    causes: list[str]
    """The names of the known causes that explain a wrong result, likeliest first."""
    _text: str = field(repr=False)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self._text


class Expected(NamedTuple):
    """Three f64 arrays in the shape of an output."""

    value: Any
    """The exact result. It is NaN where any value is right."""
    bound: Any
    """How far an honest kernel may be from `value`."""
    sigma: Any
    """The RMS of an honest kernel's error."""


def check(
    op: str,
    inputs: Named,
    outputs: Named,
    params: Named | None = None,
    *,
    precision: Named | None = None,
    layout: str | None = None,
) -> Verdict:
    """Judges the outputs that a kernel gave for these inputs.

    inputs, outputs: arrays of PyTorch, NumPy, JAX or MLX, by the operation's names.
    params: the parameters that differ from the operation's defaults.
    precision: what the kernel rounds beyond the default, such as {"scores": "bf16"}.
    layout: "bhsd" or "bshd" if the tensors have a batch axis.

    Raises ValueError if the call is not valid, or if its tensors seem to be in another layout.
    """
    __tracebackhide__ = True
    request, tensors = question("judge", op, inputs, outputs, params, precision, layout=layout)
    try:
        reply, _ = ask_shared(request, *tensors)
    except ValueError as refusal:
        # The frames below this one say nothing of the caller's mistake.
        raise refusal.with_traceback(None) from None
    return Verdict(reply["ok"], reply["causes"], reply["text"])


def assert_conforms(
    op: str,
    inputs: Named,
    outputs: Named,
    params: Named | None = None,
    *,
    precision: Named | None = None,
    layout: str | None = None,
) -> None:
    """Like `check`, but raises AssertionError with the verdict if an output is wrong."""
    __tracebackhide__ = True
    verdict = check(op, inputs, outputs, params, precision=precision, layout=layout)
    if not verdict.ok:
        raise AssertionError(str(verdict))


def expected(
    op: str,
    inputs: Named,
    params: Named | None = None,
    *,
    precision: Named | None = None,
    layout: str | None = None,
) -> dict[str, Expected]:
    """The exact value of each output, with its budget.

    The arrays are torch tensors on the CPU if an input is one, and NumPy arrays otherwise.
    """
    request, tensors = question("expect", op, inputs, {}, params, precision, layout=layout)
    _, parts = ask_shared(request, *tensors)
    batch = next((one["shape"][0] for one in request["inputs"] if one["name"] in ("q", "x")), 1)

    def convert(part: Raw) -> Any:
        if any(map(is_torch, inputs.values())):
            array = to_torch(part)
        else:
            import numpy

            array = numpy.frombuffer(part.data).reshape(part.shape)
        if layout is None or array.ndim not in (2, 3):
            return array
        array = array.reshape(batch, len(array) // max(batch, 1), *part.shape[1:])
        return array.swapaxes(1, 2) if layout == "bhsd" else array

    names = dict.fromkeys(name.rpartition(".")[0] for name in parts)
    return {
        name: Expected(*(convert(parts[f"{name}.{part}"]) for part in Expected._fields))
        for name in names
    }
