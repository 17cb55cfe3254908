"""vLLM's Triton unified attention. The Python files of its wheel are enough:

pip install --no-deps vllm==0.35.0
"""

import ast
import enum
import importlib
import importlib.util
import logging
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

import kernproof

Tensors = dict[str, torch.Tensor]
# What vLLM's own back end passes, which makes small decode batches split their keys.
SPLITS, LEAST_UNSPLIT_GRID = 16, 128


def import_kernel() -> Any:
    """Imports the kernel's module alone. Importing vLLM would need all of its dependencies."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ImportError("vLLM is not installed; `pip install --no-deps vllm` is enough")
    root = Path(spec.submodule_search_locations[0])

    def stand_in(name: str, **contents: Any) -> None:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(
            contents, __path__=[str(root.joinpath(*name.split(".")[1:]))]
        )

    interface = ast.parse((root / "v1/kv_cache_interface.py").read_text(encoding="utf-8"))
    modes = [node for node in interface.body if getattr(node, "name", "") == "KVQuantMode"]
    namespace = dict(vars(enum))
    exec(compile(ast.Module(modes, []), "kv_cache_interface.py", "exec"), namespace)
    platform = SimpleNamespace(
        fp8_dtype=lambda: torch.float8_e4m3fn,
        is_rocm=lambda: False,
        is_xpu=lambda: False,
        is_device_capability_family=lambda sm: torch.cuda.get_device_capability()[0] == sm // 10,
    )
    for package in "vllm", "vllm.v1", "vllm.v1.attention", "vllm.v1.attention.ops":
        stand_in(package)
    stand_in("vllm.envs", VLLM_BATCH_INVARIANT=False)
    stand_in("vllm.logger", init_logger=logging.getLogger)
    stand_in("vllm.platforms", current_platform=platform)
    stand_in("vllm.triton_utils", tl=tl, triton=triton)
    stand_in("vllm.v1.kv_cache_interface", KVQuantMode=namespace["KVQuantMode"])
    return importlib.import_module("vllm.v1.attention.ops.triton_unified_attention")


vllm = import_kernel()


def refusal(params: dict[str, Any], tensors: Tensors) -> str | None:
    if "k_cache" not in tensors:
        return "packed keys; --set page_size=16 derives paged cases"
    if tensors["k_cache"].shape[3] != tensors["v_cache"].shape[3]:
        return "K and V of different head sizes"
    if not params["causal"] and params["window_left"] != params["window_right"]:
        return "a window that is not symmetric, without a causal mask"
    if "alibi_slopes" in tensors and ("sinks" in tensors or not params["causal"]):
        return "ALiBi with sinks or without a causal mask: its term differs from -slope * |d|"
    scaled = (params["q_scale"], params["k_scale"], params["v_scale"]) != (1, 1, 1)
    return "scales without FP8" if scaled and tensors["k_cache"].element_size() > 1 else None


@kernproof.kernel(
    "attention",
    device="cuda",
    supports={
        "kv_dtype": ["bf16", "f16", "f32", "e4m3", "e5m2"],
        "causal_align": "bottom_right",
        "rel_extent": 0,
        "sinks": ["none", "per_head"],
        "lossy": False,
    },
)
def unified_attention(params: dict[str, Any], tensors: Tensors, outputs: Tensors) -> None:
    if reason := refusal(params, tensors):
        raise kernproof.Unsupported(reason)
    q, k, v = tensors["q"], tensors["k_cache"], tensors["v_cache"]
    if params["kv_layout"] == "HND":
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    scales = {x: torch.tensor([params[f"{x}_scale"]], device=q.device) for x in "qkv"}
    splits = torch.empty(*q.shape[:2], SPLITS, device=q.device)
    vllm.unified_attention(
        q,
        k,
        v,
        outputs["out"],
        cu_seqlens_q=tensors["cu_seqlens_q"].int(),
        max_seqlen_q=int(tensors["cu_seqlens_q"].diff().max()),
        seqused_k=tensors["seq_lens_k"].int(),
        max_seqlen_k=int(tensors["seq_lens_k"].max()),
        softmax_scale=params["scale"],
        causal=params["causal"],
        window_size=(params["window_left"], 0 if params["causal"] else params["window_right"]),
        block_table=tensors["block_table"].int(),
        softcap=params["softcap"],
        q_descale=scales["q"] if q.element_size() == 1 else None,
        k_descale=scales["k"],
        v_descale=scales["v"],
        kv_quant_mode=vllm.KVQuantMode["FP8_PER_TENSOR" if k.element_size() == 1 else "NONE"],
        alibi_slopes=tensors.get("alibi_slopes"),
        sinks=tensors.get("sinks"),
        seq_threshold_3D=LEAST_UNSPLIT_GRID // k.shape[2],
        num_par_softmax_segments=SPLITS,
        softmax_segm_output=splits.new_empty(*splits.shape, triton.next_power_of_2(q.shape[2])),
        softmax_segm_max=splits,
        softmax_segm_expsum=torch.empty_like(splits),
    )
