"""The layers, experts and routers of transformers' models."""

from kernproof._registry import keep_only
from kernproof.adapters import transformers_experts as experts
from kernproof.adapters import transformers_layers as layers
from kernproof.adapters import transformers_recurrent as recurrent

keep_only(
    layers.frequencies,
    layers.rope,
    layers.rms_norm,
    layers.gated_activation,
    experts.experts,
    experts.route,
    recurrent.convolution,
    recurrent.delta_rule,
    recurrent.scan,
)
