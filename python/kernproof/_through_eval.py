"""An adapter for a back end that is not Python. It needs `kernproof` and `safetensors`."""

import json
import subprocess
import tempfile
from typing import Any

from safetensors.torch import load_file, save_file

import kernproof


@kernproof.kernel("OPERATION", device="cpu")
def through_eval(params: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/call.safetensors"
        inputs = {f"in.{name}": tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(inputs, path, {"case": json.dumps({"op": "OPERATION", "params": params})})
        command = ["kernproof", "eval", path, "-o", path, "--backend", "BACKEND"]
        subprocess.run(command, check=True)
        return {name[4:]: x.clone() for name, x in load_file(path).items() if name[:4] == "out."}
