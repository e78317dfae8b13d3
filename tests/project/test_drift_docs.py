"""The commands in docs/drift.md and docs/batches.md do what the pages say."""

import re
import shlex
from pathlib import Path

import pytest

from support import ROOT, parity, upstreams
from support.dumps import named, real, write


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


def test_batch():
    write("token_exports/step_1/rank_0.jsonl", named(array[:2] for array in real("stale")))
    Path("token_exports/step_1/STABLE").touch()
    done = run(blocks("batches.md", "sh")[0])
    assert (done.code, done.json["regimes"]["batch"]["run"]) == (0, 10)
