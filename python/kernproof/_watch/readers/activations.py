"""The classes of activations, with their parameters for `gated_activation` and `fused_moe`."""

from collections.abc import Callable
from typing import Any

import torch

from ..reading import Params

SILU, GELU_TANH = {"activation": "silu"}, {"activation": "gelu_tanh"}


def _gelu(module: Any) -> Params:
    return GELU_TANH if getattr(module, "approximate", "") == "tanh" else {"activation": "gelu"}


# Those of PyTorch and transformers.
PLAIN: dict[str, Callable[[Any], Params]] = {
    "SiLU": lambda _: SILU,
    "SiLUActivation": lambda _: SILU,
    "QuickGELUActivation": lambda _: SILU | {"alpha": 1.702},
    "GELU": _gelu,
    "GELUActivation": _gelu,
    "GELUTanh": lambda _: GELU_TANH,
    "NewGELUActivation": lambda _: GELU_TANH,
    "FastGELUActivation": lambda _: GELU_TANH,
    "AccurateGELUActivation": lambda _: GELU_TANH,
}
# Those of vLLM, which take the gates and the ups in one tensor.
GATED: dict[str, Callable[[Any], Params]] = {"SiluAndMul": lambda _: SILU, "GeluAndMul": _gelu}


def activation_of(kind: type, module: Any = None) -> Params | None:
    is_known = kind.__module__.startswith(("torch.nn.", "transformers.activations"))
    return PLAIN[kind.__name__](module) if is_known and kind.__name__ in PLAIN else None


def precision_of(kind: type | None, dtype: torch.dtype) -> Params:
    """These write GELU out, so its tanh is rounded to the tensor's type before 1 is added."""
    is_written_out = kind and kind.__name__.startswith(("NewGELU", "FastGELU", "AccurateGELU"))
    return {"tanh_error": torch.finfo(dtype).eps} if is_written_out and dtype.itemsize == 2 else {}
