"""Fetches the GPU libraries, and packs what an H100 needs of them, for a machine with no network.

python3 peers/pack.py FOLDER [PACK...]

Each pack becomes FOLDER/packs/NAME.tar.xz. Unpacked into one folder, the packs give `sites/`, with
a folder for each library, which `row.py` puts on PYTHONPATH. It needs `strip` and `zstandard`.
"""

import argparse
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import fatbin

ARCHITECTURE = 90
PTX_VERSION = 9, 0
"""The newest that driver 580 compiles."""
PLATFORMS = ["manylinux_2_34", "manylinux_2_28", "manylinux_2_17", "manylinux2014"]
PYTHON_VERSION = "3.12"
XZ_PRESET = 3


class Pack(NamedTuple):
    site: str
    requirements: list[str]
    files: str
    """A regular expression for the start of the paths that are kept."""
    has_kernels: bool = False
    """Whether its shared libraries hold GPU code for several architectures."""


VLLM = ["vllm==0.36.0"]
METADATA = r"[^/]*\.dist-info/(METADATA|entry_points)"
PACKS = {
    "common": Pack(
        "common",
        [
            "annotated-types==0.8.0",
            "apache-tvm-ffi==0.1.16",
            "cachetools==8.0.5",
            "meteorjson==3.13.0",
            "msgspec==0.23.0",
            "pydantic==2.14.4",
            "pydantic-core==2.50.5",
            "typing-extensions==4.16.0",
            "typing-inspection==0.4.5",
        ],
        ".",
    ),
    "vllm": Pack(
        "vllm",
        VLLM,
        rf"{METADATA}|vllm/.*\.py$|vllm/.*H100.*\.json$|vllm/third_party/deep_gemm/",
    ),
    "vllm-kernels": Pack("vllm", VLLM, r"vllm/(_C_|_moe_C_|_flashmla)[^/]*\.so$", has_kernels=True),
    "flash-attention-3": Pack("vllm", VLLM, r"vllm/vllm_flash_attn/_vllm_fa3_C", has_kernels=True),
    "cutlass": Pack(
        "cutlass",
        [
            *(f"nvidia-cutlass-dsl{part}==4.8.0" for part in ("", "-libs-base", "-libs-core")),
            "nvidia-cutlass-dsl-libs-cu13==4.8.0",
            "quack-kernels==0.6.5",
        ],
        r"(?!.*(/stubs/|/iket/.*\.so$|\.a$))",
    ),
    "flashinfer": Pack(
        "flashinfer",
        ["flashinfer-python==0.7.8"],
        rf"{METADATA}|_flashinfer|flashinfer/(?!data/).*\.(py|json)$"
        r"|flashinfer/data/(include/|cutlass/|cccl/|spdlog/|csrc/[^/]*$|[^/]*$)",
    ),
    "fla": Pack("fla", ["fla-core==0.6.2", "einops==0.8.1"], rf"{METADATA}|.*\.py$"),
    "modelopt": Pack("modelopt", ["nvidia-modelopt==0.49.0"], rf"{METADATA}|modelopt/.*\.py$"),
    "sglang": Pack(
        "sglang",
        ["sglang==1.0.1"],
        rf"{METADATA}|sglang/kernels/jit/|sglang/(?!multimodal_gen/|test/|srt/models/).*\.py$",
    ),
}


def fetch(requirement: str, folder: Path) -> Path:
    name, version = requirement.split("==")
    pattern = f"{name.replace('-', '_')}-{version}-*.whl"
    if not any(folder.glob(pattern)):
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--only-binary=:all:", "--python-version", PYTHON_VERSION]
        command += [f"--platform={platform}_x86_64" for platform in PLATFORMS]
        subprocess.run([*command, "--dest", str(folder), requirement], check=True)
    return next(folder.glob(pattern))


def unpack(pack: Pack, folder: Path) -> list[Path]:
    """Extracts the files that are not there yet, and returns all of the pack's."""
    site, files = folder / "sites" / pack.site, []
    for requirement in pack.requirements:
        with zipfile.ZipFile(fetch(requirement, folder / "wheels")) as wheel:
            for name in wheel.namelist():
                if name.endswith("/") or not re.match(pack.files, name):
                    continue
                files.append(site / name)
                if not files[-1].exists():
                    extract(wheel, name, site, pack.has_kernels)
    return files


def extract(wheel: zipfile.ZipFile, name: str, site: Path, has_kernels: bool) -> None:
    # A file that is half done must not pass for a finished one in the next run.
    file = site / f"{name}.part"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(wheel.read(name))
    if has_kernels:
        fatbin.slim(file, ARCHITECTURE, PTX_VERSION)
    elif name.endswith("_C_extension.abi3.so"):
        subprocess.run(["strip", "--strip-unneeded", file], check=True)
    file.replace(site / name)


def archive(name: str, files: list[Path], folder: Path) -> Path:
    """Modules that were imported here bring their bytecode, which saves seconds there."""
    tag = f"cpython-{PYTHON_VERSION.replace('.', '')}"
    bytecode = (file.parent / "__pycache__" / f"{file.stem}.{tag}.pyc" for file in files)
    path = folder / "packs" / f"{name}.tar.xz"
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path.with_suffix(".part"), "w:xz", preset=XZ_PRESET) as tar:
        for file in [*files, *sorted(set(filter(Path.exists, bytecode)))]:
            tar.add(file, file.relative_to(folder))
    return path.with_suffix(".part").replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("packs", nargs="*", metavar="PACK", help=f"of {', '.join(PACKS)}")
    parser.add_argument("--no-archive", action="store_true", help="only fill FOLDER/sites")
    args = parser.parse_args()
    if unknown := set(args.packs) - set(PACKS):
        parser.error(f"there is no pack {unknown.pop()}")
    for name in args.packs or PACKS:
        files = unpack(PACKS[name], args.folder)
        if not args.no_archive:
            path = archive(name, files, args.folder)
            print(f"{path}: {path.stat().st_size / 2**20:.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
