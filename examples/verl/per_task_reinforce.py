"""REINFORCE++ on a batch of mixed tasks, as verl 0.9.1 would compute it on each task alone.

parity check --target verl:reinforce_plus_plus --per-task \
    --adapter examples/verl/per_task_reinforce.py:per_task_reinforce --upstream-path verl-0.9.1-py3-none-any.whl

verl passes an estimator no `task`. To train with this one, register it with `register_adv_est`, and add a line where
`compute_advantage` fills `adv_kwargs`, in verl/trainer/ppo/ray_trainer.py:

    adv_kwargs["task"] = data.non_tensor_batch["data_source"]
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int, Shaped
    from torch import Tensor

VARIANCE_EPSILON = 1e-8  # verl's, added under the square root


class AlgorithmConfig(Protocol):
    """The part of verl's algorithm config that the estimator reads."""

    gamma: float


@torch.no_grad()
def per_task_reinforce(
    token_level_rewards: Float[Tensor, "batch seq"],
    response_mask: Int[Tensor, "batch seq"],
    task: Shaped[np.ndarray, " batch"],
    config: AlgorithmConfig,
    **unused: object,
) -> tuple[Float[Tensor, "batch seq"], Float[Tensor, "batch seq"]]:
    """Return the advantages and the discounted returns, both 0 at masked tokens (arXiv:2501.03262).

    The returns are whitened over the active tokens of each task. Whitening the pool instead would rank the tasks
    against each other, and punish even the best answers to a task whose rewards are low.
    """
    active = response_mask.bool()
    returns = _discounted_returns(token_level_rewards, active, config.gamma)
    advantages = torch.zeros_like(returns)
    for label in np.unique(task):
        tokens = active & torch.as_tensor(task == label, device=active.device)[:, None]
        own = returns[tokens]
        if len(own) < 2:
            raise ValueError(f"whitening needs at least 2 active tokens, and task '{label}' has {len(own)}")
        advantages[tokens] = (own - own.mean()) / (own.var(correction=1) + VARIANCE_EPSILON).sqrt()
    return advantages, returns


def _discounted_returns(
    rewards: Float[Tensor, "batch seq"], active: Bool[Tensor, "batch seq"], gamma: float
) -> Float[Tensor, "batch seq"]:
    """Step over masked tokens, such as a tool's output: they add no reward and cost no discount."""
    returns = torch.zeros_like(rewards)
    ahead = rewards.new_zeros(len(rewards))
    for position in reversed(range(rewards.shape[1])):
        ahead = torch.where(active[:, position], rewards[:, position] + gamma * ahead, ahead)
        returns[:, position] = ahead
    return returns.masked_fill(~active, 0.0)
