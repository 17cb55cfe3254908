"""FlashInfer's attention, norms and activations."""

import functools
import weakref
from typing import Any

import torch

from ..patches import Function
from ..reading import (
    NotJudged,
    Params,
    Reader,
    Reading,
    Tensors,
    first,
    need,
    plain,
    rows,
    snapshot,
)
from ._arguments import Arguments, used_pages
from .vllm import norm

HARMLESS = (
    *("self", "return_lse", "lse", "out", "enable_pdl", "backend", "use_tensor_cores"),
    *("num_qo_heads", "num_kv_heads", "head_dim", "head_dim_qk", "head_dim_vo", "page_size"),
    *("q_data_type", "kv_data_type", "o_data_type", "data_type", "o_dtype", "non_blocking"),
    *("fixed_split_size", "disable_split_kv", "seq_lens", "seq_lens_q", "block_tables"),
    *("max_token_per_sequence", "max_sequence_kv"),
)
# What each wrapper was last planned with.
_PLANS: "weakref.WeakKeyDictionary[Any, tuple[Params, Tensors] | str]" = weakref.WeakKeyDictionary()


def single(function: Any, /, *args: Any, **kwargs: Any) -> Reading:
    """`single_prefill_with_kv_cache`, and `single_decode_with_kv_cache` with its one query."""
    given = Arguments(function, args, kwargs)
    q, k, v = (snapshot(given.get(name)) for name in "qkv")
    if given.get("kv_layout") == "HND":
        k, v = k.transpose(0, 1), v.transpose(0, 1)
    inputs = {"q": q.view(-1, *q.shape[-2:]), "k": k, "v": v}
    params = _options(given) | _scales(given)
    if (mask := given.get("custom_mask")) is not None:
        inputs["mask"], params["causal"] = snapshot(mask)[None, None], False
    given.refuse_others(HARMLESS)

    def outputs(result: Any) -> Tensors:
        return {"out": first(result).reshape(*inputs["q"].shape[:2], -1)}

    return Reading("attention", inputs, params, outputs, function)


def remember(plan: Function) -> Function:
    """A wrapper's `run` gets only the tensors, so the rest is noted from its `plan`."""

    @functools.wraps(plan)
    def planned(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            _PLANS[wrapper] = _read_plan(Arguments(plan, (wrapper, *args), kwargs))
        except Exception as refusal:
            _PLANS[wrapper] = str(refusal)
        return plan(wrapper, *args, **kwargs)

    return planned


def _read_plan(given: Arguments) -> tuple[Params, Tensors]:
    lists = {
        "queries": given.get("qo_indptr"),
        "starts": given.get("paged_kv_indptr", "kv_indptr", "indptr"),
        "pages": given.get("paged_kv_indices", "indices"),
        "last": given.get("paged_kv_last_page_len", "last_page_len"),
    }
    params = _options(given)
    given.refuse_others(HARMLESS)
    return params, {name: snapshot(x) for name, x in lists.items() if x is not None}


def run(function: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Reading:
    """The `run` of a wrapper for a batch: paged or ragged, prefill or decode."""
    plan = _PLANS.get(wrapper, "it was planned where watch did not see it")
    if isinstance(plan, str):
        raise NotJudged(plan)
    given, lists = Arguments(function, (wrapper, *args), kwargs), plan[1]
    params = plan[0] | _scales(given)
    params["window_left"] = given.get("window_left", default=params["window_left"])
    starts, is_hnd = lists["starts"].long().cpu(), wrapper._kv_layout == "HND"
    queries = lists.get("queries", torch.arange(len(starts), device="cpu"))
    tokens = int(queries[-1])
    need("queries" in lists or len(given.get("q")) == tokens, "it has several queries a request")
    inputs = {"q": snapshot(given.get("q")[:tokens]), "cu_seqlens_q": queries}
    if "pages" in lists:
        cache = given.get("paged_kv_cache")
        k, v = cache.unbind(1) if torch.is_tensor(cache) else cache
        need(k.dim() == 4, "its cache has no axis for the page")
        params["kv_layout"], size = wrapper._kv_layout, k.shape[2 if is_hnd else 1]
        counts, pages = starts.diff(), lists["pages"].cpu()
        places = starts[:-1, None] + torch.arange(int(counts.max()), device="cpu")
        lengths = torch.where(counts > 0, (counts - 1) * size + lists["last"].cpu(), 0)
        inputs |= used_pages(k, v, pages[places.clamp(max=len(pages) - 1)], lengths, size)
    else:
        for name in "kv":
            inputs[name] = snapshot(given.get(name).transpose(0, int(is_hnd))[: starts[-1]])
        inputs["cu_seqlens_k"] = starts
    if (sinks := given.get("sinks")) is not None:
        inputs["sinks"] = snapshot(sinks)
    given.refuse_others(HARMLESS)
    return Reading("attention", inputs, params, lambda y: {"out": first(y)[:tokens]}, type(wrapper))


def _options(given: Arguments) -> Params:
    return {
        "scale": given.get("sm_scale"),
        "causal": bool(given.get("causal")),
        "window_left": given.get("window_left", default=-1),
        "softcap": given.get("logits_soft_cap", default=0.0),
    }


def _scales(given: Arguments) -> Params:
    return {f"{name}_scale": float(given.get(f"{name}_scale", default=1)) for name in "qkv"}


def _norm(offset: int) -> Reader:
    def read(function: Any, /, *args: Any, **kwargs: Any) -> Reading:
        given = Arguments(function, args, kwargs)
        tensors = given.get("input"), given.get("weight"), given.get("residual"), given.get("out")
        reading = norm(function, *tensors, {"eps": given.get("eps"), "weight_offset": offset})
        given.refuse_others(HARMLESS)
        return reading

    return Reader("rms_norm", read)


def _activation(name: str) -> Reader:
    def read(function: Any, /, *args: Any, **kwargs: Any) -> Reading:
        inputs = {"x": rows(snapshot(Arguments(function, args, kwargs).get("input")))}
        params = {"activation": name}
        return Reading(
            "gated_activation", inputs, params, lambda y: {"y": rows(plain(y))}, function
        )

    return Reader("gated_activation", read)


WRAPPERS = {
    "flashinfer.prefill": [
        "BatchPrefillWithPagedKVCacheWrapper",
        "BatchPrefillWithRaggedKVCacheWrapper",
    ],
    "flashinfer.decode": ["BatchDecodeWithPagedKVCacheWrapper"],
}
READERS = {
    "single_prefill_with_kv_cache": Reader("attention", single),
    "single_decode_with_kv_cache": Reader("attention", single),
    **dict.fromkeys(["rmsnorm", "fused_add_rmsnorm"], _norm(0)),
    **dict.fromkeys(["gemma_rmsnorm", "gemma_fused_add_rmsnorm"], _norm(1)),
    **{f"{name}_and_mul": _activation(name) for name in ("silu", "gelu", "gelu_tanh")},
    **{f"{name}.run": Reader("attention", run) for names in WRAPPERS.values() for name in names},
}
HOMES = "flashinfer", *WRAPPERS, "flashinfer.norm", "flashinfer.activation"
FUNCTIONS = dict.fromkeys(HOMES, READERS)
PLANNERS = {
    f"{name}.{method}": remember
    for names in WRAPPERS.values()
    for name in names
    for method in ("plan", "begin_forward")
}
PLANS = dict.fromkeys(HOMES, PLANNERS)
