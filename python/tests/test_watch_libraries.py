"""`watch` on stand-ins for the GPU libraries: their entry points, computed on the CPU."""

import importlib
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import kernproof

SHARED = """
    import torch
    FACTOR = [1.0]

    def attend(q, k, v, scale, causal, left):
        distance = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
        visible = ((distance >= 0) | (not causal)) & ((distance <= left) | (left < 0))
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5)
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, v) * FACTOR[0]

    def norm(x, weight, eps):
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight * FACTOR[0]
"""
FLASH_ATTENTION = """
    from stand_in import *

    def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False,
                        window_size=(-1, -1), attention_chunk=0):
        rows = zip(q, k, v)
        return torch.stack([attend(*x, softmax_scale, causal, window_size[0]) for x in rows])

    def flash_attn_varlen_func(q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k,
                               cu_seqlens_k=None, seqused_k=None, causal=False, block_table=None,
                               k_descale=None, out=None):
        out = torch.empty_like(q) if out is None else out
        for at, rows in enumerate(map(slice, cu_seqlens_q, cu_seqlens_q[1:])):
            if block_table is None:
                own = [x[cu_seqlens_k[at] : cu_seqlens_k[at + 1]] for x in (k, v)]
            else:
                own = [x[block_table[at]].flatten(0, 1)[: seqused_k[at]] for x in (k, v)]
            out[rows] = attend(q[rows], *own, None, causal, -1)
        return out

    def flash_attn_with_kvcache(q, k_cache, v_cache, k=None, v=None, cache_seqlens=None,
                                causal=False):
        outs = []
        for at, start in enumerate(cache_seqlens):
            end = start + k.shape[1]
            k_cache[at, start:end], v_cache[at, start:end] = k[at], v[at]
            outs.append(attend(q[at], k_cache[at, :end], v_cache[at, :end], None, causal, -1))
        return torch.stack(outs)
"""
FILES = {
    "stand_in.py": SHARED,
    "flash_attn/__init__.py": "from .flash_attn_interface import *",
    "flash_attn/flash_attn_interface.py": FLASH_ATTENTION,
    "flashinfer/__init__.py": "from .decode import *; from .prefill import *; from .norm import *",
    "flashinfer/norm.py": """
        from stand_in import norm as _norm

        def gemma_rmsnorm(input, weight, eps=1e-6, out=None):
            return _norm(input, 1 + weight, eps)
    """,
    "flashinfer/prefill.py": """
        from stand_in import attend, torch

        def single_prefill_with_kv_cache(q, k, v, causal=False, kv_layout="NHD", sm_scale=None,
                                         pos_encoding_mode="NONE", window_left=-1):
            return attend(q, k, v, sm_scale, causal, window_left)

        class BatchPrefillWithRaggedKVCacheWrapper:
            _kv_layout = "NHD"

            def plan(self, qo_indptr, kv_indptr, num_qo_heads, causal=False):
                self.rows = [list(map(slice, x, x[1:])) for x in (qo_indptr, kv_indptr)]
                self.causal = causal

            def run(self, q, k, v, *args):
                sequences = [(q[a], k[b], v[b]) for a, b in zip(*self.rows)]
                return torch.cat([attend(*x, None, self.causal, -1) for x in sequences])
    """,
    "flashinfer/decode.py": """
        from stand_in import attend, torch

        class BatchDecodeWithPagedKVCacheWrapper:
            _kv_layout = "HND"

            def plan(self, indptr, indices, last_page_len, page_size, sm_scale=None):
                self.lists = list(zip(indices.tensor_split(indptr[1:-1].tolist()), last_page_len))
                self.size, self.scale = page_size, sm_scale

            def run(self, q, paged_kv_cache, *args, k_scale=None):
                outs = []
                for query, (pages, last) in zip(q, self.lists):
                    k, v = paged_kv_cache[pages].permute(1, 0, 3, 2, 4).flatten(1, 2)
                    keys = slice((len(pages) - 1) * self.size + last)
                    outs.append(attend(query[None], k[keys], v[keys], self.scale, False, -1))
                return torch.cat(outs)
    """,
    "vllm/__init__.py": "",
    "vllm/vllm_flash_attn.py": FLASH_ATTENTION,
    "vllm/_custom_ops.py": """
        from stand_in import *

        def rms_norm(out, input, weight, epsilon):
            out.copy_(norm(input, weight, epsilon))

        def fused_add_rms_norm(input, residual, weight, epsilon):
            input.copy_(norm(residual.add_(input), weight, epsilon))

        def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
            cos, sin = cos_sin_cache[positions, None].chunk(2, -1)
            for x in query, key:
                x1, x2 = x.view(len(x), -1, head_size).chunk(2, -1)
                turned = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1)
                x.copy_(turned.flatten(1) * FACTOR[0])
    """,
}


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(Path.cwd())
    roots = {name.removesuffix(".py").partition("/")[0] for name in FILES}

    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] in roots]

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    yield
    for name in loaded():
        del sys.modules[name]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def random(*shape):
    return torch.randn(shape)


def qkv(queries, keys, *batch):
    return random(*batch, queries, 4, 16), random(*batch, keys, 2, 16), random(*batch, keys, 2, 16)


def pool(*shape):
    """Page 0 is not in use, and is stale."""
    return random(*shape).index_fill_(0, torch.tensor(0), torch.nan)


def paged_with_padding(library):
    table = ints([3, 1], [2, 0])
    options = {"seqused_k": ints(7, 4), "block_table": table, "k_descale": 2 * torch.ones(2, 2)}
    q, caches = random(8, 4, 16), (pool(4, 4, 2, 16), pool(4, 4, 2, 16))
    out = torch.full_like(q, torch.nan)
    library.flash_attn_varlen_func(q, *caches, 3, ints(0, 3, 5), 7, causal=True, out=out, **options)


def appending(library):
    q, k, v = qkv(2, 2, 2)
    library.flash_attn_with_kvcache(q, *qkv(1, 9, 2)[1:], k, v, ints(3, 6), causal=True)


def ragged(library):
    wrapper = library.BatchPrefillWithRaggedKVCacheWrapper()
    wrapper.plan(ints(0, 2, 5), ints(0, 6, 9), 4, causal=True)
    wrapper.run(*qkv(5, 9))


def decode(library):
    wrapper = library.BatchDecodeWithPagedKVCacheWrapper()
    wrapper.plan(ints(0, 2, 3), ints(3, 1, 2), ints(1, 4), 4, sm_scale=0.4)
    wrapper.run(random(2, 4, 16), pool(4, 2, 2, 4, 16))


CALLS = [
    ("flash_attn", lambda x: x.flash_attn_func(*qkv(5, 9, 2), 0.0, 0.4, True, (3, 0))),
    (
        "flash_attn",
        lambda x: x.flash_attn_varlen_func(*qkv(5, 9), 3, ints(0, 2, 5), 6, ints(0, 6, 9)),
    ),
    ("flash_attn", appending),
    ("vllm.vllm_flash_attn", paged_with_padding),
    ("flashinfer", lambda x: x.single_prefill_with_kv_cache(*qkv(5, 9), True, window_left=2)),
    ("flashinfer", ragged),
    ("flashinfer", decode),
    ("flashinfer", lambda x: x.gemma_rmsnorm(random(3, 32), random(32))),
    ("vllm._custom_ops", lambda x: x.rms_norm(random(3, 32), random(3, 32), random(32), 0.1)),
    ("vllm._custom_ops", lambda x: x.fused_add_rms_norm(*random(2, 3, 32), random(32), 0.1)),
    (
        "vllm._custom_ops",
        lambda x: x.rotary_embedding(ints(7, 2), *random(2, 2, 32), 16, random(9, 16), True),
    ),
]


@pytest.mark.parametrize("is_imported_first", [True, False])
@pytest.mark.parametrize(("name", "call"), CALLS)
def test_an_entry_point_passes_when_right_and_fails_when_wrong(name, call, is_imported_first):
    torch.manual_seed(0)
    if is_imported_first:
        importlib.import_module(name)
    with kernproof.watch(quiet=True, save=None) as seen:
        call(importlib.import_module(name))
        sys.modules["stand_in"].FACTOR[0] = 1.05
        call(sys.modules[name])
    assert [call.verdict.ok for call in seen.calls] == [True, False], seen


def test_an_argument_that_watch_does_not_know_is_listed():
    import flash_attn
    import flashinfer

    with kernproof.watch() as seen:
        flash_attn.flash_attn_func(*qkv(5, 9, 2), attention_chunk=4)
        flashinfer.single_prefill_with_kv_cache(*qkv(5, 9), pos_encoding_mode="ALIBI")
    assert not seen.calls
    assert "`attention_chunk`" in str(seen) and "`pos_encoding_mode`" in str(seen)
