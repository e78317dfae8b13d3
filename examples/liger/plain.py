"""GRPO from hidden states, written plainly: the reference for Liger's fused version.

parity check --adapter liger_kernel.chunked_loss:LigerFusedLinearGRPOLoss --reference examples/liger/plain.py:grpo_loss
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int
    from torch import Tensor


def grpo_loss(
    hidden_states: Float[Tensor, "batch seq hidden"],
    lm_head: Float[Tensor, "vocab hidden"],
    token_ids: Int[Tensor, "batch seq"],
    mask: Bool[Tensor, "batch seq"],
    advantages: Float[Tensor, " batch"],
    old_logprobs: Float[Tensor, "batch seq"],
    ref_logprobs: Float[Tensor, "batch seq"],
    beta: float = 0.04,
    epsilon_low: float = 0.2,
    epsilon_high: float = 0.2,
    temperature: float = 1.0,
) -> Float[Tensor, ""]:
    """Return the clipped objective plus `beta` times the k3 estimate of the KL, averaged over the active tokens."""
    logits = hidden_states @ lm_head.T / temperature
    logprobs = logits.log_softmax(-1).gather(-1, token_ids[..., None]).squeeze(-1)
    ratio = (logprobs - old_logprobs).exp()
    clipped = ratio.clamp(1 - epsilon_low, 1 + epsilon_high)
    gain = torch.minimum(ratio * advantages[:, None], clipped * advantages[:, None])
    drift = ref_logprobs - logprobs
    kl = drift.exp() - drift - 1
    return ((beta * kl - gain) * mask).sum() / mask.sum().clamp(min=1)
