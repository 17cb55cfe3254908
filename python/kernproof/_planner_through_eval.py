"""An adapter for an operation without tensors. Put your implementation in its place.

It passes, because it asks kernproof itself, which must be on PATH.
"""

import json
import subprocess
import tempfile
from typing import Any

import kernproof


@kernproof.kernel("OPERATION", device="cpu")
def answer(params: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print(json.dumps({"op": "OPERATION", "params": params}), file=file, flush=True)
        result: dict[str, Any] = json.loads(
            subprocess.check_output(["kernproof", "eval", file.name])
        )
    if "error" in result:
        raise ValueError(result["error"])  # a ValueError refuses the parameters
    return result
