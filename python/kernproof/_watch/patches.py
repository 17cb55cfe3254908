"""Puts wrappers in the place of functions, and takes them out again."""

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


class Patches:
    def __init__(self) -> None:
        self._places: list[tuple[Any, str, Function, Function]] = []
        self._wrappers: dict[int, Function] = {}
        self._lock = threading.Lock()
        self._lifts = 0

    def wrap(self, owner: Any, name: str, make: Callable[[Function], Function]) -> None:
        """Does nothing if the owner has no such function, or if it is wrapped already."""
        original = vars(owner).get(name)
        if callable(original) and not any(original is one for one in self._wrappers.values()):
            if id(original) not in self._wrappers:
                self._wrappers[id(original)] = make(original)
            self._put(owner, name, original)

    def wrap_aliases(self) -> None:
        """Reaches the modules that have imported a wrapped function by name."""
        for module in list(sys.modules.values()):
            # PyTorch's compiler finds its own functions by their identity.
            if type(module) is not ModuleType or str(vars(module).get("__name__")).startswith(
                ("torch.", "kernproof.")
            ):
                continue
            entries = vars(module).copy()
            if not self._wrappers.keys().isdisjoint(map(id, entries.values())):
                for name, value in entries.items():
                    if id(value) in self._wrappers:
                        self._put(module, name, value)

    def remove(self) -> None:
        """Whatever someone else has put in a wrapper's place stays there."""
        for owner, name, original, wrapper in self._places:
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, original)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """A compiler then sees the model as it is."""
        with self._lock:
            self._lifts += 1
            self.remove()
        try:
            yield
        finally:
            with self._lock:
                self._lifts -= 1
                for owner, name, original, wrapper in self._places:
                    if not self._lifts and vars(owner).get(name) is original:
                        setattr(owner, name, wrapper)

    def close(self) -> None:
        with self._lock:
            self.remove()
            self._places.clear()
            self._wrappers.clear()

    def _put(self, owner: Any, name: str, original: Function) -> None:
        self._places.append((owner, name, original, self._wrappers[id(original)]))
        setattr(owner, name, self._wrappers[id(original)])


class OnImport:
    """An entry of `sys.meta_path` that hands certain modules to `loaded`, once they have run."""

    def __init__(self, names: set[str], loaded: Callable[[ModuleType], None]) -> None:
        self._names, self._loaded = names, loaded
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._loaded)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, loaded: Callable[[ModuleType], None]) -> None:
        self._loader, self._loaded = loader, loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._loaded(module)
