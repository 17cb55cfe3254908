import json
from pathlib import Path

SELECT = """
import kernproof
from kernproof.adapters.torch_topk import topk as right
from kernproof._registry import KERNELS
KERNELS.clear()
SEEN = {}

@kernproof.kernel("topk", device="cpu")
def topk(params, tensors):
    BODY
"""

PLAN = """
import kernproof

@kernproof.kernel("mla_page_bytes")
def page_bytes(params):
    if params["format"] != "v4_fp8":
        raise kernproof.Unsupported("format")
    if params["page_size"] > 2**20:
        raise ValueError("too large")
    return {"bytes": params["page_size"] * 584}
"""


def selecting(body):
    Path("mine.py").write_text(SELECT.replace("BODY", body))
    return "python:mine.py"


def test_lengths_kept_from_the_capture_are_blamed_on_the_graph(judge):
    keep = (
        "SEEN.setdefault(tensors['k_end'].data_ptr(), (tensors['k_end'], tensors['k_end'].clone()))"
    )
    backend = selecting(f"return right(params, tensors | {{'k_end': {keep}[1]}})")
    run = judge(backend, "topk/latent-1h/decode-3from200/paged64/replay2/normal")
    run.expect(1, "holds 1 entries; it should hold 100", "why: graph: the kernel fails when")


def test_a_wrong_selection_shrinks_to_a_script(command):
    backend = selecting("return {'indices': right(params, tensors)['indices'].clamp(min=0)}")
    command("kernproof", "shrink", "topk/latent-1h/varlen/normal", "--backend", backend).expect(0)
    command("python3", "shrunk/repro.py").expect(1, "twice", "the result is wrong")


def test_an_outside_planner_is_plugged_in(judge, command):
    Path("plan.py").write_text(PLAN)
    cases = ["v4-fp8/page72/valid", "v4-fp8/page2/valid", "glm-fp8/page2/valid"]
    run = judge("python:plan.py", *(f"mla_page_bytes/{case}" for case in cases))
    assert sorted(run.expect(1, "1168; expected 1728").statuses) == ["pass", "unsupported", "wrong"]

    line = {"op": "mla_page_bytes", "params": {"format": "v4_fp8", "page_size": 2**21}}
    Path("in.jsonl").write_text(json.dumps(line))
    command("kernproof", "eval", "in.jsonl", "--backend", "python:plan.py").expect(0, "too large")


def test_a_fixed_parameter_that_a_case_cannot_take_is_no_failure(judge):
    source = (
        "import kernproof\n@kernproof.kernel('sparse_attention', fixed={'kv_format': 'v32_fp8'})\n"
    )
    Path("mine.py").write_text(source + "def attend(params, tensors): pass\n")
    run = judge("python:mine.py", "sparse_attention/glm-53-flash/decode-9/bf16/normal")
    run.expect(2, "with the `fixed` parameters, rows of v32_fp8 have 576 channels")
