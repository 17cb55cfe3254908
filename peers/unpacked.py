"""Lets adapters run on the packs of `pack.py`, and carries what they compiled to the next machine.

python3 peers/unpacked.py FOLDER ARCHIVE.tar.xz     saves the compiled kernels

That archive is unpacked like any other pack.
"""

import argparse
import os
import shutil
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHES = {
    "CUDA_CACHE_PATH": "driver",
    "DG_JIT_CACHE_DIR": "deepgemm",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash-attention-4",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "SGLANG_JIT_CACHE_DIR": "sglang",
    "TRITON_CACHE_DIR": "triton",
}
FLASHINFER_MODULES = Path("sites/flashinfer/flashinfer/data/aot")
"""FlashInfer loads a module from here without asking whether its sources are newer."""


def environment(folder: Path, adapter: str, library: str) -> dict[str, str]:
    """Each library is alone on the path, since the engines import the others if they find them."""
    sites = folder / "sites"
    path = [HERE / "standins", sites / "common", sites / library]
    if adapter == "flash-attention-4":
        path += [sites / "cutlass", sites / "cutlass/nvidia_cutlass_dsl/dsl_packages"]
    nvcc = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve()
    return {
        **{variable: str(folder / "caches" / name) for variable, name in CACHES.items()},
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "CUDA_HOME": str(nvcc.parents[1]),
        "CUDA_CACHE_MAXSIZE": str(4 << 30),
        "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",
        "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
        "FLASHINFER_EXTRA_LDFLAGS": "-s -Wl,-z,lazy",
        "FLASHINFER_NO_DOWNLOAD": "1",
        "FLASHINFER_NVCC_LAUNCHER": str(HERE / "flashinfer-nvcc"),
        "TRITON_STORE_BINARY_ONLY": "1",
    }


def compiled(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Each file that is worth keeping, and its place in the folder."""
    caches = folder / "caches"
    for module in (caches / "flashinfer").glob("**/cached_ops/*/*.so"):
        yield module, FLASHINFER_MODULES / module.parent.name / module.name
    kept = [folder / FLASHINFER_MODULES]
    kept += [caches / name for name in CACHES.values() if name != "flashinfer"]
    for file in sorted(file for root in kept for file in root.rglob("*")):
        if file.is_file() and file.suffix != ".o":
            yield file, file.relative_to(folder)


def save(folder: Path, archive: Path) -> None:
    # Python's own xz would use one core.
    with (
        archive.open("wb") as output,
        subprocess.Popen(["xz", "-3", "-T0"], stdin=subprocess.PIPE, stdout=output) as xz,
        tarfile.open(fileobj=xz.stdin, mode="w|") as tar,
    ):
        for file, place in compiled(folder):
            tar.add(file, place)
    if xz.returncode:
        raise SystemExit(f"xz could not write {archive}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("archive", type=Path)
    args = parser.parse_args()
    save(args.folder, args.archive)
