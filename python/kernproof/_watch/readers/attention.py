"""PyTorch's `scaled_dot_product_attention`, and the attention functions of transformers."""

import functools
import sys
from typing import Any

import torch

from ..._sequences import distances, within_windows
from ..reading import Params, Reader, Reading, Tensors, as_multiplied, first, need, plain, snapshot
from ._stock import on_cpu, stock, twin

# Models pass these on to their attention function, which does not use them.
PASSED_ON = {"position_ids", "cache_position", "labels", "logits_to_keep", "num_items_in_batch"}
NO_WINDOW = {"causal_align": "bottom_right", "window_left": -1, "window_right": -1}


class Dense:
    """Moves between tensors with a batch axis, and the packed form of `attention`."""

    def __init__(self, q: Any, k: Any, v: Any, layout: str | None) -> None:
        need(all(plain(x).dim() == 4 for x in (q, k, v)), "its tensors do not have four axes")
        need(len(q) == len(k) == len(v) and q.numel(), "its batch is broadcast, or empty")
        self.batch, self._axis, self._device = len(q), 2 if layout == "bhsd" else 1, q.device
        self.queries, self.keys = q.shape[self._axis], k.shape[self._axis]
        self._operands = q, k, v

    def inputs(self) -> Tensors:
        copies = (as_multiplied(snapshot(x.transpose(1, self._axis))) for x in self._operands)
        return {
            name: x.flatten(0, 1) for name, x in zip("qkv", copies, strict=True)
        } | self.offsets()

    def offsets(self) -> Tensors:
        if self.batch == 1:
            return {}
        starts = torch.arange(self.batch + 1, device="cpu")
        return {"cu_seqlens_q": starts * self.queries, "cu_seqlens_k": starts * self.keys}

    def pack(self, x: torch.Tensor) -> torch.Tensor:
        return x.transpose(1, self._axis).flatten(0, 1)

    def unpack(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(0, (self.batch, -1)).transpose(1, self._axis)

    def operands(self, inputs: Tensors) -> list[torch.Tensor]:
        return [self.unpack(inputs[name]) for name in "qkv"]

    def mask(self, mask: Any) -> torch.Tensor:
        mask = plain(mask)[(None,) * (4 - mask.dim())][..., : self.keys]
        return mask.expand(-1, -1, -1, self.keys)

    def band(self, params: Params) -> torch.Tensor:
        """The keys that `causal` and the windows leave."""
        distance = distances(NO_WINDOW | params, self.queries, self.keys, self._device)
        return within_windows(NO_WINDOW | params, distance, params.get("causal", False))


def sdpa(
    function: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Reading:
    need(not dropout_p, "dropout is on")
    more = (None,) * (4 - plain(query).dim())
    dense = Dense(query[more], key[more], value[more], "bhsd")
    inputs = dense.inputs()
    if attn_mask is not None:
        inputs["mask"] = dense.mask(attn_mask)
        if attn_mask.is_floating_point():
            inputs["mask"] = as_multiplied(inputs["mask"])

    def outputs(result: Any) -> Tensors:
        return {"out": dense.pack(plain(result)[(None,) * (4 - result.dim())])}

    def rerun(inputs: Tensors, params: Params) -> Tensors:
        options = {"is_causal": is_causal, "scale": params["scale"], "enable_gqa": enable_gqa}
        return outputs(function(*dense.operands(inputs), inputs.get("mask"), **options))

    params = {"causal": bool(is_causal), "causal_align": "top_left", "scale": scale}
    return Reading("attention", inputs, params, outputs, function, rerun, batch=dense.batch)


@functools.cache
def of_transformers(implementation: str, eager: Any) -> Reader:
    return Reader("attention", functools.partial(_of_transformers, implementation, eager))


def _of_transformers(
    implementation: str, eager: Any, function: Any, module: Any, /, *args: Any, **kwargs: Any
) -> Reading:
    options = dict(zip(("query", "key", "value", "attention_mask"), args, strict=False)) | kwargs
    need(len(args) <= 4, "it takes further arguments by position")
    dense = Dense(options.pop("query"), options.pop("key"), options.pop("value"), "bhsd")
    given_mask = options.pop("attention_mask", None)
    _check_options(module, options, implementation)
    inputs = dense.inputs()
    params: Params = {"scale": options.get("scaling"), "softcap": options.get("softcap") or 0.0}
    sinks_key = next((key for key in ("s_aux", "sinks") if options.get(key) is not None), None)
    sinks = options[sinks_key] if sinks_key else getattr(module, "sinks", None)
    if isinstance(sinks, torch.Tensor):
        inputs["sinks"] = plain(sinks).flatten()

    mask = _dense_mask(dense, given_mask)
    # Eager attention knows only its mask. The others make their own where there is none.
    if function is not eager and (mask is None or len(given_mask.shape) == 2):
        params |= _without_a_mask(module, options, implementation, dense)
    elif mask is not None and "position_bias" not in options:
        mask = _as_band(dense, mask, params, options.get("sliding_window"))
    if (bias := options.get("position_bias")) is not None:
        hidden = mask is not None and not mask.is_floating_point()
        bias = dense.mask(bias)
        mask = (
            bias if mask is None else bias.masked_fill(~mask, -torch.inf) if hidden else bias + mask
        )
    if mask is not None:
        inputs["mask"] = mask

    def outputs(result: Any) -> Tensors:
        out = first(result)
        need(out.shape[:2] == (dense.batch, dense.queries), "its output is not [B, S, H, D]")
        return {"out": out.reshape(*inputs["q"].shape[:2], -1)}

    def rerun(values: Tensors, wanted: Params) -> Tensors:
        changed = options | {"scaling": wanted["scale"]}
        changed |= {"softcap": wanted["softcap"] or None} if params["softcap"] else {}
        changed |= {"position_bias": torch.zeros_like(bias)} if bias is not None else {}
        need(wanted["window_left"] == params.get("window_left", -1), "the window is fixed")
        other = module
        if "sinks" in values:
            changed |= {sinks_key: values["sinks"].view_as(sinks)} if sinks_key else {}
            other = twin(module, sinks=values["sinks"].view_as(sinks))
        opened = given_mask
        if "mask" in values and given_mask is not None:
            opened = _like(given_mask, dense.band(params))
        return outputs(function(other, *dense.operands(values), opened, **changed))

    reading = Reading("attention", inputs, params, outputs, function, rerun, batch=dense.batch)
    if function is eager and (own := stock(eager)) is eager:
        reading.stock = lambda: own(
            twin(module, on_cpu),
            *map(on_cpu, (*dense.operands(inputs), given_mask)),
            **{name: on_cpu(value) for name, value in options.items()},
        )
    return reading


def _check_options(module: Any, options: Params, implementation: str) -> None:
    need(not (options.get("dropout") and module.training), "dropout is on")
    known = {*PASSED_ON, "s_aux", "sinks", "position_bias"}
    for name, value in options.items():
        is_state = name == "cache" and "paged" in str(type(value)).lower()
        is_known = name in known or not (is_state or isinstance(value, torch.Tensor))
        need(is_known, f"it takes `{name}`, which watch does not know")
    if "flash" in str(implementation) and (positions := options.get("position_ids")) is not None:
        need((positions.diff() >= 0).all() or len(positions) > 1, "its sequences are packed")


def _dense_mask(dense: Dense, mask: Any) -> torch.Tensor | None:
    if mask is None:
        return None
    if type(mask).__name__ == "BlockMask":
        from torch.nn.attention.flex_attention import create_mask

        sizes = dense.batch, mask.shape[1], dense.queries, dense.keys
        return create_mask(mask.mask_mod, *sizes, device=mask.kv_indices.device)
    if mask.dim() == 2:
        # FlashAttention gets only the padding, and computes nothing for a query that is padding.
        need(mask.shape[1] == dense.keys >= dense.queries, "its mask is shorter than its cache")
        is_real = plain(mask).bool()
        return is_real[:, None, None] & is_real[:, None, -dense.queries :, None]
    return dense.mask(mask)


def _without_a_mask(module: Any, options: Params, implementation: str, dense: Dense) -> Params:
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    masks = sys.modules["transformers.masking_utils"]
    if masks.ALL_MASK_ATTENTION_FUNCTIONS.get(implementation) is masks.sdpa_mask:
        # This mask is left out only where PyTorch's `is_causal` stands for it.
        return {"causal": bool(is_causal and dense.queries > 1), "causal_align": "top_left"}
    params: Params = {"causal": bool(is_causal)}
    if window := options.get("sliding_window"):
        left, right = (window - 1, window - 1) if isinstance(window, int) else window
        params |= {"window_left": left, "window_right": -1 if is_causal else right}
    return params


def _as_band(dense: Dense, mask: torch.Tensor, params: Params, window: Any) -> torch.Tensor | None:
    """Moves what is only causal or a window from a mask to `params`. More faults then get names."""
    visible = mask
    if mask.is_floating_point():
        visible = mask == 0
        if not (visible | (mask <= torch.finfo(mask.dtype).min)).all():
            return mask
    own: Params = {"causal": True} | (
        {"window_left": window - 1} if isinstance(window, int) else {}
    )
    band = dense.band(own)
    keys = visible.any(dim=2, keepdim=True)
    if visible.shape[2] != dense.queries or not torch.equal(visible, band & keys):
        return visible
    params |= own
    return None if (keys | ~band.any(dim=0)).all() else keys


def _like(mask: Any, visible: torch.Tensor) -> torch.Tensor:
    """A mask of the same kind that leaves these keys."""
    if mask.dim() == 2:
        return torch.ones_like(mask)
    opened = torch.zeros_like(mask, dtype=torch.bool)
    opened[..., : visible.shape[1]] = visible[-mask.shape[2] :]
    if not mask.is_floating_point():
        return opened
    return torch.zeros_like(mask).masked_fill(~opened, torch.finfo(mask.dtype).min)
