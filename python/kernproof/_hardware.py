"""Names the GPU under an adapter, for reports and known failures."""

import re
import subprocess
from pathlib import Path

import torch


def describe(device: torch.device) -> dict[str, str]:
    hip = getattr(torch.version, "hip", None)
    toolkit = f"HIP {hip}" if hip else f"CUDA {torch.version.cuda}"
    return {
        "vendor": "amd" if hip else "nvidia",
        "name": str(torch.cuda.get_device_name(device)),
        "driver": _version_in(_read("/sys/module/amdgpu/version") if hip else _nvidia_driver()),
        "compiler": f"PyTorch {torch.__version__}, {toolkit}",
    }


def _nvidia_driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return _read("/proc/driver/nvidia/version") or subprocess.check_output(
            query, text=True, timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return ""


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _version_in(text: str) -> str:
    found = re.search(r"\d+(\.\d+)+", text)
    return found.group() if found else ""
