"""One `parity check` runs all of a project's checks."""

from pathlib import Path

import pytest

from support import ROOT
from support.checks import command

ADAPTERS = ROOT / "tests/adapters/open_set.py"
GOOD, BAD = f"{ADAPTERS}:select_with_where", f"{ADAPTERS}:kl_detached"


def project(**adapters):
    checks = (f'[[tool.parity.checks]]\nname = "{name}"\nadapter = "{spec}"\n' for name, spec in adapters.items())
    Path("pyproject.toml").write_text("[tool.parity]\nseeds = 1\n" + "".join(checks))


def verdicts(run):
    return {check["name"]: check["verdict"] for check in run.json["checks"]}


def test_one_failure_fails_the_whole():
    project(bad=BAD, good=GOOD)
    run = command("check")
    assert (run.code, verdicts(run)) == (1, {"bad": "fail", "good": "pass"})
    assert {finding["check"] for finding in run.json["findings"]} == {"bad"}
    assert run.json["cases"]["run"] == sum(check["cases"]["run"] for check in run.json["checks"])
    assert [line[:7] for line in run.stdout.splitlines() if line.startswith(("PARITY", "RES"))] == [
        "PARITY:",
        "RESULT:",
    ]
    assert command("check", "--only", "good").code == 0


@pytest.mark.slow
def test_a_check_that_ends_its_process_leaves_the_others_standing():
    Path("dies.py").write_text("import os\ndef loss(inputs): os._exit(0)")
    project(dies="dies:loss", good=GOOD)
    run = command("check")
    assert (run.code, verdicts(run)) == (2, {"dies": "error", "good": "pass"})


def test_one_adapter_cannot_affect_the_next():
    Path("meddles.py").write_text("import torch\ntorch.where = None\ndef loss(inputs): return inputs.advantages.sum()")
    project(meddles="meddles:loss", good=GOOD)
    assert verdicts(command("check")) == {"meddles": "fail", "good": "pass"}


def test_a_command_for_one_check_asks_which():
    project(bad=BAD, good=GOOD)
    run = command("audit")
    assert run.code == 2 and "differ in adapter. Choose one with --only NAME (bad, good)" in run.json["error"]
