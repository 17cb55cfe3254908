"""Stands in for the dependencies that an engine imports, but that its kernels never call.

Python loads this file at its start if the folder is on PYTHONPATH. Every module of vLLM, SGLang and
FlashInfer stays the real one, and a package that is installed is never replaced.
"""

import importlib.abc
import importlib.machinery
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGES = frozenset(Path(__file__).with_name("packages.txt").read_text().split())


class _Placeholder(type):
    """A class that can be inherited from and named in annotations, and has every attribute."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _placeholder(f"{cls.__name__}.{name}")

    def __getitem__(cls, _: object) -> Any:
        return cls


def _placeholder(name: str) -> Any:
    def refuse(self: object, *args: object, **kwargs: object) -> None:
        raise RuntimeError(f"{name} is only a stand-in; install its package")

    def accept_options(cls: Any, /, **options: object) -> None:
        pass

    members = {"__init__": refuse, "__init_subclass__": classmethod(accept_options)}
    return _Placeholder(name, (), members)


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _placeholder(f"{self.__name__}.{name}"))
        return getattr(self, name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        parent = sys.modules.get(name.rpartition(".")[0])
        if name in PACKAGES or isinstance(parent, _Module):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


sys.meta_path.append(_Finder())
