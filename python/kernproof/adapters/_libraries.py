"""The libraries that the ready adapters call: which versions they need, and what is installed.

Nothing here imports a library, so `python -m kernproof.adapters._libraries` answers at once.
"""

import ctypes
import ctypes.util
import importlib.metadata
import importlib.util
import json
import re
from dataclasses import dataclass

from kernproof._registry import Unavailable

UNKNOWN_VERSION = "(version unknown)"


@dataclass(frozen=True)
class Library:
    module: str
    distributions: tuple[str, ...]
    """The names under which pip may know it."""
    oldest: str = ""
    """The oldest version that the adapters were tried with."""

    def installed(self) -> str | None:
        for name in self.distributions:
            for distribution in importlib.metadata.distributions(name=name):
                return distribution.version
        # A checkout on PYTHONPATH has no metadata.
        try:
            spec = importlib.util.find_spec(self.module)
        except ValueError:
            # An adapter has put a stand-in of its own among the modules.
            return UNKNOWN_VERSION
        return UNKNOWN_VERSION if spec and spec.origin else None

    def advice(self) -> str:
        name = self.distributions[0]
        return f"pip install '{name}>={self.oldest}'" if self.oldest else f"pip install {name}"


class Ggml(Library):
    """A shared library, which the system's loader finds."""

    def installed(self) -> str | None:
        try:
            version = open_ggml().ggml_version
        except OSError:
            return None
        except AttributeError:
            return "0"
        version.restype = ctypes.c_char_p
        return str(version().decode())

    def advice(self) -> str:
        return "install llama.cpp, and add the folder of libggml to LD_LIBRARY_PATH"


LIBRARIES = {
    library.module: library
    for library in [
        Library("cutlass", ("nvidia-cutlass-dsl",)),
        Library("fla", ("fla-core",), "0.6.2"),
        Library("flashinfer", ("flashinfer-python",), "0.7.8"),
        Ggml("ggml", (), "0.12"),
        Library("jax", ("jax",)),
        Library("mlx", ("mlx",), "0.32"),
        Library("modelopt", ("nvidia-modelopt",)),
        Library("onnx", ("onnx",), "1.24"),
        Library("onnxruntime", ("onnxruntime", "onnxruntime-gpu"), "1.32"),
        Library("sglang", ("sglang",), "1.0.1"),
        Library("torch", ("torch",)),
        Library("transformers", ("transformers",)),
        Library("triton", ("triton",)),
        Library("vllm", ("vllm",), "0.36"),
    ]
}
# Its Triton attention has kept its interface for longer than the rest.
LIBRARIES["vllm-triton"] = Library("vllm", ("vllm",), "0.35")


def open_ggml() -> ctypes.CDLL:
    return ctypes.CDLL(ctypes.util.find_library("ggml") or "libggml.so")


def require(*names: str) -> None:
    """Stops the worker with one line if a library is missing or too old."""
    for name in names:
        if problem := _problem(LIBRARIES[name], LIBRARIES[name].installed()):
            raise Unavailable(problem)


def _problem(library: Library, version: str | None) -> str | None:
    name = library.module
    if version is None:
        return f"{name} is not installed; {library.advice()}"
    if version != UNKNOWN_VERSION and _release(version) < _release(library.oldest):
        return f"{name} {version} is older than {library.oldest}; {library.advice()}"
    return None


def _release(version: str) -> list[int]:
    """The leading numbers, so that a pre-release or a local build counts as its release."""
    leading = re.match(r"[\d.]*", version)
    return [int(number) for number in re.findall(r"\d+", leading.group() if leading else "")]


def _state(library: Library) -> dict[str, str | None]:
    version = library.installed()
    return {"name": library.module, "version": version, "problem": _problem(library, version)}


if __name__ == "__main__":
    print(json.dumps({key: _state(library) for key, library in LIBRARIES.items()}))
