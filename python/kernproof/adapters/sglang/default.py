"""One of SGLang's kernels for each operation."""

from kernproof._registry import keep_only
from kernproof.adapters.sglang import attention, topk

keep_only(attention.attention, attention.merge, attention.sparse_prefill, topk.topk_v2)
