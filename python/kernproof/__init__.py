"""Tells whether an LLM inference kernel is right, and if not, what is wrong with it.

`check` and `assert_sdpa` judge the tensors of your own test, `watch` judges a running model, and
`kernel` makes an adapter for kernproof's own cases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._registry import Unsupported, kernel
from ._sequences import Sequence, sequences

if TYPE_CHECKING:
    from ._check import Verdict, assert_conforms, check, expected
    from ._sdpa import assert_sdpa
    from ._watch import watch, watched

__all__ = [
    "Sequence",
    "Unsupported",
    "Verdict",
    "assert_conforms",
    "assert_sdpa",
    "check",
    "expected",
    "kernel",
    "sequences",
    "watch",
    "watched",
]
_HOMES = {"assert_sdpa": "._sdpa", "watch": "._watch", "watched": "._watch"}


def __getattr__(name: str) -> Any:
    """An adapter, and the script that `shrink` writes, load only what they use."""
    if name not in __all__:
        raise AttributeError(f"module 'kernproof' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "._check"), __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
