"""Names the GPU under an adapter, for reports and known failures."""

import platform
import re
import subprocess
from pathlib import Path

import torch

GPU_TYPES = "cuda", "xpu", "mps"


def describe(device: torch.device) -> dict[str, str]:
    framework = f"PyTorch {torch.__version__}"
    if device.type == "xpu":
        gpu = torch.xpu.get_device_properties(device)
        own = {"vendor": "intel", "name": gpu.name, "driver": gpu.driver_version}
        return own | {"compiler": framework}
    if device.type == "mps":
        # The GPU is part of the processor, and its driver part of the system.
        chip = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        own = {"vendor": "apple", "name": chip.strip(), "driver": platform.mac_ver()[0]}
        return own | {"compiler": framework}
    hip = getattr(torch.version, "hip", None)
    toolkit = f"HIP {hip}" if hip else f"CUDA {torch.version.cuda}"
    return {
        "vendor": "amd" if hip else "nvidia",
        "name": str(torch.cuda.get_device_name(device)),
        "driver": _version_in(_read("/sys/module/amdgpu/version") if hip else _nvidia_driver()),
        "compiler": f"{framework}, {toolkit}",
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
