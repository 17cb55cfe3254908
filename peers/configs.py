"""Records what the attention layers of each causal language model in transformers compute.

python3 peers/configs.py [MODEL_TYPE...]

Each model is built on the meta device and run for one step, with an attention function that notes
its arguments. The tests of `cases/src/model` compare that record with our reading of the config.
This also writes the defaults of each type, which fill in the keys that a config leaves out.
"""

import argparse
import copy
import dataclasses
import inspect
import itertools
import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ROOT = Path(__file__).resolve().parent.parent
RECORD = ROOT / "tests/data/transformers-configs.jsonl"
TYPES = ROOT / "cases/src/model/types.jsonl"
FORMAT_VERSION = 1
IMPLEMENTATION = "recording"
LAYER_LISTS = ("layer_types", "layers_block_type")
# The defaults hide many keys behind a null or a coincidence, so each model also gets these.
VARIED = {
    "sliding_window": 777,
    "use_sliding_window": True,
    "max_window_layers": 3,
    "head_dim": 96,
    "attention_multiplier": 0.015625,
    "attn_logit_softcapping": 20.0,
    "query_pre_attn_scalar": 144,
}
ATTRIBUTES = {
    "q_heads": ["num_heads", "num_attention_heads", "n_heads", "n_head"],
    "kv_heads": ["num_kv_heads", "num_key_value_heads"],
    "head_size": ["head_dim", "attention_head_size", "dim_head", "d_head"],
}
# Their attention is a mixture of experts, whose routing needs values.
ROUTES_ATTENTION = ["jetmoe"]
# The defaults of these types are no model that can be built, or one without attention.
NEEDED: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "blenderbot": {"encoder_layers": 24},
    "dbrx": {"attn_config": {"kv_n_heads": 8, "clip_qkv": 8, "rope_theta": 500000}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "granitemoehybrid": {"num_hidden_layers": 4, "layer_types": ["mamba", "attention"] * 2},
    "helium": {"hidden_size": 1920, "head_dim": 96},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}

Json = dict[str, Any]
calls: list[Json] = []
masks: list[tuple[torch.Tensor, Json]] = []


def note_mask(*_: Any, q_length: int, kv_length: int, **options: Any) -> torch.Tensor:
    """A mask on the meta device has no values, so its kind is read from who asked for it."""
    caller = inspect.stack(0)[1].function
    kind: Json = {"bidirectional": True} if "bidirectional" in caller else {}
    if size := options.get("local_size"):
        kind["chunk" if "chunked" in caller else "window"] = size
    masks.append((torch.zeros(1, 1, q_length, kv_length, dtype=torch.bfloat16), kind))
    return masks[-1][0]


def note_attention(module: Any, q: Any, k: Any, v: Any, *others: Any, **options: Any) -> Any:
    mask = others[0] if others else options.get("attention_mask")
    scale = options.get("scaling") or q.shape[3] ** -0.5
    # Some models multiply Q by their scale themselves, and pass 1.
    if scale == 1 and isinstance(getattr(module, "scaling", None), float):
        scale = module.scaling
    call = {
        "layer": getattr(module, "layer_idx", None),
        "q_heads": q.shape[1],
        "kv_heads": k.shape[1],
        "head_size": q.shape[3],
        "v_head_size": v.shape[3],
        "scale": float(scale),
        "softcap": options.get("softcap"),
        "sinks": options.get("s_aux", options.get("sinks")) is not None or None,
        "bias": options.get("position_bias") is not None or None,
        "latent": getattr(module, "kv_lora_rank", None),
    }
    unknown = {} if mask is None else {"own_mask": True}
    call |= next((kind for known, kind in masks if known is mask), unknown)
    calls.append({key: value for key, value in call.items() if value is not None})
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]), None


def skip_routed_experts(model: torch.nn.Module) -> None:
    """Routing depends on values, which the meta device lacks."""
    for name, module in model.named_modules():
        if name.endswith(".experts") and not isinstance(module, torch.nn.ModuleList):
            module.forward = lambda x, *_, **__: x


def build(config: Any, implementation: str) -> Any:
    options = {"attn_implementation": implementation, "dtype": torch.bfloat16}
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def note_attributes(model: torch.nn.Module) -> None:
    """An older model calls no attention function. Its modules at least know their sizes."""
    for module in model.modules():
        sizes = {
            key: next((getattr(module, name) for name in names if hasattr(module, name)), None)
            for key, names in ATTRIBUTES.items()
        }
        if type(module).__name__.endswith("Attention") and sizes["head_size"]:
            calls.append({key: size for key, size in sizes.items() if size} | {"sizes_only": True})


def observe(config: Any) -> list[Json]:
    """Each kind of attention call, with the numbers of its layers."""
    calls.clear()
    masks.clear()
    if config.get_text_config().model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config = config.get_text_config()
    with torch.device("meta"), torch.no_grad():
        model = build(config, "eager")
        if model._can_set_attn_implementation() and config.model_type not in ROUTES_ATTENTION:
            model.set_attn_implementation(IMPLEMENTATION)
            skip_routed_experts(model)
            model(input_ids=torch.zeros(1, 4, dtype=torch.long), use_cache=True)
        if not calls:
            note_attributes(model)
    kinds: dict[str, Json] = {}
    for at, call in enumerate(calls):
        layer = call.pop("layer", at)
        kinds.setdefault(json.dumps(call), call | {"layers": []})["layers"].append(layer)
    return list(kinds.values())


def saved(config: Any) -> Json:
    return dict(json.loads(config.to_json_string()))


def loaded(kind: Any, keys: Json) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.json")
        file.write_text(json.dumps(keys), "utf-8")
        return kind.from_json_file(file)


def text_keys(keys: Json) -> Json:
    return keys.get("text_config") or keys


def without_lists(keys: Json) -> Json:
    keys = copy.deepcopy(keys)
    for name in LAYER_LISTS:
        text_keys(keys).pop(name, None)
    return keys


def variants(kind: Any) -> Iterator[Any]:
    needed = NEEDED.get(kind.model_type, {})
    default = saved(kind(**needed))
    yield loaded(kind, default)
    varied = without_lists(default) | needed
    keys = text_keys(varied)
    keys |= {name: value for name, value in VARIED.items() if name in keys}
    if "kv_lora_rank" in keys:
        # Latent attention derives its head sizes and KV heads.
        keys |= {name: size for name, size in text_keys(default).items() if name == "head_dim"}
    elif "num_key_value_heads" in keys and keys.get("num_attention_heads", 1) % 2 == 0:
        keys["num_key_value_heads"] = 2
    if "is_decoder" in keys:
        keys["is_decoder"] = True
    if saved(config := loaded(kind, varied)) != default:
        yield config


def lines(model_type: str) -> Iterator[Json]:
    kind = transformers.CONFIG_MAPPING[model_type]
    configs = variants(kind)
    for variant in itertools.count():
        line: Json = {"type": model_type, "variant": variant}
        try:
            if (config := next(configs, None)) is None:
                return
            line["config"] = keys = saved(config)
            line["is_default"] = variant == 0 and model_type not in NEEDED
            # Older releases of transformers saved no list of layers, and it is then derived.
            shorter = without_lists(keys)
            line["list_is_implied"] = shorter != keys and saved(loaded(kind, shorter)) == keys
            line["attention"] = observe(config)
        except Exception as error:
            line["error"] = type(error).__name__
            print(f"{model_type}: {error!r}"[:200], flush=True)
        yield line


def known_types(record: list[Json]) -> Iterator[Json]:
    """Each text model that could be observed, with the defaults of the keys that we read."""
    readers = [TYPES.with_name(f"{name}.rs") for name in ("latent", "layers", "placement")]
    readers += (file for file in TYPES.parent.glob("kernels/*.rs") if file.stem != "tests")
    source = "".join(file.read_text("utf-8") for file in readers)
    observed = {line["type"] for line in record if line.get("attention")}
    configs = (transformers.CONFIG_MAPPING[name]().get_text_config() for name in observed)
    for name, config in sorted({config.model_type: config for config in configs}.items()):
        defaults = {
            field.name: field.default
            for field in dataclasses.fields(config)
            if isinstance(field.default, int | float) and f'"{field.name}"' in source
        }
        lists_layers = any(key in saved(config) for key in LAYER_LISTS)
        yield {"type": name, "lists_layers": lists_layers, "defaults": defaults}


def write(file: Path, entries: list[Json]) -> None:
    text = "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries)
    file.write_text(text, "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="renew only these")
    types = parser.parse_args().types
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.AttentionInterface.register(IMPLEMENTATION, note_attention)
    transformers.AttentionMaskInterface.register(IMPLEMENTATION, note_mask)
    old = map(json.loads, RECORD.read_text("utf-8").splitlines()[1:]) if types else []
    record = [line for line in old if line["type"] not in types]
    record += [line for name in types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES for line in lines(name)]
    record.sort(key=lambda line: (line["type"], line["variant"]))
    head = {"version": FORMAT_VERSION, "transformers": transformers.__version__}
    write(RECORD, [head, *record])
    write(TYPES, list(known_types(record)))
