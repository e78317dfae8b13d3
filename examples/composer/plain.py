"""The bundled loss's two extra channels, written plainly from their papers.

parity check --adapter composer_loss.sdpo:sdpo_loss --reference examples/composer/plain.py:sdpo
parity check --adapter composer_loss.dpo:dpo_loss --reference examples/composer/plain.py:dpo
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from jaxtyping import Bool, Float
    from torch import Tensor


def sdpo(
    logprobs: Float[Tensor, " seq"],
    old_logprobs: Float[Tensor, " seq"],
    teacher_logprobs: Float[Tensor, " seq"],
    mask: Bool[Tensor, " seq"],
    weights: Float[Tensor, " seq"] | None = None,
) -> Float[Tensor, ""]:
    """Return the surrogate whose gradient is that of KL(student || teacher), with the ratio capped at 2."""
    ratio = (logprobs - old_logprobs).clamp(-20, 20).exp().clamp(max=2)
    terms = ((logprobs - teacher_logprobs) * ratio).detach() * logprobs * mask
    return terms.sum() if weights is None else (terms * weights).sum()


def dpo(
    chosen_logprobs: Float[Tensor, "pair seq"],
    chosen_ref_logprobs: Float[Tensor, "pair seq"],
    chosen_mask: Bool[Tensor, "pair seq"],
    rejected_logprobs: Float[Tensor, "pair seq"],
    rejected_ref_logprobs: Float[Tensor, "pair seq"],
    rejected_mask: Bool[Tensor, "pair seq"],
    temperature: float = 0.1,
) -> Float[Tensor, ""]:
    """Return the sum over the pairs of -log sigmoid(temperature * the margin between their log-ratios)."""
    chosen = ((chosen_logprobs - chosen_ref_logprobs) * chosen_mask).sum(-1)
    rejected = ((rejected_logprobs - rejected_ref_logprobs) * rejected_mask).sum(-1)
    return -torch.nn.functional.logsigmoid(temperature * (chosen - rejected)).sum()
