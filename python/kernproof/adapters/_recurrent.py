"""What an engine does around a recurrent kernel: it moves states, and computes gates."""

from collections.abc import Callable
from itertools import pairwise

import torch

from kernproof.adapters._shared import Params, Tensors, need

Step = Callable[[slice, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]
"""Takes a sequence's tokens and its initial state, and gives its output and its last state."""
NO_DRAFTS = {"speculative": False}
"""For `supports`, of a kernel that keeps only the last state of a sequence."""


def offsets_of(tensors: Tensors, x: torch.Tensor) -> torch.Tensor:
    need(len(x) > 0, "a call without tokens")
    given = tensors.get("cu_seqlens_q")
    offsets = torch.tensor([0, len(x)], device=x.device) if given is None else given
    return offsets.int().clone(memory_format=torch.contiguous_format)


def is_padding(params: Params, slots: torch.Tensor) -> torch.Tensor:
    return (
        slots < 0 if params["null_slot"] is None else (slots < 0) | (slots == params["null_slot"])
    )


class States:
    """Serves both forms of a call with a kernel that takes and gives each sequence's state."""

    def __init__(
        self, params: Params, tensors: Tensors, x: torch.Tensor, pool: torch.Tensor | None = None
    ) -> None:
        """`pool` is the part of `state` that the kernel uses, if that is not all of it."""
        self.offsets = offsets_of(tensors, x)
        self._pool = tensors.get("state") if pool is None else pool
        self._is_idle = self.offsets.diff() == 0
        self.initial = tensors.get("initial_state")
        if self._pool is not None:
            self._slots = tensors["state_indices"].long()
            self._is_idle |= is_padding(params, self._slots)
            self.initial = self._pool[self._slots.clamp(min=0)]
            self.initial[self._is_idle] = 0
            if "has_initial_state" in tensors:
                self.initial[tensors["has_initial_state"] == 0] = 0
        self._has_idle = bool(self._is_idle.any())

    def outputs(self, out: torch.Tensor, final: torch.Tensor) -> Tensors:
        if self._pool is not None:
            is_live = ~self._is_idle
            self._pool[self._slots[is_live]] = final[is_live].to(self._pool.dtype)
            return {"out": out}
        if self._has_idle:
            kept = 0 if self.initial is None else self.initial[self._is_idle].to(final.dtype)
            final[self._is_idle] = kept
        return {"out": out, "final_state": final}

    def one_by_one(self, step: Step) -> Tensors:
        """For a kernel without offsets."""
        results = {
            b: step(slice(*span), None if self.initial is None else self.initial[b : b + 1].clone())
            for b, span in enumerate(pairwise(self.offsets.tolist()))
            if span[0] < span[1]
        }
        outs, finals = (torch.cat(parts) for parts in zip(*results.values(), strict=True))
        final = finals.new_zeros(len(self.offsets) - 1, *finals.shape[1:])
        final[list(results)] = finals
        return self.outputs(outs, final)


def gamma_of(params: Params, tensors: Tensors) -> torch.Tensor:
    """The logarithm of the delta rule's decay, in f32."""
    g = tensors["g"].float()
    if params["gate"] == "log":
        return g
    x = g + tensors["dt_bias"] if "dt_bias" in tensors else g
    rate = tensors["a_log"].float().exp().view(-1, *[1] * (g.dim() - 2))
    if params["gate"] == "softplus":
        return -rate * torch.nn.functional.softplus(x)
    return float(params["gate_lower_bound"]) * (rate * x).sigmoid()


def beta_of(params: Params, tensors: Tensors) -> torch.Tensor:
    beta = tensors["beta"].float()
    return float(params["beta_scale"]) * (beta.sigmoid() if params["beta_sigmoid"] else beta)


def need_no_clamp(params: Params, tensors: Tensors) -> None:
    """For a scan that takes its steps as they come."""
    need(params["dt_min"] == 0 and params["dt_max"] is None, "limits of the step")
    if not params["dt_softplus"]:
        need(not (tensors["dt"] + tensors.get("dt_bias", 0) < 0).any(), "negative steps")


def limits_of(params: Params) -> tuple[float, float]:
    return params["dt_min"], torch.inf if params["dt_max"] is None else params["dt_max"]
