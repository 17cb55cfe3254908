"""Follows a page of the manual as a reader would: saves its files, and runs its commands.

| block | what is done |
| --- | --- |
| `python` that starts with `# NAME.py` | It is saved under that name. |
| `diff` | Its one line is replaced in the saved file that has it. |
| `sh` | It must exit with 0. |
| `console` | Each `$` command must print the lines below it. `...` stands for anything. |
| after `<!-- from: PATH -->` | It must be part of that file, which CI runs. |
| after `<!-- not run: WHY -->` | Nothing. |
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(
    r"^(?:<!-- (?P<mark>from|not run): (?P<note>[^\n]+) -->\n)?"
    r"```(?P<language>\w*)\n(?P<text>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)
NUMBER = r"-?\d+(?:\.\d+)?(?:e-?\d+)?"


def follow(page, repository):
    blocks = list(BLOCK.finditer(page.read_text()))
    assert blocks, f"{page} has no example"
    for block in blocks:
        language, text = block["language"], block["text"]
        if block["mark"] == "from":
            assert text in (repository / block["note"]).read_text(), text
        elif block["mark"] is None:
            {"python": save, "diff": edit, "sh": run, "console": replay}[language](text)


def save(text):
    name = re.match(r"# (\w+\.py)\n", text)
    assert name, f"a block of Python needs a file name:\n{text}"
    Path(name[1]).write_text(text)


def edit(diff):
    old, new = (line[1:] for line in diff.splitlines(keepends=True))
    [path] = [path for path in Path().glob("*.py") if old in path.read_text()]
    path.write_text(path.read_text().replace(old, new))


def shell(script):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # The `pytest` on the path may be that of another environment, which lacks kernproof.
    script = f'pytest() {{ {shlex.quote(sys.executable)} -m pytest "$@"; }}\n{script}'
    return subprocess.run(["bash", "-ec", script], text=True, timeout=900, **streams)


def run(script):
    done = shell(script)
    assert done.returncode == 0, f"{script}\n{done.stdout}"


def replay(transcript):
    for command, shown in re.findall(r"^\$ (.+)\n((?:(?!\$ ).*\n)*)", transcript, re.MULTILINE):
        printed = shell(command).stdout
        pattern = "".join(map(line_pattern, shown.splitlines()))
        assert re.fullmatch(pattern, printed), f"$ {command}\n{printed}"


def line_pattern(line):
    if line == "...":
        return r"(?:.*\n)*?"
    pattern = ".*".join(map(re.escape, line.split("...")))
    # Which element is worst, and how many are just outside, depends on the CPU's rounding.
    if re.search(r"worst: |outside their budget|harm: ", line):
        pattern = NUMBER.join(map(re.escape, re.split(NUMBER, line)))
    return pattern + r"\n"
