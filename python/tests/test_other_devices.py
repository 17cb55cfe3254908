"""Devices and systems that the tests cannot have, with what describes them replaced."""

import platform
import subprocess
from types import SimpleNamespace

import pytest
import torch

import kernproof
from kernproof import _fence, _graphs, _hardware


@pytest.mark.parametrize("device", ["xpu", "mps"])
def test_a_fence_or_a_graph_that_cannot_be_made_is_refused(device):
    with pytest.raises(kernproof.Unsupported, match=f"{device} cannot be fenced"):
        _fence.fenced(256, torch.device(device))
    with pytest.raises(kernproof.Unsupported, match=f"{device} cannot be captured"):
        _graphs.place({"capture": 0}, [], torch.device(device))


def test_a_fence_is_refused_on_rocm_and_on_windows(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(_fence, "os", SimpleNamespace(name="nt"))
    for device in "cuda", "cpu":
        with pytest.raises(kernproof.Unsupported, match=f"{device} cannot be fenced"):
            _fence.fenced(256, torch.device(device))


def test_the_gpus_of_intel_and_apple_are_recorded(monkeypatch):
    arc = SimpleNamespace(name="Intel Arc B580", driver_version="1.6.33")
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: arc)
    monkeypatch.setattr(subprocess, "check_output", lambda command, text: "Apple M3 Max\n")
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.1", ("", "", ""), "arm64"))
    for device, expected in [
        ("xpu", ["intel", "Intel Arc B580", "1.6.33"]),
        ("mps", ["apple", "Apple M3 Max", "15.1"]),
    ]:
        hardware = _hardware.describe(torch.device(device))
        assert [hardware[key] for key in ("vendor", "name", "driver")] == expected
