"""The libraries that the ready adapters call: which versions they need, and what is installed.

Nothing here imports a library, so `python -m kernproof.adapters._libraries` answers at once.
"""

import ctypes
import ctypes.util
import importlib.metadata
import json
import re
from dataclasses import dataclass

from kernproof._registry import Unavailable


@dataclass(frozen=True)
class Library:
    distributions: tuple[str, ...]
    """The names under which pip may know it."""
    oldest: str
    """The oldest version that has the functions which the adapters call."""

    def installed(self) -> str | None:
        for name in self.distributions:
            for distribution in importlib.metadata.distributions(name=name):
                return distribution.version
        return None

    def advice(self) -> str:
        return f"pip install '{self.distributions[0]}>={self.oldest}'"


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
    "flashinfer": Library(("flashinfer-python",), "0.7.6"),
    "ggml": Ggml((), "0.12"),
    "jax": Library(("jax",), "0.4.31"),
    "mlx": Library(("mlx",), "0.30"),
    "modelopt": Library(("nvidia-modelopt",), "0.49"),
    "onnx": Library(("onnx",), "1.18"),
    "onnxruntime": Library(("onnxruntime", "onnxruntime-gpu"), "1.23"),
    "sglang": Library(("sglang",), "1.0.1"),
    "torch": Library(("torch",), "2.5"),
    "transformers": Library(("transformers",), "5"),
    "triton": Library(("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton"), "3"),
    "vllm": Library(("vllm",), "0.36"),
}


def open_ggml() -> ctypes.CDLL:
    return ctypes.CDLL(ctypes.util.find_library("ggml") or "libggml.so")


def require(*names: str) -> None:
    """Stops the worker with one line if a library is missing or too old."""
    for name in names:
        if problem := _problem(name, LIBRARIES[name].installed()):
            raise Unavailable(problem)


def _problem(name: str, version: str | None) -> str | None:
    library = LIBRARIES[name]
    if version is None:
        return f"{name} is not installed; {library.advice()}"
    if _release(version) < _release(library.oldest):
        return f"{name} {version} is older than {library.oldest}; {library.advice()}"
    return None


def _release(version: str) -> list[int]:
    """The leading numbers, so that a pre-release or a local build counts as its release."""
    leading = re.match(r"[\d.]*", version)
    return [int(number) for number in re.findall(r"\d+", leading.group() if leading else "")]


if __name__ == "__main__":
    versions = {name: library.installed() for name, library in LIBRARIES.items()}
    states = {name: {"version": v, "problem": _problem(name, v)} for name, v in versions.items()}
    print(json.dumps(states))
