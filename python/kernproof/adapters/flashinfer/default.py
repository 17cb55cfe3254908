"""One of FlashInfer's kernels for each operation, but for its top-k, which is slow to compile."""

from kernproof._registry import keep_only
from kernproof.adapters.flashinfer import attention, mla, ops

keep_only(attention.fa2, mla.sparse_decode, ops.append, ops.merge_states, ops.rope)
