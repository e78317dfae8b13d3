"""The composed loss, and the policy channel that is always on."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from composer_loss.dpo import dpo_loss
from composer_loss.records import LossOutput, weighted
from composer_loss.sdpo import sdpo_loss

if TYPE_CHECKING:
    from collections.abc import Sequence

    from composer_loss.dpo import PreferencePair
    from composer_loss.records import Inputs


def loss_fn(
    inputs: Inputs,
    *,
    dppo_mask_low: float = 0.2,
    dppo_mask_high: float = 0.2,
    adv_tau: float = 1.0,
    kl_tau: float = 1e-3,
    alpha_sdpo: float = 0.0,
    beta_dpo: float = 0.0,
    dpo_temperature: float = 0.1,
    dpo_pairs: Sequence[PreferencePair] = (),
) -> LossOutput:
    """Return `policy + alpha_sdpo * sdpo + beta_dpo * dpo` for one sequence.

    A channel whose weight is 0 is not evaluated, so by default this is prime-rl's default loss, bit for bit.
    """
    _refuse_negative(
        dppo_mask_low=dppo_mask_low,
        dppo_mask_high=dppo_mask_high,
        adv_tau=adv_tau,
        kl_tau=kl_tau,
        alpha_sdpo=alpha_sdpo,
        beta_dpo=beta_dpo,
    )
    policy = _policy_loss(inputs, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)
    loss, metrics = policy.loss, policy.metrics
    if alpha_sdpo:
        sdpo = sdpo_loss(inputs)
        loss, metrics = loss + alpha_sdpo * sdpo, {**metrics, "sdpo": sdpo.detach()}
    if beta_dpo:
        dpo = dpo_loss(dpo_pairs, dpo_temperature)
        loss, metrics = loss + beta_dpo * dpo, {**metrics, "dpo": dpo.detach()}
    return LossOutput(loss, metrics)


def _policy_loss(inputs: Inputs, low: float, high: float, adv_tau: float, kl_tau: float) -> LossOutput:
    """Sum `kl_tau * d^2 - adv_tau * A * exp(d)` over the mask, where d = trainer - inference logprob.

    A token loses the second term, and keeps the first, once its probability has moved past the trust region in the
    direction that its advantage A pushes (DPPO, arXiv:2602.04879).
    """
    mask, advantage = inputs.loss_mask, inputs.advantages
    drift = inputs.trainer_logprobs - inputs.inference_logprobs
    ratio = drift.exp()
    moved = inputs.trainer_logprobs.detach().exp() - inputs.inference_logprobs.exp()
    rewarded = advantage > 0
    rose = rewarded & (moved > high)
    fell = ~rewarded & (moved < -low)
    dropped = mask & (rose | fell)
    kept = mask & ~dropped

    # This grouping rounds as upstream's does, in every dtype.
    terms = kl_tau * (mask * drift**2) - (kept * (adv_tau * advantage)) * ratio
    loss = weighted(terms, inputs).sum()

    with torch.no_grad():
        k3 = ratio - drift - 1
        drops, high_drops, low_drops = (tokens.sum() for tokens in (dropped, dropped & rose, dropped & (advantage < 0)))
        # A mean over no token is 0.
        of_mask, of_dropped, of_kept = (count.clamp(min=1) for count in (mask.sum(), drops, kept.sum()))
        metrics = {
            "masked_mismatch_kl": k3[dropped].sum() / of_dropped,
            "unmasked_mismatch_kl": k3[kept].sum() / of_kept,
            "is_masked": drops / of_mask,
            "is_masked_low": low_drops / of_mask,
            "is_masked_high": high_drops / of_mask,
            "masked_advantage_positive": high_drops / of_dropped,
            "masked_advantage_negative": low_drops / of_dropped,
        }
    return LossOutput(loss, metrics)


def _refuse_negative(**options: float) -> None:
    """prime-rl validates its own loss's options, but hands a custom loss its `kwargs` as they were typed."""
    for name, value in options.items():
        if not value >= 0:
            raise ValueError(f"{name} must be 0 or more, not {value!r}.")
