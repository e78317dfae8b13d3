"""`parity port` and `parity diff` on the real trainers."""

import pytest

from support.checks import assert_code, command, kinds

pytestmark = pytest.mark.slow


def port(source, destination, *settings):
    run = assert_code(command("port", source, destination, *(f"--set={item}" for item in settings), "--seeds", 1), 0)
    return {name: run.json["settings"][name] for name in run.json["changed"]}


def test_gspo_from_verl_to_openrlhf(verl_wheels, openrlhf_clone, monkeypatch):
    monkeypatch.setenv("OPENRLHF_REPO", str(openrlhf_clone))
    source = f"verl:gspo@{verl_wheels['0.9.1']}"
    found = port(source, "openrlhf:policy@v0.10.4", "loss_agg_mode=seq-mean-token-mean", "clip_ratio_high=0.28")
    assert found == {"policy_loss_type": "gspo", "clip_eps_high": 0.28}


def test_cispo_from_trl_to_verl(verl_wheels, trl_clone, monkeypatch):
    monkeypatch.setenv("TRL_REPO", str(trl_clone))
    found = port("trl:grpo@v1.9.0", f"verl@{verl_wheels['0.9.1']}", "loss_type=cispo", "epsilon_high=5")
    assert found == {"clip_ratio_low": 1, "clip_ratio_high": 4}


@pytest.mark.parametrize("order", [("6de40fcdf", "4e9586a3a"), ("4e9586a3a", "6de40fcdf")])
def test_a_difference_on_padding_shows_in_both_orders(verl_clone, order):
    flags = "--upstream-repo", verl_clone, "--target", "verl:reinforce_plus_plus_baseline", "--seeds", 1
    assert kinds(assert_code(command("diff", *order, *flags), 1)) == ["value"]
