"""Captures real Q, K and V from a small Hugging Face model, and judges a kernel on them.

python examples/real_activations.py --model openai-community/gpt2 --backend sdpa-flash
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModel, AutoTokenizer

TEXT = (
    "The ferry left at dawn with forty passengers, two goats and a crate of clocks. By noon the "
    "fog had closed in, and the captain, who trusted none of the clocks, steered by the sound of "
    "the harbour bell. Nobody spoke until the goats began to eat the timetable. "
) * 3


def capture(name: str, folder: Path) -> list[Path]:
    """Writes one tensor file for each attention layer of a causal model without windows."""
    files: list[Path] = []

    def record(module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
        scale = options.get("scaling")
        case = {"op": "attention", "params": {"causal": True, "scale": scale}}
        named = {"in.q": q, "in.k": k, "in.v": v}
        tensors = {key: x[0].transpose(0, 1).bfloat16().contiguous() for key, x in named.items()}
        files.append(folder / f"layer{len(files):02}.safetensors")
        save_file(tensors, files[-1], {"case": json.dumps(case)})
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, is_causal=True, scale=scale, enable_gqa=True).transpose(1, 2), None

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained(name, attn_implementation="record")
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt"))
    return files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--backend", default="sdpa-flash")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for file in map(str, capture(arguments.model, Path(folder))):
            command = ["kernproof", "eval", file, "-o", file, "--backend", arguments.backend]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return subprocess.run(["kernproof", "verify", folder]).returncode


if __name__ == "__main__":
    sys.exit(main())
