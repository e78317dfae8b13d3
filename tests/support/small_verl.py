"""A repository with verl's layout and registries, and a few small functions of our own."""

from pathlib import Path

from support.upstreams import Upstream

ALGOS = "verl/trainer/ppo/core_algos.py"
_CONFIG = """
from dataclasses import dataclass, field

@dataclass
class ActorConfig:
    clip_ratio_low: float = 0.2
    clip_ratio_high: float = 0.2
    clip_ratio_c: float = 3.0
    loss_agg_mode: str = "token-mean"
"""
_ALGOS = """
from enum import Enum

import torch


class AdvantageEstimator(str, Enum):
    CENTRED = "centred"


def register_policy_loss(name):
    return lambda function: function


def register_adv_est(name: str | AdvantageEstimator):
    return lambda function: function


def agg_loss(loss_mat, loss_mask, loss_agg_mode):
    sums, counts = (loss_mat * loss_mask).sum(-1), loss_mask.sum(-1)
    if loss_agg_mode == "token-mean":
        return sums.sum() / counts.sum().clamp(min=1)
    if loss_agg_mode == "seq-mean-token-mean":
        return (sums / counts.clamp(min=1)).sum() / max(len(sums), 1)
    if loss_agg_mode == "seq-mean-token-sum":
        return sums.sum() / max(len(sums), 1)
    raise ValueError(loss_agg_mode)


@register_policy_loss("vanilla")
def compute_policy_loss_vanilla(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config):
    ratio = (log_prob - old_log_prob).clamp(-20, 20).exp()
    bounded = ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)
    losses = torch.maximum(-advantages * ratio, -advantages * bounded)
    losses = torch.where(advantages < 0, -advantages * bounded.maximum(ratio.clamp(max=config.clip_ratio_c)), losses)
    return agg_loss(losses, response_mask, loss_agg_mode), {}


@register_policy_loss("cispo")
def compute_policy_loss_cispo(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config):
    ratio = (log_prob - old_log_prob).exp().detach()
    weight = ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)
    return agg_loss(-weight * advantages * log_prob, response_mask, loss_agg_mode), {}


@register_adv_est(AdvantageEstimator.CENTRED)
def compute_centred_advantage(token_level_rewards, response_mask):
    scores = token_level_rewards.sum(-1, keepdim=True)
    advantages = (scores - scores.mean()) * response_mask
    return advantages, advantages


def kl_penalty(logprob, ref_logprob):
    return logprob - ref_logprob
"""


def small_verl(path):
    """Make the repository, with one commit, tagged v1."""
    upstream = Upstream(Path(path))
    upstream.write("README.md", "A trainer.\n")
    upstream.write("verl/__init__.py", "")
    upstream.write("verl/workers/config/__init__.py", _CONFIG)
    upstream.write("verl/trainer/main.py", "".join(f"STEP_{number} = {number}\n" for number in range(20)))
    upstream.write(ALGOS, _ALGOS)
    upstream.commit("Begin")
    upstream.tag("v1")
    return upstream
