"""Dual-clip PPO, as verl 0.9.1 computes it under the name ``vanilla``.

parity check --target verl:vanilla --adapter examples/verl/ppo_loss.py:ppo_loss \
    --upstream-path verl-0.9.1-py3-none-any.whl
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

import torch

if TYPE_CHECKING:
    from jaxtyping import Bool, Float
    from torch import Tensor

LOG_RATIO_LIMIT = 20.0  # verl's bound, which keeps the ratio finite in float32


class ActorConfig(Protocol):
    """The part of verl's actor config that the loss reads."""

    clip_ratio: float
    clip_ratio_low: float | None
    clip_ratio_high: float | None
    clip_ratio_c: float
    global_batch_info: Mapping[str, int | None]


def ppo_loss(
    old_log_prob: Float[Tensor, "batch seq"],
    log_prob: Float[Tensor, "batch seq"],
    advantages: Float[Tensor, "batch seq"],
    response_mask: Bool[Tensor, "batch seq"],
    loss_agg_mode: str = "token-mean",
    config: ActorConfig | None = None,
    rollout_is_weights: Float[Tensor, "batch seq"] | None = None,
) -> tuple[Float[Tensor, ""], dict[str, float]]:
    """Return the loss and verl's three metrics.

    A token costs -A * r, for advantage A and probability ratio r. Where A >= 0, r is capped at 1 + clip_ratio_high.
    Where A < 0, it is held between 1 - clip_ratio_low and clip_ratio_c (the dual clip of arXiv:1912.09729).
    A token beyond its bound has no gradient.
    """
    if config is None:
        raise ValueError("ppo_loss needs the actor's config, which holds the clip ratios")
    if config.clip_ratio_c <= 1:
        raise ValueError(f"clip_ratio_c must be above 1, got {config.clip_ratio_c}")
    floor = 1 - (config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low)
    cap = 1 + (config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high)

    active = response_mask.bool()
    # Selected before the exponential, so that NaN on padding reaches neither the loss nor its gradient.
    log_ratio = torch.where(active, log_prob - old_log_prob, 0.0).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    ratio = log_ratio.exp()
    rewarded, punished = advantages > 0, advantages < 0
    costs = -advantages * torch.where(punished, ratio.clamp(floor, config.clip_ratio_c), ratio.clamp(max=cap))
    if rollout_is_weights is not None:
        costs = costs * rollout_is_weights

    metrics = {
        "actor/pg_clipfrac": _mean((rewarded & (ratio > cap)) | (punished & (ratio < floor)), active),
        "actor/ppo_kl": _mean(-log_ratio.detach(), active),
        "actor/pg_clipfrac_lower": _mean(punished & (ratio > config.clip_ratio_c), active),
    }
    return _aggregate(costs, active, loss_agg_mode, config.global_batch_info), metrics


def _aggregate(
    costs: Float[Tensor, "batch seq"],
    active: Bool[Tensor, "batch seq"],
    mode: str,
    global_batch: Mapping[str, int | None],
) -> Float[Tensor, ""]:
    """Reduce to this rank's share of the loss. A batch with no active token gives 0, where verl's means give NaN."""
    row_costs = torch.where(active, costs, 0.0).sum(-1)
    lengths = active.sum(-1)
    tokens = global_batch.get("batch_num_tokens") or lengths.sum().clamp(min=1)
    rows = global_batch.get("global_batch_size") or lengths.count_nonzero().clamp(min=1)
    match mode:
        case "token-sum":
            loss = row_costs.sum()
        case "token-mean":
            loss = row_costs.sum() / tokens
        case "seq-mean-token-sum":
            loss = row_costs.sum() / rows
        case "seq-mean-token-mean":
            loss = (row_costs / lengths.clamp(min=1)).sum() / rows
        case "seq-mean-token-sum-norm":
            loss = row_costs.sum() / rows / (global_batch.get("loss_scale_factor") or active.shape[-1])
        case _:
            raise ValueError(f"loss_agg_mode must be one of verl's five modes, such as 'token-mean', got {mode!r}")
    # Data-parallel training averages the ranks' gradients; this factor turns that average into a sum.
    return loss * (global_batch.get("dp_size") or 1)


def _mean(values: Float[Tensor, "batch seq"] | Bool[Tensor, "batch seq"], active: Bool[Tensor, "batch seq"]) -> float:
    return float(values[active].sum() / active.sum().clamp(min=1))
