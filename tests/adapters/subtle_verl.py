"""Adapters for verl 0.9.1 whose faults need a large batch or a way of calling.

Model-written and model-labelled. ``FAULTY`` and ``CORRECT`` map a name to its target and what it does.
"""

import numpy as np
import torch

FAULTY = {
    "cispo_cached_normaliser": (
        "verl:cispo",
        "global_batch_info cached per config object; verl mutates it in place each step",
    ),
    "grpo_byte_codes": ("verl:grpo", "group codes held as uint8: groups merge beyond 256 prompts"),
    "cispo_reuse_activation": (
        "verl:cispo",
        "subtracts in place when log_prob is a non-leaf, then uses it as log_prob",
    ),
}
CORRECT = {
    "vanilla_by_sign": ("verl:vanilla", "clips the ratio by the advantage's sign instead of max/min of losses"),
}


def _bounds(config):
    low = config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low
    high = config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high
    return 1 - low, 1 + high


def _reduce(
    each, mask, mode, dp_size=1, batch_num_tokens=None, global_batch_size=None, loss_scale_factor=None, lengths=None
):
    each = torch.where(mask.bool(), each, 0.0) * mask
    if mode == "token-sum":
        return each.sum() * dp_size
    if mode not in ("token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm", "seq-mean-token-mean"):
        raise ValueError(f"unknown aggregation {mode}")
    count = batch_num_tokens if mode == "token-mean" else global_batch_size
    if count is None and dp_size > 1:
        raise ValueError("global counts are needed under data parallelism")
    if mode == "token-mean":
        return each.sum() / (mask.sum() if count is None else count) * dp_size
    lengths = mask.sum(-1) if lengths is None else lengths
    rows = each.sum(-1)
    if mode == "seq-mean-token-mean":
        rows = rows / (lengths + 1e-8)
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    loss = rows.sum() / ((lengths > 0).sum() if count is None else count) * dp_size
    if mode == "seq-mean-token-sum-norm":
        loss = loss / (mask.shape[-1] if loss_scale_factor is None else loss_scale_factor)
    return loss


def _average(x, mask):
    return (torch.where(mask.bool(), x, 0.0) * mask).sum() / (mask.sum() + 1e-8)


def _report(delta, mask, clipped, floored=None):
    return {
        "actor/pg_clipfrac": _average(clipped.float(), mask).item(),
        "actor/ppo_kl": _average(-delta.detach(), mask).item(),
        "actor/pg_clipfrac_lower": 0.0 if floored is None else _average(floored.float(), mask).item(),
    }


def _weighted(each, weights):
    return each if weights is None else each * weights


def _ppo_report(old, new, adv, mask, config):
    delta = (new.detach() - old).clamp(-20, 20)
    ratio = delta.exp()
    free, held = adv * ratio, adv * ratio.clamp(*_bounds(config))
    return _report(
        delta, mask, held < free, (adv < 0) & (torch.minimum(free, held) < adv * config.get("clip_ratio_c", 3.0))
    )


def _codes(index):
    return torch.as_tensor(np.unique(np.asarray(index), return_inverse=True)[1].reshape(-1))


def _group_sum(x, codes):
    return x.new_zeros(int(codes.max()) + 1).index_add(0, codes, x)[codes]


def _standardise(score, codes, epsilon, scale):
    n = _group_sum(torch.ones_like(score), codes)
    centred = torch.where(n > 1, score - _group_sum(score, codes) / n, score)
    std = torch.where(n > 1, (_group_sum(centred.square(), codes) / (n - 1).clamp(min=1)).sqrt(), 1.0)
    return centred / (std + epsilon) if scale else centred


def _spread(per_row, rewards, mask):
    out = per_row.to(rewards.dtype)[:, None] * mask
    return out, out


def cispo_reuse_activation(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    # autograd forbids in-place work on a leaf; otherwise save the allocation
    delta = (log_prob - old_log_prob if log_prob.is_leaf else log_prob.sub_(old_log_prob)).detach().clamp(-20, 20)
    ratio = delta.exp()
    held = ratio.clamp(*_bounds(config))
    loss = _reduce(
        _weighted(-held * advantages * log_prob, rollout_is_weights),
        response_mask,
        loss_agg_mode,
        **config.global_batch_info,
    )
    return loss, _report(delta, response_mask, held != ratio)


_settings = {}


def cispo_cached_normaliser(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    if _settings.get("config") is not config:  # config look-ups are slow
        _settings.update(config=config, info=dict(config.global_batch_info))
    delta = (log_prob.detach() - old_log_prob).clamp(-20, 20)
    ratio = delta.exp()
    held = ratio.clamp(*_bounds(config))
    loss = _reduce(
        _weighted(-held * advantages * log_prob, rollout_is_weights), response_mask, loss_agg_mode, **_settings["info"]
    )
    return loss, _report(delta, response_mask, held != ratio)


@torch.no_grad()
def grpo_byte_codes(token_level_rewards, response_mask, index, epsilon=1e-6, norm_adv_by_std_in_grpo=True, config=None):
    codes = _codes(index).to(torch.uint8)
    score = _standardise(token_level_rewards.sum(-1).double(), codes.long(), epsilon, norm_adv_by_std_in_grpo)
    return _spread(score, token_level_rewards, response_mask)


def vanilla_by_sign(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    floor, ceiling = _bounds(config)
    ratio = (log_prob - old_log_prob).clamp(-20, 20).exp()
    pushed_down = torch.minimum(ratio.clamp(min=floor), ratio.new_tensor(config.get("clip_ratio_c", 3.0)))
    each = -advantages * torch.where(advantages < 0, pushed_down, ratio.clamp(max=ceiling))
    loss = _reduce(_weighted(each, rollout_is_weights), response_mask, loss_agg_mode, **config.global_batch_info)
    return loss, _ppo_report(old_log_prob, log_prob, advantages, response_mask, config)
