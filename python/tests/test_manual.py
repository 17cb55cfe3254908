"""The README, the tutorial and the guides do what they say, and every link leads somewhere."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from manual import BLOCK, follow, run

ROOT = Path(__file__).parents[2]
README, DOCS = ROOT / "README.md", ROOT / "docs"
GUIDES = sorted(DOCS.glob("guides/*.md"))
PAGES = [README, *sorted(DOCS.rglob("*.md"))]


def prose(page):
    return BLOCK.sub("", page.read_text())


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    for path, _, anchor in (target.partition("#") for target in targets if "://" not in target):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize("page", [README, DOCS / "tutorial.md", *GUIDES], ids=lambda x: x.stem)
def test_a_page_does_what_it_says(page, monkeypatch):
    # The tensors are small, so more threads would only spin.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if any("examples" in block["text"] for block in BLOCK.finditer(page.read_text())):
        shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("rust"))
    follow(page, ROOT)


@pytest.mark.parametrize("block", ["```console\n$ echo 3 pass\n4 pass\n```", "```sh\nfalse\n```"])
def test_a_page_that_is_out_of_date_is_noticed(block):
    Path("page.md").write_text(block)
    with pytest.raises(AssertionError):
        follow(Path("page.md"), ROOT)


def test_the_workflow_judges_and_reports(monkeypatch):
    workflow = yaml.safe_load((ROOT / "examples/ci/kernproof.yml").read_text())
    scripts = {step.get("name"): step.get("run") for step in workflow["jobs"]["kernels"]["steps"]}
    shutil.copy(ROOT / "examples/ci/known.toml", ".")
    variables = {"CASES": "rms_norm/width4096", "BACKEND": "cpu"}
    assert variables.keys() == workflow["env"].keys()
    for name, value in (variables | {"GITHUB_STEP_SUMMARY": "summary"}).items():
        monkeypatch.setenv(name, value)
    run(scripts["Judge the kernels"])
    run(scripts["Show the summary"])
    assert "4 pass, 0 wrong" in Path("summary").read_text()


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    listed = {path for path, _ in links(DOCS / "README.md")}
    assert set(PAGES) - listed == {README, DOCS / "README.md"}


def test_the_readme_names_every_operation_with_tensors():
    operations = json.loads((ROOT / "schemas/manifest.json").read_text())["operations"]
    text = README.read_text()
    assert [op["name"] for op in operations if op["inputs"] and f"`{op['name']}`" not in text] == []


def test_the_commands_in_the_guides_prose_have_those_flags(command):
    text = "".join(map(prose, [README, *GUIDES]))
    spans = set(re.findall(r"`kernproof ([a-z]+) ([^`]*--[^`]*)`", text))
    assert spans
    for verb, rest in spans:
        command("kernproof", verb, "--help").expect(0, *re.findall(r"--[a-z-]+", rest))
