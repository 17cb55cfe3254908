"""`watch` on models that call the real kernels of vLLM and FlashInfer. These need a GPU."""

import pytest
import torch
import transformers

import kernproof

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")

HEADS, KV_HEADS, HEAD_SIZE, HIDDEN, PROMPT, STEPS = 8, 2, 128, 1024, 200, 5
BF16 = {"dtype": torch.bfloat16, "device": "cuda"}


def ints(*values):
    return torch.tensor(values, dtype=torch.int, device="cuda")


def flash_attention_3(q, k, v, scale):
    attend = pytest.importorskip("vllm.vllm_flash_attn").flash_attn_varlen_func
    lengths = len(q), ints(0, len(q)), len(k), ints(0, len(k))
    return attend(q, k, v, *lengths, softmax_scale=scale, causal=True, fa_version=3)


def flashinfer_prefill(q, k, v, scale):
    library = pytest.importorskip("flashinfer")
    workspace = torch.zeros(1 << 27, dtype=torch.uint8, device="cuda")
    wrapper = library.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend="fa2")
    sizes = ints(0, len(q)), ints(0, len(k)), HEADS, KV_HEADS, HEAD_SIZE
    wrapper.plan(*sizes, causal=True, sm_scale=scale, q_data_type=q.dtype)
    return wrapper.run(q, k, v)


@pytest.mark.parametrize("kernel", [flash_attention_3, flashinfer_prefill])
def test_a_transformers_model_on_a_production_kernel(kernel):
    lost = set()

    def attend(module, query, key, value, mask, scaling, **_):
        q, k, v = (x[0].transpose(0, 1).contiguous() for x in (query, key, value))
        keys = len(k) - ((module.layer_idx, len(k)) in lost)
        return kernel(q, k[:keys], v[:keys], scaling)[None], None

    transformers.AttentionInterface.register("served", attend)
    torch.manual_seed(0)
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 2 * HIDDEN, "vocab_size": 512}
    config = transformers.LlamaConfig(num_hidden_layers=4, eos_token_id=None, **heads, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="served")
    model, prompt = model.to(**BF16).eval(), torch.arange(PROMPT, device="cuda")[None]

    def logits():
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return torch.cat(model.generate(prompt, max_new_tokens=STEPS, **options).logits)

    alone = logits()
    with kernproof.watch(model, everything=True) as seen:
        assert torch.equal(logits(), alone)
    assert seen.first_wrong is None, seen
    assert sum(call.op == "attention" for call in seen.calls) >= 4 * STEPS

    lost.add((2, PROMPT + 3))
    with kernproof.watch(model) as seen:
        logits()
    assert (seen.first_wrong.module, seen.first_wrong.step) == ("model.layers.2.self_attn", 3)


def paged(page_size, unused=0.0):
    """Queries, and a cache of 256 slots whose first PROMPT are in use."""
    torch.manual_seed(0)
    cache = torch.randn(2, 256, KV_HEADS, HEAD_SIZE, **BF16)
    cache[:, PROMPT:] = unused
    return torch.randn(PROMPT, HEADS, HEAD_SIZE, **BF16), *cache.unflatten(1, (-1, page_size))


def as_vllm_calls(attend, q, k, v, **options):
    options |= {"cu_seqlens_q": ints(0, len(q)), "max_seqlen_q": len(q), "causal": True}
    options |= {"seqused_k": ints(PROMPT), "max_seqlen_k": PROMPT, "softmax_scale": 0.1}
    attend(q, k, v, out=torch.empty_like(q), block_table=ints([*range(len(k))]), **options)


def test_the_entry_points_of_vllm():
    ops = pytest.importorskip("vllm._custom_ops")
    from vllm import vllm_flash_attn
    from vllm.v1.attention.ops import triton_unified_attention

    x, residual = torch.randn(2, PROMPT, HIDDEN, **BF16)
    weight, table = torch.randn(HIDDEN, **BF16), torch.randn(PROMPT, HEAD_SIZE, **BF16)
    descales = dict.fromkeys(["q_descale", "k_descale", "v_descale"])
    with kernproof.watch(everything=True) as seen:
        ops.rms_norm(torch.empty_like(x), x, weight, 1e-6)
        ops.fused_add_rms_norm(x, residual, weight, 1e-6)
        ops.rotary_embedding(torch.arange(PROMPT).cuda(), x, residual, HEAD_SIZE, table, True)
        as_vllm_calls(vllm_flash_attn.flash_attn_varlen_func, *paged(16), fa_version=3)
        unified = triton_unified_attention.unified_attention
        as_vllm_calls(unified, *paged(16), window_size=(63, 0), softcap=0, **descales)
        # FlashAttention-3 lets NaN in the unused slots of a large page reach the output.
        as_vllm_calls(vllm_flash_attn.flash_attn_varlen_func, *paged(256, torch.nan), fa_version=3)
    assert [call.verdict.ok for call in seen.calls] == [True] * 5 + [False], seen


def test_the_entry_points_of_flashinfer():
    flashinfer = pytest.importorskip("flashinfer")
    q, k, v = paged(16)
    x, residual = torch.randn(2, PROMPT, HIDDEN, **BF16)
    weight = torch.randn(HIDDEN, **BF16)
    workspace = torch.zeros(1 << 27, dtype=torch.uint8, device="cuda")
    pages = ints(0, 13), ints(*range(13)), ints(PROMPT % 16), HEADS, KV_HEADS, HEAD_SIZE, 16
    with kernproof.watch(everything=True) as seen:
        prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")
        prefill.plan(ints(0, PROMPT), *pages, causal=True, q_data_type=q.dtype)
        prefill.run(q, (k, v))
        options = {"use_tensor_cores": True, "backend": "fa2"}
        decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, **options)
        decode.plan(*pages, q_data_type=q.dtype)
        decode.run(q[:1], (k, v))
        flashinfer.single_decode_with_kv_cache(q[0], k.flatten(0, 1), v.flatten(0, 1))
        flashinfer.rmsnorm(x, weight)
        flashinfer.gemma_fused_add_rmsnorm(x, residual, weight)
        flashinfer.silu_and_mul(x)
    assert [call.verdict.ok for call in seen.calls] == [True] * 6, seen


def test_the_entry_points_of_fla():
    rule, kda = (pytest.importorskip(f"fla.ops.{name}") for name in ("gated_delta_rule", "kda"))
    torch.manual_seed(0)
    q, k, v, g = torch.randn(4, 2, PROMPT, KV_HEADS, HEAD_SIZE, **BF16)
    gamma, beta = -g.float().abs() / 20, g[..., 0].sigmoid()
    options = {"beta": beta, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    raw = {"A_log": torch.zeros(KV_HEADS).cuda(), "use_gate_in_kernel": True}
    with kernproof.watch(everything=True) as seen:
        _, state = rule.chunk_gated_delta_rule(q, k, v, gamma[..., 0], **options)
        rule.fused_recurrent_gated_delta_rule(
            q, k, v, gamma[..., 0], initial_state=state, **options
        )
        kda.fused_recurrent_kda(q, k, v, g, state_v_first=True, **raw, **options)
    assert [call.verdict.ok for call in seen.calls] == [True] * 3, seen
