"""Kernels that read subnormal f32 values as zero, as shaders and fast-math builds do."""

from pathlib import Path

import pytest
import torch

import kernproof


@pytest.mark.parametrize("op", ["rms_norm", "causal_conv1d"])
def test_a_kernel_that_flushes_f32_subnormals_is_not_accused(judge, repository, op):
    # The mode belongs to a thread.
    mode = "\ntorch.set_num_threads(1)\nassert torch.set_flush_denormal(True)\n"
    starter = repository / f"python/kernproof/starters/{op}.py"
    Path("mine.py").write_text(starter.read_text() + mode)
    run = judge("python:mine.py", f"{op}/*values=x.subnormal*", "--tier", "full").expect(0)
    assert run.statuses.count("pass") >= 3


@pytest.mark.parametrize(
    ("dtype", "size", "may_vanish"),
    [
        (torch.float32, 2**-127, True),
        (torch.bfloat16, 2**-127, True),
        (torch.float32, 2**-126, False),
        (torch.bfloat16, 2**-126, False),
        (torch.float16, 2**-15, False),
    ],
)
def test_only_what_is_subnormal_in_f32_may_vanish_in_a_norm(dtype, size, may_vanish):
    x = torch.full((3, 64), size, dtype=dtype)
    assert kernproof.check("rms_norm", {"x": x}, {"y": torch.zeros_like(x)}).ok == may_vanish
