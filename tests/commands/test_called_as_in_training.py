"""Each of these adapters is right on a plain call, and wrong, or wrongly blamed, as its trainer would call it."""

from pathlib import Path

import pytest

from support import upstreams
from support.checks import adapter, assert_code, assert_error, check, kinds, said

VERL = """
import torch
from verl.trainer.ppo.core_algos import agg_loss, register_adv_est

def loss(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config, rollout_is_weights=None):
    costs = -log_prob * advantages
    if rollout_is_weights is not None:
        costs = costs * rollout_is_weights
    return agg_loss(costs, response_mask, loss_agg_mode, **config.global_batch_info), {}

def grpo(token_level_rewards, response_mask, index, config, epsilon=1e-6, norm_adv_by_std_in_grpo=True):
    scores = token_level_rewards.sum(-1)
    groups = [scores[torch.from_numpy(index == label)] for label in index]
    means = torch.stack([group.mean() * (len(group) > 1) for group in groups])
    spreads = torch.stack([group.std() if len(group) > 1 else group.new_ones(()) for group in groups])
    centred = (scores - means) / (spreads + epsilon if norm_adv_by_std_in_grpo else 1)
    return (centred[:, None] * response_mask,) * 2
"""


@pytest.fixture
def source(tmp_path):
    return "--upstream-path", upstreams.prime_rl(tmp_path / "upstream").path


@pytest.fixture
def against_verl(verl_wheels):
    def run(name, target, *edits):
        text = VERL
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        Path("mine.py").write_text(text)
        return check("--adapter", f"mine.py:{name}", "--target", target, "--upstream-path", verl_wheels["0.9.1"])

    return run


def test_a_loss_that_is_switched_off_checks_nothing(source):
    assert_error(check(*source, "--adapter", adapter(), "--set", "adv_tau=0", "--set", "kl_tau=0"), "0 on every case")


def test_a_metric_in_float32_does_not_loosen_float64(source):
    code = """
def loss_fn(inputs, **options):
    return LossOutputs(formula(inputs, **options).loss * (1 + 3e-7), {"tokens": inputs.loss_mask.float().sum()})
"""
    (finding,) = assert_code(check(*source, "--adapter", adapter(code)), 1).json["findings"]

    assert finding["case"]["dtype"] == "float64"


def test_a_metric_of_whole_numbers_would_crash_prime_rl(source):
    code = "def loss_fn(inputs): return LossOutputs(formula(inputs).loss, {'tokens': inputs.loss_mask.sum()})"

    assert "would crash taking its mean" in said(check(*source, "--adapter", adapter(code)), "warnings")


def test_a_reference_with_no_gradient_has_one_of_zero():
    Path("mine.py").write_text(
        "def loss(log_probs): return -log_probs.sum()\ndef detached(log_probs): return loss(log_probs).detach()"
    )

    assert kinds(assert_code(check("--adapter", "mine:loss", "--reference", "mine:detached"), 1)) == ["gradient"]


def test_a_comparison_that_cannot_be_flipped_is_shown_beside_the_pass(source):
    code = """
def loss_fn(inputs, **options):
    if (inputs.trainer_logprobs > 5).any():
        return None
    return formula(inputs, **options)
"""

    assert "which no case reached" in assert_code(check(*source, "--adapter", adapter(code)), 0).stdout


@pytest.mark.slow
def test_verl_always_fills_the_totals(against_verl):
    needs_them = ("    costs = -log", "    assert config.global_batch_info['dp_size'] >= 1\n    costs = -log")

    assert assert_code(against_verl("loss", "verl:loss/gpg", needs_them), 0).json["warnings"] == []


@pytest.mark.slow
def test_a_mean_over_the_micro_batch_fails(against_verl):
    run = against_verl("loss", "verl:loss/gpg", (", **config.global_batch_info", ""))

    assert "totals are ignored" in assert_code(run, 1).json["findings"][0]["cause"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ([(", rollout_is_weights=None):", "):\n    rollout_is_weights = None")], "always passes rollout_is_weights"),
        ([("), {}", "), {'actor/costs': costs.detach()}")], "not one number"),
    ],
)
def test_what_would_crash_verl_warns(against_verl, edits, words):
    assert words in said(assert_code(against_verl("loss", "verl:loss/gpg", *edits), 0), "warnings")


@pytest.mark.slow
def test_a_registered_estimator_is_not_told_of_the_options_that_verls_own_gets(against_verl):
    assert_code(against_verl("grpo", "verl:grpo"), 0)
    run = against_verl("grpo", "verl:grpo", ("def grpo", "@register_adv_est('mine')\ndef grpo"))

    assert assert_code(run, 1).json["findings"][0]["case"]["options"] == {"norm_adv_by_std_in_grpo": False}
