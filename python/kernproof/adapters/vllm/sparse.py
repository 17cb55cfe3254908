"""What surrounds sparse attention: the packed latent caches, and the lists of slots."""

import torch
from vllm import _custom_ops as ops

import kernproof
from kernproof.adapters._gpu import ints, need_e4m3, packed, padded, scalar
from kernproof.adapters._shared import E4M3, Params, Run, Tensors, need

LATENT = 512
ROW_BYTES = {"v32_fp8": 656, "v4_fp8": 584, "v41_fp8": 528, "v41_fp4": 288, "index_fp8": 132}
LIST_TILE = 128


def pages_of(cache: torch.Tensor, params: Params) -> torch.Tensor:
    """[pages, rows, bytes], which is how vLLM tells the formats apart."""
    sizes = params["page_size"], ROW_BYTES[params["format"]]
    return cache[:, : sizes[0] * sizes[1]].unflatten(1, sizes)


def empty_cache(tensors: Tensors, outputs: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    """A cache of zeros, and a slot for each row."""
    rows = tensors["rows"]
    cache = torch.zeros_like(outputs["cache"], memory_format=torch.contiguous_format)
    return cache, torch.arange(len(rows), device=rows.device)


@kernproof.kernel("mla_cache_encode", device="cuda", fixed={"scale_rule": "pow2_min_amax"})
def encode(params: Params, tensors: Tensors, outputs: Tensors) -> Run:
    """The indexer's keys, and the rows of DeepSeek V4 and V4.1."""
    row_format, rows = params["format"], packed(tensors["rows"])
    need(row_format in ("index_fp8", "v4_fp8", "v41_fp8"), f"rows in {row_format}")
    cache, slots = empty_cache(tensors, outputs)
    if row_format == "index_fp8":

        def write_keys() -> Tensors:
            pages = pages_of(cache, params)
            ops.indexer_k_quant_and_cache(rows, pages, slots, rows.shape[1], "ue8m0")
            return {"cache": cache}

        return write_keys

    from vllm.models.deepseek_v41.common.ops import cache_utils

    need_e4m3(E4M3)
    need(rows.dtype == torch.bfloat16, "rows that are not bf16")

    def write_rows() -> Tensors:
        cache_utils.quantize_and_insert_k_cache(
            rows, cache, slots, params["page_size"], bytes_per_token=ROW_BYTES[row_format]
        )
        return {"cache": cache}

    return write_rows


@kernproof.kernel("mla_cache_encode", device="cuda", fixed={"scale_rule": "pow2_min_scale"})
def encode_v32(params: Params, tensors: Tensors, outputs: Tensors) -> Run:
    """The rows of DeepSeek V3.2, whose scales have another floor."""
    rows = tensors["rows"]
    need(params["format"] == "v32_fp8", f"rows in {params['format']}")
    need(rows.dtype == torch.bfloat16, "rows that are not bf16")
    cache, slots = empty_cache(tensors, outputs)
    parts = packed(rows[:, :LATENT]), packed(rows[:, LATENT:])
    arguments = *parts, pages_of(cache, params), slots, "fp8_ds_mla", scalar(1, rows.device)

    def run() -> Tensors:
        ops.concat_and_cache_mla(*arguments)
        return {"cache": cache}

    return run


@kernproof.kernel(
    "mla_cache_decode", device="cuda", supports={"format": ["v4_fp8", "v41_fp8", "v41_fp4"]}
)
def gather(params: Params, tensors: Tensors) -> Run:
    """It writes bf16, which holds the values of these formats."""
    from vllm.models.deepseek_v41.common.ops import cache_utils

    need_e4m3(E4M3)
    pages = pages_of(tensors["cache"], params)
    count = len(pages) * params["page_size"]
    table = torch.arange(len(pages), dtype=torch.int, device=pages.device)[None]
    rows = torch.full([1, count, LATENT], torch.nan, dtype=torch.bfloat16, device=pages.device)
    lengths = table.new_full([1], count)

    def run() -> Tensors:
        cache_utils.dequantize_and_gather_k_cache_triton(
            rows, pages, lengths, None, table, params["page_size"], offset=0
        )
        return {"rows": rows[0].float()}

    return run


@kernproof.kernel(
    "index_to_slot", device="cuda", supports={"base": 0, "num_pages": None, "holes": False}
)
def to_slots(params: Params, tensors: Tensors) -> Run:
    from vllm.v1.attention.backends.mla import sparse_utils

    rows, width = tensors["indices"].shape
    table, limits = ints(tensors["page_table"]), torch.iinfo(torch.int)
    positions = padded(tensors["indices"].clamp(-1, limits.max).int(), 1, LIST_TILE, -1)
    requests = tensors.get("row_request", torch.arange(rows, device=table.device))
    # vLLM has no row without a request. Its padding rows list nothing.
    is_padding = (requests < 0) | (requests >= len(table))
    positions = positions.masked_fill(is_padding[:, None], -1)
    requests = ints(requests.masked_fill(is_padding, 0))

    def run() -> Tensors:
        slots = sparse_utils.triton_convert_req_index_to_global_index(
            requests,
            table,
            positions,
            BLOCK_SIZE=params["page_size"],
            BLOCK_STRIDE_ROWS=params["page_stride"],
            NUM_TOPK_TOKENS=positions.shape[1],
        )
        return {"slots": slots[:, :width]}

    return run


@kernproof.kernel(
    "kpool_expand",
    device="cuda",
    fixed={"tail": "compact"},
    supports={"lists": ["packed", "counted"]},
)
def expand_pools(params: Params, tensors: Tensors) -> Run:
    from vllm.models.glm5next.nvidia.ops import kpool_compress

    ids, pool = tensors["pool_ids"], params["pool"]
    need("page_table" not in tensors, "it gives positions, not slots")
    need(params["width"] == (ids.shape[1] + 1) * pool - 1, "lists with columns to spare")
    arguments = packed(ids), packed(tensors["seq_lens"]), pool
    return lambda: {"indices": kpool_compress.expand_pools_and_append_tail(*arguments)}
