"""Intended differences: what is waived passes, and the rest is still checked."""

import re
from pathlib import Path

import pytest

from support import ROOT, upstreams
from support.checks import command

ADAPTERS = ROOT / "tests/adapters/open_set.py"
DOCUMENTED = re.search(r"(?s)```toml\n(.*?)```", (ROOT / "docs/findings.md").read_text())[1]


@pytest.fixture(params=["live", "recorded"])
def source(request, tmp_path):
    return ("--upstream-path", upstreams.prime_rl(tmp_path / "up").path) if request.param == "live" else ()


def check(adapter, waivers, *args):
    Path("pyproject.toml").write_text(waivers)
    return command("check", "--adapter", f"{ADAPTERS}:{adapter}", "--seeds", 2, *args)


def waiver(quantity, bounds):
    return f'[[tool.parity.waivers]]\nquantity = "{quantity}"\n{bounds}\nreason = "On purpose"\n'


@pytest.mark.slow
def test_the_documented_waivers_cover_a_clamp_and_show_in_every_report(source):
    reports = {"--junit": "out.xml", "--markdown": "out.md", "--html": "out.html"}
    run = check("log_ratio_clamped", DOCUMENTED, *source, *(word for pair in reports.items() for word in pair))
    assert run.code == 0 and "no longer matches" not in run.stdout
    assert [(item["range"], item["cases"] > 0) for item in run.json["waivers"]] == [
        ("log_ratio >= 20", True),
        ("log_ratio <= -20", True),
    ]
    for text in (run.stdout, *(Path(file).read_text() for file in reports.values())):
        assert "The same clamp, from below" in text


def test_a_range_that_is_too_narrow_fails(source):
    assert check("log_ratio_clamped", DOCUMENTED.replace("min = 20", "min = 40"), *source).code == 1


@pytest.mark.slow
def test_another_fault_is_still_found(source):
    assert check("kl_detached", DOCUMENTED, *source).code == 1


@pytest.mark.slow
def test_no_waiver_excuses_an_edit():
    run = check("scales_advantages_in_place", waiver("advantages", "min = -1e30"))
    assert run.code == 1 and "changes its input advantages" in run.stdout


@pytest.mark.slow
def test_an_option_can_be_waived(source):
    sides = waiver("adv_tau", "max = 0.9999999") + waiver("adv_tau", "min = 1.0000001")
    run = check("adv_tau_ignored", sides, *source)
    assert run.code == 0 and run.json["cases"]["set_aside"]["waived"] > 0


def test_a_waiver_that_covers_nothing_warns():
    Path("pyproject.toml").write_text(waiver("log_ratio", "min = 5"))
    run = command("check", "--seeds", 1, "--strict")
    assert (run.code, run.json["findings"]) == (1, [])
    assert "log_ratio >= 5 no longer matches" in run.json["warnings"][0]["message"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (waiver("logratio", "min = 5"), "log_ratio"),
        (waiver("log_ratio", ""), "needs a min, a max or both"),
        (waiver("log_ratio", "min = 5\nmax = 4"), "min <= max"),
        (waiver("log_ratio", "min = nan"), "min <= max"),
        (waiver("log_ratio", "min = 5").replace("On purpose", " "), "reason"),
        (waiver("log_ratio", "above = 5"), "above"),
    ],
)
def test_a_bad_waiver_is_an_error(text, said):
    run = check("select_with_where", text)
    assert run.code == 2 and said in run.json["error"]
