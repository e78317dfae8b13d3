"""`check --gradient-only`: what it lets pass, and what it must not."""

from pathlib import Path

import pytest

from support.checks import assert_code, check, said

_LOSSES = """
import torch

def mean(terms, mask):
    return (terms * mask).sum() / mask.sum().clamp(min=1)

def reference(log_probs, old_log_probs, advantages, mask):
    return mean(-advantages * (log_probs - old_log_probs).exp(), mask)

def mine(log_probs, old_log_probs, advantages, mask):
    gap = log_probs - old_log_probs
    return mean(-advantages * {}, mask)
"""


def run(ratio, *flags):
    Path("losses.py").write_text(_LOSSES.format(ratio))
    return check("--adapter", "losses.py:mine", "--reference", "losses.py:reference", *flags)


def test_another_value_with_the_same_gradient_is_a_warning():
    ratio = "gap.exp().detach() * log_probs"
    assert "differs though its gradient agrees" in said(assert_code(run(ratio, "--gradient-only"), 0), "warnings")
    assert_code(run(ratio, "--gradient-only", "--strict"), 1)


@pytest.mark.slow
def test_a_clamp_far_out_is_a_warning_with_its_smallest_case():
    (warning,) = assert_code(run("gap.clamp(-20, 20).exp()", "--gradient-only"), 0).json["warnings"]
    assert (warning["cause_kind"], warning["tokens"]) == ("clamp", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ratio",
    [
        "gap.clamp(max=4.9).exp()",
        "gap.exp().detach() * log_probs * 1.001",
        "torch.where((gap > 3) & (gap < 3.0001), 0, gap.clamp(-20, 20).exp())",
        "gap.clamp(-20, 20).exp() * (0.5 if gap.shape[-1] == 4099 else 1)",
    ],
)
def test_a_wrong_gradient_on_ordinary_tokens_fails(ratio):
    assert_code(run(ratio, "--gradient-only"), 1)
