"""prime-rl's default loss as a custom loss, and the same with one `detach` too many.

parity check --adapter examples/prime_rl/my_loss.py:loss_fn
parity check --adapter examples/prime_rl/my_loss.py:detached
"""

import torch
from prime_rl.trainer.rl.loss import LossInputs, LossOutputs


def loss_fn(
    inputs: LossInputs,
    dppo_mask_low: float = 0.2,
    dppo_mask_high: float = 0.2,
    adv_tau: float = 1.0,
    kl_tau: float = 1e-3,
) -> LossOutputs:
    drift = inputs.trainer_logprobs - inputs.inference_logprobs
    kept = _in_trust_region(inputs, dppo_mask_low, dppo_mask_high)
    return _summed(inputs, kl_tau * drift**2 - kept * (adv_tau * inputs.advantages) * drift.exp())


def detached(
    inputs: LossInputs,
    dppo_mask_low: float = 0.2,
    dppo_mask_high: float = 0.2,
    adv_tau: float = 1.0,
    kl_tau: float = 1e-3,
) -> LossOutputs:
    """Logs the same loss curve as `loss_fn`, and learns nothing from its rewards."""
    drift = inputs.trainer_logprobs - inputs.inference_logprobs
    kept = _in_trust_region(inputs, dppo_mask_low, dppo_mask_high)
    return _summed(inputs, kl_tau * drift**2 - kept * (adv_tau * inputs.advantages) * drift.detach().exp())


def _in_trust_region(inputs: LossInputs, low: float, high: float) -> torch.Tensor:
    moved = inputs.trainer_logprobs.exp() - inputs.inference_logprobs.exp()
    return torch.where(inputs.advantages > 0, moved <= high, moved >= -low)


def _summed(inputs: LossInputs, terms: torch.Tensor) -> LossOutputs:
    if inputs.loss_weights is not None:
        terms = terms * inputs.loss_weights
    return LossOutputs(loss=terms[inputs.loss_mask].sum(), metrics={})
