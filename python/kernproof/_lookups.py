"""Notes which inputs and parameters an adapter asks for by name.

An adapter that looks for `mask` knows of masks, so the runner may judge it on them.
"""

from collections.abc import Iterator
from typing import Any


class Watched(dict[str, Any]):
    def __init__(self, entries: dict[str, Any]) -> None:
        super().__init__(entries)
        self._names: set[str] = set()
        self._is_walked = False

    def looked_up(self) -> set[str]:
        """An adapter that walks through every key shows nothing by looking them up."""
        return self._names - self.keys() if self._is_walked else set(self._names)

    def __getitem__(self, name: str) -> Any:
        self._note(name)
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self._note(name)
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._note(name)
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:
        self._is_walked = True
        return super().__iter__()

    def keys(self) -> Any:
        self._is_walked = True
        return super().keys()

    def _note(self, name: object) -> None:
        if isinstance(name, str):
            self._names.add(name)
