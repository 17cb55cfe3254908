"""The entry points of FlashAttention 2, 3 and 4, and of vLLM's builds of them."""

from typing import Any

import torch

from ..reading import Params, Reader, Reading, Tensors, first, need, plain, snapshot
from ._arguments import Arguments, used_pages
from .attention import Dense

# These choose a kernel or a schedule, or ask for more results.
HARMLESS = (
    *("max_seqlen_q", "max_seqlen_k", "deterministic", "num_splits", "pack_gqa", "sm_margin"),
    *("return_attn_probs", "return_softmax_lse", "return_lse", "scheduler_metadata", "fa_version"),
    *("rotary_interleaved", "seq_threshold_3D", "num_par_softmax_segments", "softmax_segm_output"),
    *("softmax_segm_max", "softmax_segm_expsum"),
)
SINKS = "s_aux", "learnable_sink", "sinks"
TABLES = "block_table", "page_table"


def batched(function: Any, /, *args: Any, **kwargs: Any) -> Reading:
    """`flash_attn_func`."""
    given = Arguments(function, args, kwargs)
    dense = Dense(given.get("q"), given.get("k"), given.get("v"), "bshd")
    inputs = dense.inputs()
    params = _options(given, inputs)

    def outputs(result: Any) -> Tensors:
        return {"out": dense.pack(first(result))}

    def rerun(values: Tensors, wanted: Params) -> Tensors:
        operands = dict(zip("qkv", dense.operands(values), strict=True))
        return outputs(given.call(**operands, **_changed(given, values, wanted)))

    batch = dense.batch if inputs.keys() <= {*"qkv", "sinks", *dense.offsets()} else None
    return Reading("attention", inputs, params, outputs, function, rerun, batch=batch)


def packed(function: Any, /, *args: Any, **kwargs: Any) -> Reading:
    """`flash_attn_varlen_func`, and vLLM's `unified_attention`."""
    given = Arguments(function, args, kwargs)
    starts = snapshot(given.get("cu_seqlens_q"))
    # An engine pads its tokens to the size of a captured graph.
    tokens = int(starts[-1])
    inputs = {"q": snapshot(given.get("q")[:tokens]), "cu_seqlens_q": starts}
    k, v, table = given.get("k"), given.get("v"), given.get(*TABLES)
    if table is None:
        ends = snapshot(given.get("cu_seqlens_k"))
        inputs |= {"k": snapshot(k[: ends[-1]]), "v": snapshot(v[: ends[-1]]), "cu_seqlens_k": ends}
    else:
        lengths, ends = given.get("seqused_k"), given.get("cu_seqlens_k")
        inputs |= used_pages(k, v, table, ends.diff() if lengths is None else lengths, k.shape[1])
    out = given.get("out")
    params = _options(given, inputs)

    def outputs(result: Any, offered: Any = out) -> Tensors:
        return {"out": first(offered if result is None else result)[:tokens]}

    def rerun(values: Tensors, wanted: Params) -> Tensors:
        changed = {name: values.get(name, values.get(f"{name}_cache")) for name in "qkv"}
        if table is not None:
            changed[str(given.name(*TABLES))] = values["block_table"].to(table.dtype)
        if out is not None:
            changed["out"] = torch.empty_like(out[:tokens])
        return outputs(given.call(**changed, **_changed(given, values, wanted)), changed.get("out"))

    return Reading("attention", inputs, params, outputs, function, rerun)


def with_cache(function: Any, /, *args: Any, **kwargs: Any) -> Reading:
    """`flash_attn_with_kvcache`, which may first append `k` and `v` to the cache."""
    given = Arguments(function, args, kwargs)
    q, k_cache, v_cache = snapshot(given.get("q")), given.get("k_cache"), given.get("v_cache")
    need(q.dim() == 4, "its queries are packed")
    size, every = k_cache.shape[1], torch.arange(len(q), device=q.device)
    # A cache without pages is one with a single page for each sequence.
    table = given.get(*TABLES, default=given.get("cache_batch_idx", default=every)[:, None])
    lengths = torch.as_tensor(given.get("cache_seqlens", default=size * table.shape[1]))
    lengths = lengths.to(q.device).expand(len(q))
    new = {"k_cache": given.get("k"), "v_cache": given.get("v")}
    added = 0 if new["k_cache"] is None else new["k_cache"].shape[1]
    inputs = {"q": q.flatten(0, 1), "cu_seqlens_q": torch.arange(len(q) + 1) * q.shape[1]}
    inputs |= used_pages(k_cache, v_cache, table, lengths + added, size)
    if added:
        places = lengths[:, None].long() + torch.arange(added, device=q.device)
        for name, rows in new.items():
            inputs[name][inputs["block_table"].gather(1, places // size), places % size] = plain(
                rows
            )
    params = _options(given, inputs)
    return Reading("attention", inputs, params, lambda y: {"out": first(y).flatten(0, 1)}, function)


def _options(given: Arguments, inputs: Tensors) -> Params:
    """Adds the optional inputs, and returns the parameters."""
    need(not given.get("dropout_p"), "dropout is on")
    optional = {"sinks": given.get(*SINKS), "alibi_slopes": given.get("alibi_slopes")}
    keys = inputs["k" if "k" in inputs else "k_cache"]
    for name, operand in ("q", inputs["q"]), ("k", keys), ("v", keys):
        # Engines pass descales always, and the kernels read them only for FP8.
        descale = given.get(f"{name}_descale")
        optional[f"{name}_descale"] = descale if operand.element_size() == 1 else None
    inputs |= {name: snapshot(x) for name, x in optional.items() if x is not None}
    left, right = (
        -1 if x is None else max(x, -1) for x in given.get("window_size", default=(-1, -1))
    )
    params = {
        "scale": given.get("softmax_scale"),
        "causal": bool(given.get("causal")),
        "softcap": given.get("softcap", default=0.0),
        "window_left": left,
        "window_right": right,
    }
    given.refuse_others(HARMLESS)
    return params


def _changed(given: Arguments, values: Tensors, wanted: Params) -> dict[str, Any]:
    """The arguments that a probe changes, beside Q, K and V."""
    changed = {name: x for name, x in values.items() if name.endswith(("_descale", "_slopes"))}
    changed |= {given.name(*SINKS) or "": values["sinks"]} if "sinks" in values else {}
    options = {"softmax_scale": wanted["scale"], "softcap": wanted["softcap"]}
    if wanted["window_left"] >= 0:
        options["window_size"] = wanted["window_left"], given.get("window_size")[1]
    return changed | {name: value for name, value in options.items() if given.name(name)}


READERS = {
    "flash_attn_func": Reader("attention", batched),
    "flash_attn_varlen_func": Reader("attention", packed),
    "flash_attn_with_kvcache": Reader("attention", with_cache),
}
HOMES = (
    *("flash_attn", "flash_attn.flash_attn_interface", "flash_attn_interface"),
    *("flash_attn_3.flash_attn_interface", "flash_attn.cute.interface"),
    *("vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"),
)
FUNCTIONS = dict.fromkeys(HOMES, READERS)
