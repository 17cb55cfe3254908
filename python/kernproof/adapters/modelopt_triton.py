"""The Triton attention and NVFP4 quantizer of NVIDIA's Model Optimizer.

Its Python files are enough: pip install --no-deps nvidia-modelopt==0.49.0
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import kernproof
from kernproof.adapters._gpu import ints
from kernproof.adapters._libraries import require
from kernproof.adapters._shared import Tensors


def bypass_packages() -> None:
    """Lets modules be imported without their packages, which would need all their dependencies."""
    spec = importlib.util.find_spec("modelopt")
    assert spec is not None and spec.submodule_search_locations
    root = Path(spec.submodule_search_locations[0])
    for init in root.glob("**/__init__.py"):
        package = ".".join(init.parent.relative_to(root.parent).parts)
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(init.parent)]


def kernels(name: str) -> Any:
    return importlib.import_module(f"modelopt.torch.kernels.{name}")


require("modelopt", "triton")
bypass_packages()
prefill = kernels("common.attention.triton_fa").attention
decode = kernels("common.attention.decode_attention").attention_decode
fake_quantize = kernels("quantization.gemm.fp4_kernel_hopper").fp4_fake_quant_block


def quantize(x: torch.Tensor, amax: float | None) -> torch.Tensor:
    # On a GPU, PyTorch divides by a constant through its reciprocal, and the global scale could be
    # one f32 step off. So the amax stays on the host.
    found = x.abs().max().float().cpu() if amax is None else torch.tensor(amax)
    return fake_quantize(x, found)


@kernproof.kernel(
    "nvfp4_qdq", device="cuda", supports={"recipe": "modelopt", "axis": -1, "block_size": 16}
)
def nvfp4_qdq(params: dict[str, Any], tensors: Tensors) -> Tensors:
    return {"y": quantize(tensors["x"], params["global_amax"])}


@kernproof.kernel(
    "attention",
    device="cuda",
    supports={
        "kv_dtype": ["bf16", "f16"],
        "head_size": {"at_least": 16, "at_most": 256},
        "causal_align": "bottom_right",
        "window_left": -1,
        "window_right": -1,
        "softcap": 0,
        "sinks": "none",
        "alibi": False,
        "rel_extent": 0,
    },
)
def attention(params: dict[str, Any], tensors: Tensors) -> Tensors:
    q, paged = tensors["q"], "k_cache" in tensors
    k, v = (tensors[f"{name}_cache" if paged else name] for name in "kv")
    if k.shape[-1] != v.shape[-1]:
        raise kernproof.Unsupported("head sizes that differ")
    if paged and params["kv_layout"] == "HND":
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    # As in its vLLM plug-in, Q and K are quantized before the kernel, and Q stays in f32.
    q = quantize(q.float(), params["q_amax"]) if params["q_qdq"] != "none" else q
    k = quantize(k, params["k_amax"]) if params["k_qdq"] != "none" else k
    options = {
        name: params[name] if params[name] != "none" else None for name in ("p_qdq", "v_qdq")
    }
    options |= {"p_qdq_amax": params["p_amax"], "v_qdq_amax": params["v_amax"]}
    options |= {"v_cache_quantized": params["v_cache_quantized"], "softmax_scale": params["scale"]}

    table = ints(tensors["block_table"]) if paged else None
    offsets, threshold = ints(tensors["cu_seqlens_q"]), params["skip_softmax_threshold"]
    queries = offsets.diff()
    keys = ints(tensors["seq_lens_k"] if paged else tensors["cu_seqlens_k"].diff())
    schedule = (params["kv_tile"], params["kv_splits"], params["q_tile"] if threshold else None)
    if paged and options["p_qdq"] and not threshold and schedule[0] == 128 and (queries == 1).all():
        splits = params["kv_splits"]
        return {
            "out": decode(
                q, k, v, table, keys, page_size=k.shape[1], num_kv_splits=splits, **options
            )
        }
    if threshold and (options["p_qdq"] or options["v_qdq"] or schedule != (128, 1, 128)):
        raise kernproof.Unsupported(
            "skip-softmax with P or V quantized, or in tiles other than 128"
        )
    if options["p_qdq"] and schedule != (32, 1, None):
        raise kernproof.Unsupported(
            "a prefill that quantizes P on a schedule other than tiles of 32"
        )

    for name in "sparsity_n", "sparsity_m", "dense_sink_tokens", "dense_recent_tokens":
        options[name] = params[name]
    if paged:
        options |= {"k_cache": k, "v_cache": v, "page_size": k.shape[1]}
        options["block_table"] = table
        k, v = k[0], v[0]  # only their head counts are read
    out = prefill(
        q,
        k,
        v,
        offsets[:-1],
        queries,
        int(queries.max()),
        is_causal=params["causal"],
        b_start_loc_k=None if paged else ints(tensors["cu_seqlens_k"][:-1]),
        b_seq_len_k=keys,
        max_input_len_k=int(keys.max()),
        skip_softmax_threshold=threshold,
        **options,
    )
    return {"out": out}
