"""The names and the files that other programs are written against."""

import importlib
import inspect
import json
from pathlib import Path

import jsonschema
import pytest
import tomllib

import kernproof

ADAPTERS = {
    "flex": ["flex"],
    "jax_attention": ["dot_product_attention"],
    "sdpa": ["math", "flash", "efficient", "cudnn"],
    "torch_scaled_mm": ["promoted", "fast", "scaled_mm"],
    "torch_topk": ["topk"],
    "transformers_inkling": ["eager"],
}
# These import frameworks that need a GPU.
GPU_ADAPTERS = ["modelopt_triton", "triton_example", "vllm_triton"]


def test_every_public_python_path_exists():
    adapters = {"Sequence", "Unsupported", "kernel", "sequences"}
    library = {"Verdict", "assert_conforms", "assert_sdpa", "check", "expected", "watch", "watched"}
    assert set(kernproof.__all__) == adapters | library
    assert all(callable(getattr(kernproof, name)) for name in kernproof.__all__)
    assert issubclass(kernproof.Unsupported, Exception)
    keywords = list(inspect.signature(kernproof.kernel).parameters)
    assert keywords == ["op", "device", "precision", "fixed", "supports"]
    assert list(inspect.signature(kernproof.sequences).parameters) == ["params", "tensors", "masks"]
    assert set(kernproof.Sequence._fields) >= {"rows", "q", "k", "v", "distance", "visible", "bias"}
    assert importlib.import_module("kernproof.pytest_plugin").pytest_addoption

    for module, functions in ADAPTERS.items():
        assert set(functions) <= set(dir(importlib.import_module(f"kernproof.adapters.{module}")))
    for module in GPU_ADAPTERS:
        assert importlib.util.find_spec(f"kernproof.adapters.{module}")


def schema(repository, name):
    return json.loads((repository / "schemas" / f"{name}.schema.json").read_text())


def test_the_built_in_suites_fit_the_schema_and_typos_do_not(repository):
    validator = jsonschema.Draft202012Validator(schema(repository, "cases"))
    for path in (repository / "cases/suites").glob("*.toml"):
        validator.validate(tomllib.loads(path.read_text()))
    for typo in {"q_haeds": 2}, {"q_heads": "two"}, {"params": {"tail": "last"}}:
        with pytest.raises(jsonschema.ValidationError):
            validator.validate({"version": 1, "geometry": {"mine": typo}})


def test_reports_fit_the_schema(repository, judge, adapter):
    records = judge("cpu", "topk", "split_plan", "merge_attention_states").expect(0).records
    wrong = judge(adapter("out[0] = torch.nan"), "attention/4q2kv-d64/prefill-5/bf16/normal")
    for record in records + wrong.expect(1).records:
        jsonschema.validate(record, schema(repository, "report"))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(records[0] | {"status": "fine"}, schema(repository, "report"))


def test_a_qualification_fits_the_schema(repository, command):
    command("kernproof", "qualify", "cast/e2m1", "--backend", "cpu", "-o", "q").expect(0)
    summary = json.loads(Path("q/qualification.json").read_text())
    jsonschema.validate(summary, schema(repository, "qualification"))
    summary["backends"][0]["operations"]["cast"]["e2m1"]["verdict"] = "fine"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(summary, schema(repository, "qualification"))


def test_lowered_configs_fit_the_schema(repository, command):
    for shape in "glm-composite", "v32", "v4", "v41":
        shown = command("kernproof", "explain", f"lower_sparse_config/auto/{shape}/valid").expect(0)
        result = json.loads(shown.text.split("result: ")[1])
        jsonschema.validate(result, schema(repository, "sparse-config"))
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(result | {"index_topk": "all"}, schema(repository, "sparse-config"))
