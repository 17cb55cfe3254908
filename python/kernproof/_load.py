"""Finds the kernels of `FILE.py`, `MODULE`, or either with `:FUNCTION`."""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path

from ._registry import KERNELS, Kernel


def parse(target: str) -> tuple[Path | str, str]:
    """The file or the module, and the function if one is named."""
    source, _, function = target.rpartition(":")
    if not source or not function.isidentifier() or Path(target).is_file():
        source, function = target, ""
    return Path(source) if source.endswith(".py") or Path(source).is_file() else source, function


def load(target: str) -> dict[str, Kernel]:
    """The kernels by operation."""
    source, function = parse(target)
    if isinstance(source, Path):
        _run_file(source.resolve())
    else:
        importlib.import_module(source)

    kernels: dict[str, Kernel] = {}
    for kernel in KERNELS:
        name = getattr(kernel.function, "__name__", "")
        if function in ("", name) and kernels.setdefault(kernel.op, kernel) is not kernel:
            raise ValueError(f"{source} has several {kernel.op} kernels; pick one: {source}:{name}")
    if not kernels:
        raise ValueError(f"{target} has no function with @kernproof.kernel(...)")
    return kernels


def _run_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    # The file's own name could hide a real module, as `triton.py` would; so its folder comes last.
    sys.path.append(str(path.parent))
    loader = importlib.machinery.SourceFileLoader("kernproof_adapter", str(path))
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(sys.modules[loader.name])
