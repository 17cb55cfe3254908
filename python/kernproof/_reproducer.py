"""Runs one call of the kernel below, and judges it as kernproof does.

It needs PyTorch and whatever the kernel needs. It exits 1 if the result is wrong, and 0 if it is
right. The data at the end holds the inputs, the expected values and kernproof's adapter API.
"""

import base64
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Call:
    def __init__(self, folder: str) -> None:
        text = Path(__file__).read_text("utf-8").rpartition("\n# DATA\n")[2]
        header, self.blob = zlib.decompress(base64.b64decode(text)).split(b"\n", 1)
        self.data, self.folder = json.loads(header), Path(folder)

    def kernel(self) -> Any:
        for name, source in self.data["package"].items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(source, "utf-8")
        installed = importlib.util.find_spec("kernproof")
        sys.modules.pop("kernproof", None)
        sys.path[:] = [str(self.folder), *sys.path, self.data["folder"]]
        if installed:
            __import__("kernproof").__path__ += installed.submodule_search_locations or []
        from kernproof._load import load

        target = (self.data["module"] or __file__) + self.data["function"]
        return load(target)[self.data["op"]]

    def array(self, span: list[int], dtype: torch.dtype) -> torch.Tensor:
        data = list(self.blob[span[0] :][: span[1]])
        return torch.tensor(data, dtype=torch.uint8).view(dtype) if data else torch.empty(0)

    def buffers(self, device: torch.device) -> dict[str, torch.Tensor]:
        buffers = {}
        for index, shape in self.data["buffers"].items():
            buffers[index] = torch.zeros(shape["bytes"], dtype=torch.uint8, device=device)
            for start, span in shape["extents"]:
                buffers[index][start : start + span[1]] = self.array(span, torch.uint8)
        return buffers

    def views(self, buffers: dict[str, torch.Tensor], kind: str) -> dict[str, torch.Tensor]:
        from kernproof._invoke import view_of

        return {name: view_of(buffers[str(v["buffer"])], v) for name, v in self.data[kind].items()}

    def faults(self) -> list[str]:
        kernel = self.kernel()
        from kernproof._invoke import NAMES, device_of, store
        from kernproof._registry import Misfit, bind

        buffers, untouched = self.buffers(device_of(kernel)), self.buffers(device_of(kernel))
        outputs = self.views(buffers, "outputs")
        with torch.no_grad():
            call = bind(kernel, dict(self.data["params"]), self.views(buffers, "inputs"), outputs)
            try:
                results = outputs | store(call(), outputs)
            except Misfit as misfit:
                return [str(misfit)]

        faults = []
        for check in self.data["checks"]:
            name, got = check["name"], results[check["name"]]
            places = torch.tensor(check["starts"]).long()[:, None] + torch.arange(check["width"])
            old, new = (
                x[name].view(_BITS[x[name].itemsize])
                for x in (self.views(untouched, "outputs"), outputs)
            )
            if check["optional"] and got is outputs[name] and old.equal(new):
                del results[name]
            elif NAMES[got.dtype] not in check["types"]:
                faults.append(f"`{name}` has type {got.dtype}")
            else:
                faults += self.compare(check, got.cpu().double(), places.flatten())
            written = torch.unravel_index(places, new.shape) if check["in_place"] else ...
            old[written] = new[written]
        if not all(buffers[index].equal(untouched[index]) for index in buffers):
            faults.append("stray write: memory that is not an output has changed")
        return faults or self.verify(
            self.views(self.buffers(torch.device("cpu")), "inputs"), results
        )

    def compare(self, check: dict[str, Any], whole: torch.Tensor, places: Any) -> list[str]:
        name, got = check["name"], whole.flatten()[places]
        want, overflow, bound, sigma = self.array(check["elements"], torch.double).view(-1, 4).T
        if check["rule"] == "invariant":
            # Several answers are right. Only ours, and the row that was wrong, are known here.
            self.data["is_open"] = self.data.get("is_open") or not got.equal(want)
            start, row, finding = check["broken"] or (0, [None], "")
            return [finding] if whole.flatten()[start:][: len(row)].tolist() == row else []

        codes = torch.tensor(check["nan_codes"]).double()
        same = (got == want) | (got.isnan() & want.isnan())
        same |= torch.isin(got, codes) & torch.isin(want, codes)
        if check["rule"] == "exact":
            same &= (got.signbit() == want.signbit()) | got.isnan()
        error = torch.full_like(got, torch.inf)
        if check["rule"] == "budget":
            same |= want.isnan() | (got == overflow)
            error = (got - want).abs().nan_to_num(torch.inf, torch.inf)
        error[same] = 0

        faults = []
        for at in (error > bound).nonzero().flatten()[:5]:
            index = [int(i) for i in torch.unravel_index(places[at], whole.shape)]
            faults.append(f"{name}{index} is {got[at]:g}, expected {want[at]:g} ± {bound[at]:.2g}")
        used = (error / sigma)[sigma > 0].square().mean().sqrt() / (check["rms"] or torch.inf)
        if used > 1 and not faults:
            faults.append(f"{name}: the RMS error is {used:.2f} times its limit")
        if check["no_nan"] and whole.isnan().any():
            faults.append(f"{name} holds NaN")
        return faults

    def verify(self, inputs: dict[str, Any], results: dict[str, Any]) -> list[str]:
        """Leaves a selection that this script cannot judge to kernproof."""
        if not self.data.get("is_open"):
            return []
        if not shutil.which("kernproof"):
            print("the recorded fault is gone; install kernproof to have this selection judged")
            sys.exit(2)
        from safetensors.torch import save_file

        named = [("in", inputs), ("out", results)]
        tensors = {f"{k}.{n}": x.cpu().contiguous().clone() for k, t in named for n, x in t.items()}
        save_file(tensors, path := self.folder / "call.safetensors", self.data["metadata"])
        done = subprocess.run(["kernproof", "verify", path], capture_output=True, text=True)
        return [done.stdout + done.stderr] if done.returncode else []


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as _folder:
        _faults = _Call(_folder).faults()
    print(*_faults, f"the result is {'wrong' if _faults else 'right'}", sep="\n")
    sys.exit(1 if _faults else 0)
