"""DeepGEMM, through vLLM: an installed `deep_gemm`, or else the copy that vLLM ships."""

from collections.abc import Callable

import torch

import kernproof
from kernproof._registry import Unavailable
from kernproof.adapters._gpu import (
    by_columns,
    ints,
    is_for_a_graph,
    packed,
    padded,
    require_gpu,
    to_columns,
    unwritten,
    with_bias,
)
from kernproof.adapters._libraries import require
from kernproof.adapters._shared import E4M3, PLAIN_SWIGLU, Params, Run, Tensors, need, ranges

require("vllm")
require_gpu(9)

from vllm import _custom_ops
from vllm.utils import deep_gemm

if not deep_gemm.is_deep_gemm_supported():
    raise Unavailable("vLLM cannot use DeepGEMM here; it needs nvcc 12.9 or newer in CUDA_HOME")

BLOCK = 128
HEAD_TILE = 32
PAGE_SIZE, KEY_BYTES = 64, 132
INDEXER = {"indexer_dtype": "e4m3", "index_head_size": 128, "index_heads": {"at_most": 64}}


@kernproof.kernel(
    "fp8_block_gemm",
    device="cuda",
    supports={"mode": "w8a8", "out_dtype": "bf16", "block_shape": [[BLOCK, BLOCK]]},
)
def gemm(params: Params, tensors: Tensors) -> Run:
    rows, columns = len(tensors["a"]), len(tensors["w"])
    a = padded(tensors["a"], 1, BLOCK), by_columns(tensors["a_scale"])[:rows]
    w = padded(padded(tensors["w"], 1, BLOCK), 0, 8), packed(tensors["w_scale"])
    y = torch.empty(rows, len(w[0]), dtype=torch.bfloat16, device=a[0].device)

    def run() -> Tensors:
        deep_gemm.fp8_gemm_nt(a, w, y, is_deep_gemm_e8m0_used=False)
        return with_bias(y[:, :columns], tensors)

    return run


@kernproof.kernel(
    "fused_moe",
    device="cuda",
    fixed={"apply": "divide"},
    supports={
        **PLAIN_SWIGLU,
        "quant": "fp8_w8a8",
        "dtype": "bf16",
        "block_shape": [[BLOCK, BLOCK]],
        "in_features": {"multiple_of": BLOCK},
        "out_features": {"multiple_of": BLOCK},
        "bias": False,
    },
)
def grouped_experts(params: Params, tensors: Tensors) -> Run:
    """Two grouped products, between vLLM's kernels that sort the tokens by expert and back."""
    from vllm.model_executor.layers.fused_moe import deep_gemm_utils
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    x, ids = packed(tensors["x"]), ints(tensors["topk_ids"])
    routing = packed(tensors["topk_weights"].float())
    w1, w2 = ((packed(tensors[w]), packed(tensors[f"{w}_scale"])) for w in ("w1", "w2"))
    experts, hidden_size, width = w2[0].shape

    def run() -> Tensors:
        codes, scales = per_token_group_quant_fp8(x, BLOCK, use_ue8m0=False)
        codes, scales, layout, places, alignment = deep_gemm_utils.deepgemm_moe_permute(
            codes, scales, ids, experts, expert_map=None, expert_tokens_meta=None
        )
        gate_up, hidden, down = (
            x.new_empty(len(codes), size) for size in (2 * width, width, hidden_size)
        )
        with deep_gemm.mk_alignment_scope(alignment):
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous((codes, scales), w1, gate_up, layout)
            torch.ops._C.silu_and_mul(hidden, gate_up)
            quantized = per_token_group_quant_fp8(
                hidden, BLOCK, column_major_scales=True, use_ue8m0=False
            )
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(quantized, w2, down, layout)
        y = torch.empty_like(x)
        deep_gemm_utils.deepgemm_unpermute_and_reduce(down, ids, routing, places, None, y)
        return {"y": y}

    return run


def queries(params: Params, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    """Q and the heads' weights, which carry the scale, as in vLLM. Added heads weigh nothing."""
    need(tensors["q"].dtype == E4M3, "Q that is not E4M3")
    weights = tensors["weights"].float() * params["scale"]
    return padded(tensors["q"], 1, HEAD_TILE), padded(weights, 1, HEAD_TILE)


def plan_ranges(params: Params, tensors: Tensors) -> Callable[[], torch.Tensor]:
    """The run gives each row's logits from the start of its range on, and then anything."""
    q, weights = queries(params, tensors)
    k, keys = packed(tensors["k"]), len(tensors["k"])
    need(k.dtype == E4M3, "K that is not E4M3")
    k_scale = padded(tensors.get("k_scale", torch.ones(keys, device=k.device)), 0, 4)[:keys]
    start, end = map(packed, ranges(tensors, len(q), keys))
    return lambda: deep_gemm.fp8_fp4_mqa_logits((q, None), (k, k_scale), weights, start, end, keys)


@kernproof.kernel("indexer_logits", device="cuda", fixed={"clean_logits": False}, supports=INDEXER)
def logits(params: Params, tensors: Tensors) -> Run:
    run = plan_ranges(params, tensors)
    start = tensors.get("k_start")
    if start is None or not (is_for_a_graph() or start.any()):
        return lambda: {"logits": run()}
    columns = torch.arange(len(tensors["k"]), device=start.device)
    sources = (columns - start[:, None]).clamp(0, len(columns) - 1)
    return lambda: {"logits": run().gather(1, sources)}


@kernproof.kernel(
    "indexer_logits_paged",
    device="cuda",
    fixed={"clean_logits": False},
    supports={**INDEXER, "page_size": PAGE_SIZE},
)
def paged_logits(params: Params, tensors: Tensors) -> Run:
    q, weights = queries(params, tensors)
    table, cache = tensors["page_table"], tensors["cache"]
    need(cache.stride(0) % 16 == 0, "pages that are not multiples of 16 bytes apart")
    columns = table.shape[1] * PAGE_SIZE
    lengths = tensors["lengths"].clamp(0, columns)
    if "row_request" in tensors:
        # It takes a table with a line for each row, and a padding row has length 0.
        requests = tensors["row_request"]
        lengths = lengths * ((requests >= 0) & (requests < len(table)))
        table = table[requests.clamp(0, len(table) - 1)]
    pages = cache.unflatten(1, (PAGE_SIZE, 1, KEY_BYTES))
    table, lengths = ints(table), ints(lengths[:, None])
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, deep_gemm.get_num_sms())
    arguments = (q[:, None], None), pages, weights, lengths, table, schedule, columns
    return lambda: {"logits": deep_gemm.fp8_fp4_paged_mqa_logits(*arguments)}


@kernproof.kernel("indexer_topk", device="cuda", supports={**INDEXER, "k": {"at_most": 2048}})
def logits_and_topk(params: Params, tensors: Tensors) -> Run:
    """As in a prefill of vLLM, whose top-k follows."""
    run_logits = plan_ranges(params, tensors)
    start, end = ranges(tensors, len(tensors["q"]), len(tensors["k"]))
    zeros, lengths = torch.zeros_like(start), (end - start).clamp(min=0)
    indices = unwritten(start, params["k"])

    def run() -> Tensors:
        scores = run_logits()
        _custom_ops.top_k_per_row_prefill(
            scores, zeros, lengths, indices, len(scores), *scores.stride(), params["k"]
        )
        return to_columns(indices, tensors)

    return run
