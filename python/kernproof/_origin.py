"""Describes the code that an adapter loaded, so that a run can tell when it was edited."""

import hashlib
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

from ._load import parse

PACKAGE = Path(__file__).parent
# The worker needs these, and the script that `shrink` writes does not.
WORKER_ONLY = {
    "_call",
    "_fence",
    "_graphs",
    "_hardware",
    "_memory",
    "_origin",
    "_replies",
    "_timing",
    "_worker",
}


def describe(target: str, loaded: list[ModuleType]) -> dict[str, Any]:
    """The keys `adapter` and `fingerprint` of a greeting. `loaded` came with the adapter."""
    source, function = parse(target)
    own = (_file(module) for module in list(sys.modules.values()))
    package = [file for file in own if file and file.is_relative_to(PACKAGE)]
    adapter = {
        "file": str(source.resolve()) if isinstance(source, Path) else None,
        "module": None if isinstance(source, Path) else source,
        "function": function,
        "package": sorted(
            file.relative_to(PACKAGE).as_posix() for file in package if file.stem not in WORKER_ONLY
        ),
        "libraries": _libraries(),
    }
    return {"adapter": adapter, "fingerprint": _fingerprint(loaded)}


def _libraries() -> dict[str, str]:
    """The versions that known failures can be limited to."""
    from .adapters._libraries import LIBRARIES

    # ggml is no Python module, so its bindings stand for it.
    names = {*sys.modules, *(["ggml"] if "kernproof.adapters._ggml_graph" in sys.modules else [])}
    loaded = (library for library in LIBRARIES.values() if library.module in names)
    return {library.module: version for library in loaded if (version := library.installed())}


def _fingerprint(loaded: list[ModuleType]) -> str:
    """A hash of the user's own files, and of the versions of installed libraries."""
    installed = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    digest = hashlib.sha256()
    for module in sorted(loaded, key=lambda module: module.__name__):
        if not (file := _file(module)):
            continue
        is_library = "site-packages" in file.parts or any(map(file.is_relative_to, installed))
        version = str(vars(module).get("__version__", ""))
        digest.update(version.encode() if is_library else file.read_bytes())
    return digest.hexdigest()[:16]


def _file(module: Any) -> Path | None:
    # A lazy module would import its contents if it were asked for a missing attribute.
    name = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(name) if isinstance(name, str) and Path(name).is_file() else None
