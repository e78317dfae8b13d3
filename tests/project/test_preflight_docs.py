"""docs/preflight.md says what the command does."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from parity_cli.preflight.language.operations import FUNCTIONS, STRUCTURE_FUNCTIONS
from support import ROOT, parity, upstreams
from support.preflight_project import RECAP, build_project, columns, preflight

PAGE = (ROOT / "docs/preflight.md").read_text()


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", PAGE)


def words(command):
    return shlex.split(command.replace("\\\n", ""))[1:]


def test_the_first_example_runs_from_a_clone_as_shown():
    command, _, shown = blocks("console")[0].removeprefix("$ ").partition("\n")
    run = parity(*words(command), cwd=ROOT)
    assert [line.rstrip() for line in run.stdout.splitlines()] == shown.splitlines()
    assert parity(*words(command)[:-2], "--strict", cwd=ROOT).code == 0


def test_the_sample_rules():
    Path("rules.toml").write_text(blocks("toml")[0])
    Path("logs/v1").mkdir(parents=True)
    Path("logs/v1/manifest.json").write_text(json.dumps({"status": "complete", "tag": "v1"}))
    Path("data").mkdir()
    pq.write_table(pa.table(columns(8005, 8005)), "data/advantages_v1.parquet")
    Path("run.yaml").write_text("runner: {max_steps: 9}\ndata: {tag: v1, sets: [path: data]}")
    assert [preflight("run.yaml", "--rules", "rules.toml", "--mode", mode).code for mode in ("full", "smoke")] == [0, 1]


@pytest.mark.slow
def test_the_recap_command(tmp_path):
    variables = build_project(tmp_path)
    shutil.copy(RECAP, "recap.toml")
    command = re.sub(r"\$(\w+)", lambda name: variables[name[1].lower()], blocks("sh")[0])
    assert parity(*words(command), env={"CUDA_VISIBLE_DEVICES": "0,1"}).code == 0


def test_the_loss_table_command(tmp_path):
    run = parity(*words(blocks("sh")[1]), cwd=ROOT, env={"PRIME_RL_REPO": upstreams.prime_rl(tmp_path / "up").path})
    assert (run.code, run.json["upstream"]["rev"]) == (0, "v0.8.0")


def test_every_function_is_documented():
    names = [*FUNCTIONS, *STRUCTURE_FUNCTIONS]
    assert [name for name in names if not re.search(rf"`{name}[`(]", PAGE)] == []
