"""Records the weights and norms of each model type whose kernels `kernproof model` lists.

python3 peers/modules.py

Each model is built on the meta device. The tests of `cases/src/model/kernels` compare that record
with the sizes that we derive from the config.
"""

import copy
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from configs import ROOT, Json, loaded, saved, write

RECORD = ROOT / "tests/data/transformers-modules.jsonl"
MODELS = ROOT / "tests/data/models"
SOURCE = ROOT / "cases/src/model/kernels/mod.rs"
FORMAT_VERSION = 1
# The defaults of these types give no head size that can be rotated.
LACK_HEAD_SIZE = ("glm4_moe", "ministral")
# These turn on what the defaults leave off.
VARIED = {
    "attention_bias": True,
    "decoder_sparse_step": 2,
    "first_k_dense_replace": 2,
    "interleave_moe_layer_step": 2,
    "mlp_bias": True,
    "moe_latent_size": 1024,
    "n_shared_experts": 2,
    "num_kv_shared_layers": 6,
    "use_double_wide_mlp": True,
    "use_qk_norm": True,
}


def known_types() -> list[str]:
    found = re.search(r'KNOWN_TYPES: &str = "([^"]*)"', SOURCE.read_text("utf-8"))
    assert found
    return found[1].replace("\\", " ").split()


def weight_offset(norm: Any, width: int) -> float:
    """What a norm adds to its weight, seen by running it on ones with a weight of zero."""
    real = copy.deepcopy(norm).to_empty(device="cpu").float()
    for parameter in real.parameters():
        parameter.zero_()
    return float(real(torch.ones(1, width)).mean().round())


def parts(model: Any) -> Iterator[tuple[str, Json]]:
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith("bias"):
            owner = model.get_submodule(name.rpartition(".")[0])
            has_bias = name.endswith(".weight") and getattr(owner, "bias", None) is not None
            yield name.removesuffix(".weight"), {"shape": list(weight.shape), "bias": has_bias}
    for name, module in model.named_modules():
        if "Norm" not in type(module).__name__ or "Embedding" in type(module).__name__:
            continue
        weight = getattr(module, "weight", None)
        is_gated = "Gated" in type(module).__name__
        norm: Json = {"eps": getattr(module, "variance_epsilon", getattr(module, "eps", None))}
        if weight is not None:
            norm["width"] = len(weight)
            norm["offset"] = 0 if is_gated else weight_offset(module, len(weight))
        yield name, {"norm": norm}


def observe(config: Any) -> Json:
    """Each module with its layers, and the frequencies of RoPE."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    merged: dict[str, Json] = {}
    with torch.no_grad():
        for name, part in parts(model):
            found = re.fullmatch(r"layers\.(\d+)\.(.*)", name)
            part = {"name": found[2] if found else name} | part
            layers = merged.setdefault(json.dumps(part), part | {"layers": []})["layers"]
            layers += [int(found[1])] if found else []
    frequencies = []
    if hasattr(model, "rotary_emb"):
        tables = type(model.rotary_emb)(config).named_buffers()
        own = (table for name, table in tables if "original" not in name)
        frequencies = [[len(table), float(table.double().sqrt().sum())] for table in own]
    return {"modules": list(merged.values()), "frequencies": frequencies}


def lines() -> Iterator[Json]:
    for name in known_types():
        kinds = transformers.CONFIG_MAPPING
        kind = kinds[f"{name}_text" if f"{name}_text" in kinds else name]
        default = saved(kind(head_dim=128) if name in LACK_HEAD_SIZE else kind())
        varied = default | {key: value for key, value in VARIED.items() if key in default}
        for derived in ("moe_layers", "mlp_layer_types"):
            varied.pop(derived, None)
        for keys in [default] if varied == default else [default, varied]:
            yield {"config": keys} | observe(loaded(kind, keys))
    for file in sorted(MODELS.glob("*.json")):
        config = transformers.AutoConfig.from_pretrained(file).get_text_config()
        yield {"file": file.name} | observe(config)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    write(RECORD, [{"version": FORMAT_VERSION, "transformers": transformers.__version__}, *lines()])
