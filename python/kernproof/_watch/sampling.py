"""Decides which calls are judged, and how much of each."""

import functools
import random
import time
from typing import NamedTuple

import torch

from . import estimates
from .reading import Reading, Tensors

# Each may go on for so many seconds, or for this multiple of the model's own time if that is more.
# The hooks and the emptied caches slow the model too, so the multiples are well below two.
SECONDS_TO_JUDGE, SHARE_TO_JUDGE = 0.4, 0.7
SECONDS_TO_LOOK, SHARE_TO_LOOK = 0.7, 0.85
# The share of calls that is judged even without time to spare, so that no step rests on estimates.
LEAST_SHARES, USUAL_LEAST_SHARE = {"attention": 1 / 4}, 1 / 64

ESTIMATED_TOKENS = 64
ROUTINE_TOKENS = {"attention": 32, "fused_moe": 1, "gated_delta_rule": 8, "selective_scan": 8}
USUAL_ROUTINE_TOKENS = 4
ROUTINE_WEIGHTS, LEAST_COLUMNS = 1 << 14, 16
MOST_EXPERT_BYTES = 256 << 20
# The inputs that have a row for each token. So has every output of these operations.
BY_TOKEN = {
    "linear": {"a"},
    "rms_norm": {"x", "residual", "gate"},
    "gated_activation": {"x"},
    "rope": {"q", "k", "positions"},
    "fused_moe": {"x", "topk_ids", "topk_weights"},
}
# A call with one of these has inputs or outputs that a cut would not follow.
UNCUT_PARAMS = {"quantize", "mrope_section", "format", "a_format", "quant"}


class Clock:
    """Holds the time of watching to a multiple of the model's."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._random = random.Random(0)
        self.spent = 0.0
        self.on_first_calls = 0.0
        """The part of `spent` that went to the first call of each module."""

    def draws(self, op: str) -> bool:
        return self._random.random() < LEAST_SHARES.get(op, USUAL_LEAST_SHARE)

    def allows_judging(self) -> bool:
        """Whether there is time for a call that looks as usual."""
        return self.spent < max(SECONDS_TO_JUDGE, SHARE_TO_JUDGE * self._of_model())

    def allows_looking(self) -> bool:
        """Whether there is time to estimate calls, and to judge those that have no estimate."""
        is_early = self.spent - self.on_first_calls < SECONDS_TO_LOOK
        return is_early or self.spent < SHARE_TO_LOOK * self._of_model()

    def _of_model(self) -> float:
        return time.perf_counter() - self._start - self.spent


class Part(NamedTuple):
    inputs: Tensors
    outputs: Tensors
    tokens: int | None = None
    """The number of tokens that were chosen, if some were left out."""
    columns: int | None = None
    """Likewise for the columns of a product."""


class Distance(NamedTuple):
    """How far a result is from its estimate, as a share of the row's size, and at which token."""

    size: float
    token: int | None = None


def distance(reading: Reading, outputs: Tensors) -> Distance | None:
    """None if the call has no estimate."""
    if reading.op == "attention" and reading.batch:
        q, k, batch = reading.inputs["q"], reading.inputs["k"], reading.batch
        length = len(q) // batch
        most = min(ESTIMATED_TOKENS, estimates.MOST_SCORES // (len(k) * q.shape[1]))
        queries = _spread(length, max(most, 1), q.device)
        estimated = {"out": estimates.attention(reading, batch, queries)}
        tokens = None
        if len(queries) < length:
            tokens = (torch.arange(batch, device=q.device)[:, None] * length + queries).flatten()
            outputs = {"out": outputs["out"][tokens]}
    elif reading.op in estimates.BY_TOKEN and _can_be_cut(reading):
        tokens = _chosen(outputs, ESTIMATED_TOKENS)
        inputs, outputs, *_ = _with_tokens(reading, outputs, tokens)
        if (found := estimates.BY_TOKEN[reading.op](inputs, reading.params)) is None:
            return None
        estimated = found
    else:
        return None

    worst = Distance(0.0)
    for name, estimate in estimated.items():
        got = outputs[name]
        if got.shape != estimate.shape:
            return Distance(torch.inf)
        if got.dtype != estimate.dtype or not torch.equal(got, estimate):
            sizes = estimate.abs().amax(-1).float()
            errors = (got - estimate).abs().amax(-1).nan_to_num(torch.inf) / (sizes + 1e-30)
            size, row = errors.nan_to_num(0.0, 1e30).flatten().max(0)
            token = int(row) * len(errors) // errors.numel()
            own = Distance(float(size), token if tokens is None else int(tokens[token]))
            worst = own if own.size > worst.size else worst
    return worst


def routine_part(reading: Reading, outputs: Tensors, turn: int) -> Part:
    """A few tokens of the call, and a few columns of a product. They change with `turn`."""
    if not _can_be_cut(reading):
        return Part(reading.inputs, outputs)
    count = ROUTINE_TOKENS.get(reading.op, USUAL_ROUTINE_TOKENS)
    part = _with_tokens(reading, outputs, _chosen(outputs, count))
    if reading.op == "fused_moe":
        return _with_used_experts(part)
    if reading.op == "linear":
        total, depth = part.inputs["w"].shape
        if (step := total // max(LEAST_COLUMNS, ROUTINE_WEIGHTS // max(depth, 1))) > 1:
            columns = slice(turn % step, None, step)
            cut = {name: x if name == "a" else x[columns] for name, x in part.inputs.items()}
            return Part(cut, {"y": part.outputs["y"][:, columns]}, part.tokens, len(cut["w"]))
    return part


def whole(reading: Reading, outputs: Tensors) -> Part:
    """All of the call, unless its experts are too large to send."""
    part = Part(reading.inputs, outputs)
    if reading.op != "fused_moe" or not _can_be_cut(reading):
        return part
    size = reading.inputs["w1"].nbytes + reading.inputs["w2"].nbytes
    if size <= MOST_EXPERT_BYTES:
        return part
    of_a_token = size / len(reading.inputs["w1"]) * reading.inputs["topk_ids"].shape[1]
    tokens = _chosen(outputs, max(1, int(MOST_EXPERT_BYTES / of_a_token)))
    return _with_used_experts(_with_tokens(reading, outputs, tokens))


def _can_be_cut(reading: Reading) -> bool:
    return reading.op in BY_TOKEN and UNCUT_PARAMS.isdisjoint(reading.params)


@functools.lru_cache(256)
def _spread(total: int, count: int, device: torch.device) -> torch.Tensor:
    """The last token is always among them."""
    count = min(count, total)
    places = [total - 1 - at * (total - 1) // max(count - 1, 1) for at in reversed(range(count))]
    with torch.inference_mode(False):
        return torch.tensor(places, dtype=torch.long, device=device)


def _chosen(outputs: Tensors, count: int) -> torch.Tensor | None:
    main = next(iter(outputs.values()))
    return _spread(len(main), count, main.device) if len(main) > count else None


def _with_tokens(reading: Reading, outputs: Tensors, tokens: torch.Tensor | None) -> Part:
    if tokens is None:
        return Part(reading.inputs, outputs)
    names = BY_TOKEN[reading.op]
    inputs = {name: x[tokens] if name in names else x for name, x in reading.inputs.items()}
    return Part(inputs, {name: x[tokens] for name, x in outputs.items()}, len(tokens))


def _with_used_experts(part: Part) -> Part:
    ids = part.inputs["topk_ids"]
    used, renumbered = ids.clamp(min=0).unique(return_inverse=True)
    inputs = {name: x[used] if name.startswith("w") else x for name, x in part.inputs.items()}
    return part._replace(inputs=inputs | {"topk_ids": torch.where(ids < 0, ids, renumbered)})
