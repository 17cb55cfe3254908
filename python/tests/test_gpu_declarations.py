"""The GPU adapters cannot run here, but their declarations can be checked against the cases."""

import json
from pathlib import Path

import pytest

# Loads each adapter against mocks of its library, and prints what its kernels declare.
COLLECT = """
import importlib.machinery, json, pathlib, sys, tomllib, unittest.mock
from kernproof import _load, _registry
from kernproof.adapters import _gpu, _libraries

class Mocks:
    def find_spec(self, name, path, target=None):
        if name.split(".")[0] in ("vllm", "flashinfer", "sglang"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
    def create_module(self, spec):
        return unittest.mock.MagicMock()
    def exec_module(self, module):
        pass

sys.meta_path.insert(0, Mocks())
_gpu.require_gpu = _libraries.require = lambda *needs: None
loaded, declared = set(sys.modules), {}
ready = pathlib.Path(_gpu.__file__).with_name("ready.toml").read_text()
for adapter in tomllib.loads(ready)["adapter"]:
    if adapter["libraries"][0].startswith(("vllm", "flashinfer", "sglang")):
        kernels = _load.load("kernproof.adapters." + adapter["target"]).values()
        by_op = {k.op: {"fixed": k.fixed, "supports": k.supports} for k in kernels}
        declared[adapter["name"]] = by_op
        _registry.KERNELS.clear()
        for name in set(sys.modules) - loaded:
            if name.startswith("kernproof.adapters."):
                parent, _, child = name.rpartition(".")
                vars(sys.modules.get(parent, Mocks())).pop(child, None)
                del sys.modules[name]
pathlib.Path("declared.json").write_text(json.dumps(declared))
"""


def test_every_declaration_names_keys_that_its_cases_have(command, judge):
    command("python3", "-c", COLLECT).expect(0)
    declared = json.loads(Path("declared.json").read_text())
    first_cases = {}
    for case in command("kernproof", "list").expect(0).text.split():
        first_cases.setdefault(case.split("/")[0], case)

    for name, operations in declared.items():
        # This entry refuses every case, but only after all the other keys were read.
        for kernel in operations.values():
            kernel["supports"]["lossy"] = []
        Path("hello.json").write_text(json.dumps({"protocol": 1, "operations": operations}) + "\n")
        run = judge("exec:cat hello.json -", *(first_cases[op] for op in operations))
        if run.statuses != ["unsupported"] * len(operations):
            pytest.fail(f"{name}: {run.text}")
    assert len({op for operations in declared.values() for op in operations}) >= 20
