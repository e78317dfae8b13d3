"""The commands in docs/drift.md do what the page says."""

import re
import shlex

import pytest

from support import ROOT, parity, upstreams


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text())


def run(command):
    return parity(*shlex.split(command)[1:], "--seeds", 1)


@pytest.fixture(autouse=True)
def upstream(isolated, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIME_RL_REPO", str(upstreams.prime_rl(tmp_path / "upstream", "v0.6.0", "v0.8.0").path))


def test_diff_and_history():
    diff, history = map(run, blocks("drift.md", "sh"))
    assert diff.stdout.startswith(blocks("drift.md", "text")[0])
    assert (history.code, [stretch["result"] for stretch in history.json["stretches"]]) == (0, ["matches"])
