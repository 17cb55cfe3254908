"""Judges the calls of a running PyTorch model, each on its own inputs.

`hooks` sees a call, one of the `readers` says it in the terms of an operation, `sampling` decides
how much of it is judged, and `session` asks the judge.
"""

from .own import watched
from .session import Watch as watch

__all__ = ["watch", "watched"]
