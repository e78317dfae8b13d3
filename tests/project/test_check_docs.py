"""The commands in docs/check.md, upstream.md and formats.md run as shown."""

import functools
import operator
import re
import shlex
import shutil
from pathlib import Path

import pytest

from support import ROOT, upstreams
from support.checks import DETACHED, adapter, assert_code, check, command


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text())


@pytest.mark.parametrize("page", ["check.md", "upstream.md", "formats.md"])
def test_the_commands(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIME_RL_REPO", upstreams.prime_rl(tmp_path / "prime-rl").url)
    Path("my_loss.py").write_text(blocks("check.md", "python")[0])
    Path("rl.toml").write_text(blocks("check.md", "toml")[0])
    adapter(DETACHED)
    lines = "".join(blocks(page, "sh")).splitlines()
    assert len(lines) >= 3
    for _, name, *args in (shlex.split(line, comments=True) for line in lines):
        if name == "replay":
            Path(args[0]).parent.mkdir()
            shutil.copy(ROOT / "tests/data/formats/counterexample-1.json", args[0])
            assert_code(command(name, *args), 1)
        else:
            assert assert_code(command(name, *args, "--seeds", 1), 0).json["warnings"] == []


def test_the_json_fields_are_those_documented():
    table = (ROOT / "docs/check.md").read_text().partition("## JSON")[2]
    fields = [name for row in re.findall(r"(?m)^\| (`.*?) \|", table) for name in re.findall(r"`(.*?)`", row)]
    result = check().json
    assert {name.partition(".")[0] for name in fields} == set(result)
    for name in fields:
        functools.reduce(operator.getitem, name.split("."), result)
