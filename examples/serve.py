"""A small Llama with random weights. One layer's decode kernel drops the newest of over 10 keys."""

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def faulty_attention(module, query, key, value, mask, **options):
    if module.layer_idx == 2 and query.shape[2] == 1 and key.shape[2] > 10:
        key, value = key[:, :, :-1], value[:, :, :-1]
    return sdpa_attention_forward(module, query, key, value, mask, **options)


AttentionInterface.register("faulty", faulty_attention)
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=4,
    num_attention_heads=4,
)
model = AutoModelForCausalLM.from_config(config, attn_implementation="faulty")
prompt = torch.arange(3, 11)[None]

if __name__ == "__main__":
    model.generate(prompt, min_new_tokens=5, max_new_tokens=5, do_sample=False, pad_token_id=0)
