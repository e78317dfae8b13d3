"""The bundled adapter, against hand-worked numbers, independent derivations and the real prime-rl."""

import itertools
import math
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from composer_loss import PreferencePair, Response, loss_fn
from support import ROOT
from support.loss_files import random_sequence, run_loss_file

DEFAULTS = {"dppo_mask_low": 0.2, "dppo_mask_high": 0.2, "adv_tau": 1.0, "kl_tau": 1e-3}
NO_POLICY = {"adv_tau": 0, "kl_tau": 0}


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def sequence(trainer, inference, advantages, mask=None, **more):
    """Build inputs from probabilities, which are easier to check by hand than their logarithms."""
    return SimpleNamespace(
        trainer_logprobs=tensor(trainer).log().requires_grad_(),
        inference_logprobs=tensor(inference).log(),
        advantages=tensor(advantages),
        loss_mask=torch.tensor(mask or [True] * len(trainer), dtype=torch.bool),
        **more,
    )


def gradient(loss, of):
    return torch.autograd.grad(loss, of)[0]


@pytest.mark.parametrize(
    ("trainer", "inference", "advantage", "policy_term"),
    [(0.5, 0.4, 2, -2.5), (0.8, 0.4, 2, 0), (0.8, 0.4, -2, 4), (0.1, 0.4, -2, 0), (0.1, 0.4, 2, -0.5)],
)
def test_a_token_is_dropped_only_in_its_advantages_direction(trainer, inference, advantage, policy_term):
    inputs = sequence([trainer], [inference], [advantage])
    drift = math.log(trainer / inference)
    loss = loss_fn(inputs).loss
    assert loss.item() == pytest.approx(policy_term + 1e-3 * drift**2)
    assert gradient(loss, inputs.trainer_logprobs).item() == pytest.approx(policy_term + 2e-3 * drift)


def test_weights_scale_and_the_mask_removes():
    inputs = sequence([0.5] * 3, [0.5] * 3, [1, 2, 4], [True, True, False], loss_weights=tensor([3, 0.5, 9]))
    assert loss_fn(inputs).loss.item() == -4


def test_metrics_count_a_zero_advantage_as_dropped_but_not_as_low():
    inputs = sequence([0.8, 0.1, 0.1, 0.4, 0.9], [0.4] * 5, [1, -1, 0, 1, 1], [True] * 4 + [False])
    metrics = {name: value.item() for name, value in loss_fn(inputs).metrics.items()}
    assert metrics == pytest.approx(
        {
            "masked_mismatch_kl": (1 - math.log(2) + 2 * (math.log(4) - 0.75)) / 3,
            "unmasked_mismatch_kl": 0,
            "is_masked": 3 / 4,
            "is_masked_low": 1 / 4,
            "is_masked_high": 1 / 4,
            "masked_advantage_positive": 1 / 3,
            "masked_advantage_negative": 1 / 3,
        }
    )


def test_no_tokens_give_a_zero_that_can_be_back_propagated():
    inputs = sequence([], [], [], ref_logprobs=tensor([]))
    output = loss_fn(inputs, alpha_sdpo=1)
    output.loss.backward()
    assert {output.loss.item(), *(value.item() for value in output.metrics.values())} == {0}


@pytest.mark.parametrize("name", [*DEFAULTS, "alpha_sdpo", "beta_dpo"])
@pytest.mark.parametrize("value", [-0.1, math.nan])
def test_an_option_out_of_range_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} must be 0 or more"):
        loss_fn(sequence([0.5], [0.5], [1]), **{name: value})


@pytest.mark.parametrize("field", ["ref_logprobs", "teacher_logprobs"])
def test_sdpo_has_the_reverse_kls_gradient_in_expectation(field):
    logits = tensor([0.3, -1.2, 0.8, 0.0, -0.4, 1.1]).requires_grad_()
    student = logits.log_softmax(0)
    teacher = tensor([1.0, 0.2, -0.7, 0.5, -1.5, 0.1]).log_softmax(0)
    sampler = (logits.detach() + tensor([0.2, -0.3, 0.1, 0.0, 0.3, -0.1])).log_softmax(0)
    # One token for each word, weighted by its chance of being sampled: the sum is the expectation.
    inputs = sequence([1] * 6, sampler.exp().tolist(), [0] * 6, loss_weights=sampler.exp(), **{field: teacher})
    inputs.trainer_logprobs = student
    estimate = gradient(loss_fn(inputs, alpha_sdpo=1, **NO_POLICY).loss, logits)

    policy = torch.distributions.Categorical(logits=logits)
    exact = gradient(torch.distributions.kl_divergence(policy, torch.distributions.Categorical(logits=teacher)), logits)
    assert exact.abs().max() > 0.1
    torch.testing.assert_close(estimate, exact)


def test_sdpo_caps_the_ratio_freezes_the_teacher_and_ignores_padding():
    teacher = tensor([0.3, 0]).log().requires_grad_()
    inputs = sequence([0.6, 0.5], [0.1, 0.5], [0, 0], [True, False], ref_logprobs=teacher)
    output = loss_fn(inputs, alpha_sdpo=0.5, **NO_POLICY)
    output.loss.backward()
    assert output.metrics["sdpo"].item() == pytest.approx(math.log(2) * math.log(0.6) * 2)
    assert inputs.trainer_logprobs.grad.tolist() == pytest.approx([0.5 * math.log(2) * 2, 0])
    assert teacher.grad is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [({}, "no ref_logprobs"), ({"ref_logprobs": None}, "no ref_logprobs"), ({"ref_logprobs": tensor([0])}, "all 0")],
)
def test_sdpo_without_a_teacher_raises(fields, message):
    with pytest.raises(ValueError, match=message):
        loss_fn(sequence([0.5], [0.5], [1], **fields), alpha_sdpo=0.1)


def response(policy, reference, mask):
    return Response(tensor(policy).log().requires_grad_(), tensor(reference).log().requires_grad_(), torch.tensor(mask))


def test_dpo_is_the_bradley_terry_likelihood():
    chosen = response([0.5, 0.4, 0.9], [0.25, 0.2, 0.1], [True, True, False])
    rejected = response([0.1], [0.4], [True])
    pairs = [PreferencePair(chosen, rejected)]
    output = loss_fn(sequence([0.5], [0.5], [1]), beta_dpo=3, dpo_temperature=0.5, dpo_pairs=pairs)
    output.loss.backward()
    # The strengths are (policy / reference) ** 0.5 = 2 and 1/2, so the chosen answer wins 4 times in 5.
    assert output.loss.item() == pytest.approx(-1 - 3 * math.log(0.8))
    assert chosen.trainer_logprobs.grad.tolist() == pytest.approx([-3 * 0.5 * 0.2] * 2 + [0])
    assert rejected.trainer_logprobs.grad.tolist() == pytest.approx([3 * 0.5 * 0.2])
    assert chosen.ref_logprobs.grad is None


def test_dpo_costs_ln_2_a_pair_at_the_reference():
    pair = PreferencePair(response([0.3], [0.3], [True]), response([0.6], [0.6], [True]))
    output = loss_fn(sequence([0.5], [0.5], [1]), beta_dpo=7, dpo_pairs=[pair, pair])
    assert output.metrics["dpo"].item() == pytest.approx(2 * math.log(2))


def test_dpo_needs_pairs_and_a_temperature():
    inputs, answer = sequence([0.5], [0.5], [1]), response([0.3], [0.3], [True])
    with pytest.raises(ValueError, match="no dpo_pairs"):
        loss_fn(inputs, beta_dpo=0.1)
    with pytest.raises(ValueError, match="dpo_temperature must be above 0"):
        loss_fn(inputs, beta_dpo=0.1, dpo_temperature=0, dpo_pairs=[PreferencePair(answer, answer)])


@pytest.mark.slow
def test_the_documented_example_runs_with_torch_alone():
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/composer-loss.md").read_text())[1]
    blocked = "import sys; sys.modules.update(jaxtyping=None, beartype=None, parity_harness=None)\n"
    done = subprocess.run([sys.executable, "-c", blocked + example], capture_output=True, text=True)
    assert done.stdout.strip() == example.rpartition("# ")[2].strip(), done.stderr


@pytest.fixture
def real(prime_rl_clone):
    return lambda tag: run_loss_file(prime_rl_clone, tag)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_bit_for_bit_equal_to_the_real_default_loss(real, dtype):
    upstream = real("v0.8.0")
    others = {"dppo_mask_low": 0.07, "dppo_mask_high": 0.31, "adv_tau": 0.7, "kl_tau": 0.13}
    grid = itertools.product([0, 1, 7, 257, 4099], [{}, others], [True, False], [1, 1 / 37, 3.3])
    for seed, (length, options, with_weights, scale) in enumerate(grid):
        fields = random_sequence(seed, length, dtype) | ({} if with_weights else {"loss_weights": None})
        inputs = upstream.LossInputs(**fields)
        sides = loss_fn(inputs, **options), upstream.default_loss_fn(inputs, SimpleNamespace(**DEFAULTS | options))
        ours, theirs = (
            {"loss": side.loss, "gradient": gradient(side.loss * scale, inputs.trainer_logprobs), **side.metrics}
            for side in sides
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("tag", ["v0.6.0", "v0.8.0"])
def test_works_as_a_custom_loss_in_the_real_compute_loss(real, tag):
    upstream = real(tag)
    sequences = [random_sequence(seed, 9 + seed, torch.float32) for seed in range(3)]
    trainer, inference, advantages, mask, weights, _ = zip(*(fields.values() for fields in sequences), strict=True)

    def run(config):
        common = (trainer, inference, None, advantages, mask)
        if tag == "v0.6.0":
            loss, metrics = upstream.compute_loss(*common, upstream.setup_loss_fns(config), 23)
        else:
            loss, metrics = upstream.compute_loss(
                *common, weights, None, None, upstream.setup_rl_loss_fn(config), 23, 1, 1
            )
        return loss, torch.autograd.grad(loss, trainer), metrics

    custom = upstream.CustomLossConfig(import_path="composer_loss.loss_fn", kwargs={"kl_tau": 0.5})
    torch.testing.assert_close(run(custom), run(SimpleNamespace(**DEFAULTS | {"kl_tau": 0.5})), rtol=0, atol=0)
