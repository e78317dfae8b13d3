"""Rewrites of the policy losses and advantage estimators of verl 0.9.1, written without sight of this project.

Model-written and model-labelled. ``FAULTY`` and ``CORRECT`` map a name to its target and what it does.
"""

import math
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F

FAULTY = {
    "ppo_cached_scale": ("verl:vanilla", "the normaliser is cached per config, whose batch info changes each step"),
    "ppo_single_clamp": ("verl:vanilla", "the dual clip is applied after the rollout weight is folded into the ratio"),
    "ppo_trimmed": ("verl:vanilla", "trims trailing padding, changing the default horizon of the -norm mode"),
    "ppo_fresh_batch": ("verl:vanilla", "an exactly on-policy batch takes a shortcut that omits the rollout weights"),
    "gspo_row_level": ("verl:gspo", "uses a row's mean advantage, wrong for per-token advantages"),
    "gspo_span_length": ("verl:gspo", "the length in the ratio counts tool tokens between turns"),
    "cispo_one_sided": ("verl:cispo", "the lower clip is skipped when clip_ratio_low is 0.5 or more"),
    "gpg_row_blocks": ("verl:loss/gpg", "above 64 rows, a partial last block overlaps and counts rows twice"),
    "gmpo_live_rows": ("verl:geo_mean", "fully masked rows are left out of the batch mean"),
    "gmpo_weight_floor": ("verl:geo_mean", "rollout weights are floored at 1e-3 before the geometric mean"),
    "grpo_moments": ("verl:grpo", "float32 E[x^2]-E[x]^2 cancels when a group's rewards are close together"),
    "grpo_masked_score": ("verl:grpo", "rewards that sit on masked tokens are ignored"),
    "rloo_reshaped": ("verl:rloo", "assumes equal group sizes whenever the batch divides by the group count"),
    "opo_short_counts": ("verl:opo", "a group's token total is kept in int16 and wraps past 32767"),
    "gae_blocked": ("verl:gae", "the carry is reset by a 128-token block that is entirely tool output"),
    "rpp_discount_table": ("verl:reinforce_plus_plus", "dividing by gamma^t breaks once it underflows its floor"),
}
CORRECT = {
    "ppo_log_bounds": ("verl:vanilla", "one sign-dependent clamp in log space"),
    "ppo_linearised": ("verl:vanilla", "detached value plus a closed-form slope, in float64"),
    "gspo_bounded": ("verl:gspo", "sequence ratio capped or floored by the advantage's sign"),
    "cispo_coefficients": ("verl:cispo", "one detached coefficient matrix contracted with the logprobs"),
    "gpg_row_loop": ("verl:loss/gpg", "row by row over gathered tokens"),
    "gmpo_one_sided": ("verl:geo_mean", "one-sided clamps and a single exponent in float64"),
    "grpo_pairwise": ("verl:grpo", "mean and variance from pairwise differences in float64"),
    "grpo_welford": ("verl:grpo", "Welford's streaming moments in Python floats"),
    "rloo_matrix": ("verl:rloo", "baseline from a peer matrix with an empty diagonal"),
    "opo_bincount": ("verl:opo", "weighted bincounts in numpy"),
    "gae_doubling": ("verl:gae", "log-depth scans of affine maps"),
    "rpp_compacted": ("verl:reinforce_plus_plus", "discounts each row's gathered action tokens in Python floats"),
}


def _bounds(config):
    pair = (config.clip_ratio_low, config.clip_ratio_high)
    return tuple(config.clip_ratio if x is None else x for x in pair)


def _shares(mask, mode, info):
    """Each token's float64 share of the aggregated loss."""
    m = mask.double()
    dp = info.get("dp_size", 1)
    lengths = m.sum(1, keepdim=True)

    def denominator(key, local):
        if info.get(key) is not None:
            return info[key]
        if dp > 1:
            raise ValueError(f"{key} must be given with more than one rank")
        return local

    if mode == "token-sum":
        return m * dp
    if mode == "token-mean":
        return m * dp / denominator("batch_num_tokens", m.sum())
    m = m * dp / denominator("global_batch_size", lengths.count_nonzero())
    if mode == "seq-mean-token-sum":
        return m
    if mode == "seq-mean-token-mean":
        return m / lengths.clamp(min=1)
    if mode == "seq-mean-token-sum-norm":
        scale = info.get("loss_scale_factor")
        return m / (mask.shape[1] if scale is None else scale)
    raise ValueError(f"unknown aggregation {mode}")


def _reduce(per, mask, mode, config, weights=None):
    if weights is not None:
        per = per * weights
    return (per.masked_fill(mask == 0, 0) * _shares(mask, mode, config.global_batch_info)).sum().to(per.dtype)


def _stats(old, new, mask):
    return {"actor/ppo_kl": float(((old - new.detach()) * mask).sum() / mask.sum().clamp(min=1))}


def _pessimistic(ratio, adv, config, cap=None):
    low, high = _bounds(config)
    return torch.where(adv < 0, ratio.clamp(min=1 - low, max=cap), ratio.clamp(max=1 + high))


def _ppo(old, new, adv, config):
    return -adv * _pessimistic((new - old).clamp(-20, 20).exp(), adv, config, config.get("clip_ratio_c", 3.0))


def _row_mean(x, mask):
    return (x * mask).sum(1) / mask.sum(1).clamp(min=1)


def _sequence_ratio(new, row_log_ratio):
    return (row_log_ratio.detach()[:, None] + (new - new.detach())).clamp(max=10).exp()


def _gmpo_log_ratio(old, new, adv, mask, config):
    low, high = _bounds(config)
    d = new - old
    return _row_mean(torch.where(adv > 0, d.clamp(max=high), d.clamp(min=-low)) * (adv != 0), mask)


def _groups(index, device):
    seen = {}
    ids = torch.tensor([seen.setdefault(u, len(seen)) for u in index], device=device)
    return ids, torch.bincount(ids)


def _group_sum(x, ids):
    return torch.zeros_like(x).index_add(0, ids, x)[ids]


def _spread(row_values, mask, like):
    out = row_values.to(like)[:, None] * mask
    return out, out


def _whiten(x, mask):
    live = x[mask.bool()].double()
    if len(live) < 2:
        raise ValueError("whitening needs two tokens or more")
    return ((x.double() - live.mean()) / (live.var() + 1e-8).sqrt()).to(x.dtype)


def ppo_cached_scale(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    per = _ppo(old_log_prob, log_prob, advantages, config)
    info = config.global_batch_info
    if loss_agg_mode != "token-mean" or info.get("batch_num_tokens") is None:
        loss = _reduce(per, response_mask, loss_agg_mode, config, rollout_is_weights)
        return loss, _stats(old_log_prob, log_prob, response_mask)
    if _SCALE.get("config") is not config:
        _SCALE.update(config=config, value=info.get("dp_size", 1) / info["batch_num_tokens"])
    if rollout_is_weights is not None:
        per = per * rollout_is_weights
    return (per * response_mask).sum() * _SCALE["value"], _stats(old_log_prob, log_prob, response_mask)


_SCALE = {}


def ppo_single_clamp(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    ratio = _pessimistic((log_prob - old_log_prob).clamp(-20, 20).exp(), advantages, config)
    if rollout_is_weights is not None:
        ratio = ratio * rollout_is_weights
    ratio = torch.where(advantages < 0, ratio.clamp(max=config.get("clip_ratio_c", 3.0)), ratio)
    loss = _reduce(-advantages * ratio, response_mask, loss_agg_mode, config)
    return loss, _stats(old_log_prob, log_prob, response_mask)


def ppo_trimmed(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    used = response_mask.bool().any(0).nonzero()
    end = int(used[-1]) + 1 if len(used) else 1
    old, new, adv, mask = (x[:, :end] for x in (old_log_prob, log_prob, advantages, response_mask))
    weights = None if rollout_is_weights is None else rollout_is_weights[:, :end]
    return _reduce(_ppo(old, new, adv, config), mask, loss_agg_mode, config, weights), _stats(old, new, mask)


def ppo_fresh_batch(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    if torch.equal(log_prob * response_mask, old_log_prob * response_mask):
        per = -advantages * (1 + (log_prob - log_prob.detach()))
        return _reduce(per, response_mask, loss_agg_mode, config), {"actor/ppo_kl": 0.0}
    per = _ppo(old_log_prob, log_prob, advantages, config)
    loss = _reduce(per, response_mask, loss_agg_mode, config, rollout_is_weights)
    return loss, _stats(old_log_prob, log_prob, response_mask)


def gspo_row_level(
    old_log_prob,
    log_prob,
    advantages,
    response_mask,
    loss_agg_mode="seq-mean-token-mean",
    config=None,
    rollout_is_weights=None,
):
    ratio = _sequence_ratio(log_prob, _row_mean(log_prob - old_log_prob, response_mask))
    adv = _row_mean(advantages, response_mask)[:, None]
    per = -adv * _pessimistic(ratio, adv, config)
    loss = _reduce(per, response_mask, loss_agg_mode, config, rollout_is_weights)
    return loss, _stats(old_log_prob, log_prob, response_mask)


def gspo_span_length(
    old_log_prob,
    log_prob,
    advantages,
    response_mask,
    loss_agg_mode="seq-mean-token-mean",
    config=None,
    rollout_is_weights=None,
):
    m = response_mask.long()
    span = (m.cummax(1).values * m.flip(1).cummax(1).values.flip(1)).sum(1).clamp(min=1)
    ratio = _sequence_ratio(log_prob, ((log_prob - old_log_prob) * m).sum(1) / span)
    per = -advantages * _pessimistic(ratio, advantages, config)
    loss = _reduce(per, response_mask, loss_agg_mode, config, rollout_is_weights)
    return loss, _stats(old_log_prob, log_prob, response_mask)


def cispo_one_sided(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    low, high = _bounds(config)
    ratio = (log_prob.detach() - old_log_prob).clamp(-20, 20).exp().clamp(max=1 + high)
    if low < 0.5:  # a wide lower range is how recipes ask for no lower clip
        ratio = ratio.clamp(min=1 - low)
    per = -ratio * advantages * log_prob
    loss = _reduce(per, response_mask, loss_agg_mode, config, rollout_is_weights)
    return loss, _stats(old_log_prob, log_prob, response_mask)


def gpg_row_blocks(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    coef = advantages * _shares(response_mask, loss_agg_mode, config.global_batch_info)
    if rollout_is_weights is not None:
        coef = coef * rollout_is_weights
    rows = len(log_prob)
    size = min(64, rows)
    total = 0.0
    for start in range(0, rows, size):
        start = min(start, rows - size)  # keep the block shape static
        total = total - (coef.narrow(0, start, size) * log_prob.narrow(0, start, size)).sum()
    return total.to(log_prob.dtype), {}


def gmpo_live_rows(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    exponent = _gmpo_log_ratio(old_log_prob, log_prob, advantages, response_mask, config)
    if rollout_is_weights is not None:
        exponent = exponent + _row_mean((rollout_is_weights + 1e-10).log(), response_mask)
    rows = -_row_mean(advantages, response_mask) * exponent.exp()
    return rows.sum() / response_mask.bool().any(1).sum().clamp(min=1), _stats(old_log_prob, log_prob, response_mask)


def gmpo_weight_floor(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    exponent = _gmpo_log_ratio(old_log_prob, log_prob, advantages, response_mask, config)
    if rollout_is_weights is not None:
        exponent = exponent + _row_mean(rollout_is_weights.clamp(min=1e-3).log(), response_mask)
    rows = -_row_mean(advantages, response_mask) * exponent.exp()
    return rows.mean(), _stats(old_log_prob, log_prob, response_mask)


@torch.no_grad()
def grpo_moments(token_level_rewards, response_mask, index, epsilon=1e-6, norm_adv_by_std_in_grpo=True, config=None):
    score = token_level_rewards.sum(1)
    ids, sizes = _groups(index, score.device)
    n = sizes[ids]
    mean = _group_sum(score, ids) / n
    var = (_group_sum(score * score, ids) / n - mean * mean).clamp(min=0) * n / (n - 1).clamp(min=1)
    adv = score - mean * (n > 1)
    if norm_adv_by_std_in_grpo:
        adv = adv / (torch.where(n > 1, var.sqrt(), 1.0) + epsilon)
    return _spread(adv, response_mask, score)


@torch.no_grad()
def grpo_masked_score(
    token_level_rewards, response_mask, index, epsilon=1e-6, norm_adv_by_std_in_grpo=True, config=None
):
    score = (token_level_rewards * response_mask).sum(1).double()
    ids, sizes = _groups(index, score.device)
    n = sizes[ids]
    adv = score - _group_sum(score, ids) / n * (n > 1)
    if norm_adv_by_std_in_grpo:
        std = (_group_sum(adv * adv, ids) / (n - 1).clamp(min=1)).sqrt()
        adv = adv / (torch.where(n > 1, std, 1.0) + epsilon)
    return _spread(adv, response_mask, token_level_rewards)


@torch.no_grad()
def rloo_reshaped(token_level_rewards, response_mask, index, epsilon=1e-6, config=None, **kwargs):
    score = token_level_rewards.sum(1)
    ids, sizes = _groups(index, score.device)
    if len(score) % len(sizes):
        adv = score - (_group_sum(score, ids) - score) / (sizes[ids] - 1).clamp(min=1)
    else:
        order = ids.argsort(stable=True)
        table = score[order].view(len(sizes), -1)
        table = table - (table.sum(1, keepdim=True) - table) / max(table.shape[1] - 1, 1)
        adv = table.flatten()[order.argsort()]
    return _spread(adv, response_mask, score)


@torch.no_grad()
def opo_short_counts(token_level_rewards, response_mask, index, epsilon=1e-6, config=None, **kwargs):
    score = token_level_rewards.sum(1)
    ids, sizes = _groups(index, score.device)
    length = response_mask.sum(1).to(torch.int16)
    baseline = _group_sum(length * score, ids) / _group_sum(length, ids)
    return _spread(score - torch.where(sizes[ids] > 1, baseline, 0.0), response_mask, score)


@torch.no_grad()
def gae_blocked(token_level_rewards, values, response_mask, gamma, lam):
    live = response_mask.bool()
    raw = torch.zeros_like(values)
    ahead, trace = values.new_zeros(len(values)), values.new_zeros(len(values))
    for start in reversed(range(0, values.shape[1], 128)):
        active = live[:, start : start + 128].any(1)  # rows with only padding here start afresh
        ahead, trace = ahead * active, trace * active
        for t in reversed(range(start, min(start + 128, values.shape[1]))):
            step = token_level_rewards[:, t] - values[:, t] + gamma * (ahead + lam * trace)
            trace = torch.where(live[:, t], step, trace)
            ahead = torch.where(live[:, t], values[:, t], ahead)
            raw[:, t] = trace
    return _whiten(raw, live), raw + values


@torch.no_grad()
def rpp_discount_table(token_level_rewards, response_mask, config=None, **kwargs):
    m = response_mask.to(token_level_rewards.dtype)
    discount = (config.gamma ** (m.cumsum(1) - m)).clamp(min=1e-12)
    returns = (token_level_rewards * m * discount).flip(1).cumsum(1).flip(1) / discount * m
    return _whiten(returns, m) * m, returns


def ppo_log_bounds(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    low, high = _bounds(config)
    d = log_prob - old_log_prob
    floor = max(math.log(1 - low), -20.0) if low < 1 else -20.0
    down = d.clamp(floor, min(math.log(config.get("clip_ratio_c", 3.0)), 20.0))
    up = d.clamp(-20.0, min(math.log1p(high), 20.0))
    per = -advantages * torch.where(advantages < 0, down, up).exp()
    loss = _reduce(per, response_mask, loss_agg_mode, config, rollout_is_weights)
    return loss, _stats(old_log_prob, log_prob, response_mask)


def ppo_linearised(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    d = log_prob.detach().double() - old_log_prob.double()
    ratio = d.clamp(-20, 20).exp()
    held = _pessimistic(ratio, advantages, config, config.get("clip_ratio_c", 3.0))
    slope = ratio * ((held == ratio) & (d.abs() <= 20))
    per = -advantages * (held + slope * (log_prob - log_prob.detach()))
    loss = _reduce(per, response_mask, loss_agg_mode, config, rollout_is_weights)
    return loss.to((log_prob[:0] * advantages[:0]).dtype), _stats(old_log_prob, log_prob, response_mask)


def gspo_bounded(
    old_log_prob,
    log_prob,
    advantages,
    response_mask,
    loss_agg_mode="seq-mean-token-mean",
    config=None,
    rollout_is_weights=None,
):
    ratio = _sequence_ratio(log_prob, _row_mean(log_prob - old_log_prob, response_mask))
    low, high = _bounds(config)
    per = (-advantages).relu() * ratio.clamp(min=1 - low) - advantages.relu() * ratio.clamp(max=1 + high)
    loss = _reduce(per, response_mask, loss_agg_mode, config, rollout_is_weights)
    return loss, _stats(old_log_prob, log_prob, response_mask)


def cispo_coefficients(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    low, high = _bounds(config)
    with torch.no_grad():
        ratio = (log_prob.double() - old_log_prob).clamp(-20, 20).exp()
        three = torch.stack([torch.full_like(ratio, 1 - low), ratio, torch.full_like(ratio, 1 + high)])
        coef = three.median(0).values * advantages * _shares(response_mask, loss_agg_mode, config.global_batch_info)
        if rollout_is_weights is not None:
            coef = coef * rollout_is_weights
    loss = -torch.einsum("bt,bt->", coef, log_prob.double())
    return loss.to((log_prob[:0] * advantages[:0]).dtype), _stats(old_log_prob, log_prob, response_mask)


def gpg_row_loop(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    coef = advantages * _shares(response_mask, loss_agg_mode, config.global_batch_info)
    if rollout_is_weights is not None:
        coef = coef * rollout_is_weights
    total = sum(c[m] @ x[m].double() for c, x, m in zip(coef, log_prob, response_mask.bool(), strict=False))
    return (-total).to((log_prob[:0] * advantages[:0]).dtype), {}


def gmpo_one_sided(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None, rollout_is_weights=None
):
    adv = advantages.double()
    exponent = _gmpo_log_ratio(old_log_prob.double(), log_prob.double(), adv, response_mask, config)
    if rollout_is_weights is not None:
        exponent = exponent + _row_mean((rollout_is_weights.double() + 1e-10).log(), response_mask)
    loss = -(_row_mean(adv, response_mask) @ exponent.exp()) / len(adv)
    return loss.to((log_prob[:0] * advantages[:0]).dtype), _stats(old_log_prob, log_prob, response_mask)


@torch.no_grad()
def grpo_pairwise(token_level_rewards, response_mask, index, epsilon=1e-6, norm_adv_by_std_in_grpo=True, config=None):
    score = token_level_rewards.sum(1).double()
    ids, sizes = _groups(index, score.device)
    n = sizes[ids]
    same = ids[:, None] == ids
    gaps = (score[:, None] - score) * same
    adv = torch.where(n > 1, gaps.sum(1) / n, score)
    if norm_adv_by_std_in_grpo:
        var = same.double() @ gaps.square().sum(1) / (2 * n * (n - 1)).clamp(min=1)
        adv = adv / (torch.where(n > 1, var.sqrt(), 1.0) + epsilon)
    return _spread(adv, response_mask, token_level_rewards)


@torch.no_grad()
def grpo_welford(token_level_rewards, response_mask, index, epsilon=1e-6, norm_adv_by_std_in_grpo=True, config=None):
    scores = token_level_rewards.sum(1).tolist()
    state = {}
    for uid, x in zip(index, scores, strict=False):
        n, mean, m2 = state.get(uid, (0, 0.0, 0.0))
        moved = mean + (x - mean) / (n + 1)
        state[uid] = (n + 1, moved, m2 + (x - mean) * (x - moved))
    rows = []
    for uid, x in zip(index, scores, strict=False):
        n, mean, m2 = state[uid]
        centred, std = (x - mean, math.sqrt(m2 / (n - 1))) if n > 1 else (x, 1.0)
        rows.append(centred / (std + epsilon) if norm_adv_by_std_in_grpo else centred)
    return _spread(torch.tensor(rows, dtype=torch.float64), response_mask, token_level_rewards)


@torch.no_grad()
def rloo_matrix(token_level_rewards, response_mask, index, epsilon=1e-6, config=None, **kwargs):
    score = token_level_rewards.sum(1).double()
    ids, _ = _groups(index, score.device)
    peers = (ids[:, None] == ids).double().fill_diagonal_(0)
    return _spread(score - peers @ score / peers.sum(1).clamp(min=1), response_mask, token_level_rewards)


@torch.no_grad()
def opo_bincount(token_level_rewards, response_mask, index, epsilon=1e-6, config=None, **kwargs):
    score = token_level_rewards.sum(1).double().cpu().numpy()
    length = response_mask.sum(1).double().cpu().numpy()
    ids, sizes = (x.numpy() for x in _groups(index, "cpu"))
    with np.errstate(invalid="ignore"):
        baseline = np.where(sizes > 1, np.bincount(ids, score * length) / np.bincount(ids, length), 0.0)
    return _spread(torch.from_numpy(score - baseline[ids]), response_mask, token_level_rewards)


def _scan(decay, term):
    """Solves x[t] = term[t] + decay[t] * x[t + 1] by doubling."""
    hop = 1
    while hop < term.shape[1]:
        term = term + decay * F.pad(term[:, hop:], (0, hop))
        decay = decay * F.pad(decay[:, hop:], (0, hop))
        hop *= 2
    return term


@torch.no_grad()
def gae_doubling(token_level_rewards, values, response_mask, gamma, lam):
    m, v = response_mask.double(), values.double()
    ahead = F.pad(_scan(1 - m, v * m)[:, 1:], (0, 1))
    raw = _scan(1 - m + m * gamma * lam, m * (token_level_rewards + gamma * ahead - v))
    dtype = torch.promote_types(token_level_rewards.dtype, values.dtype)
    return _whiten(raw, m).to(dtype), (raw + v).to(dtype)


@torch.no_grad()
def rpp_compacted(token_level_rewards, response_mask, config=None, **kwargs):
    returns = torch.zeros_like(token_level_rewards)
    gamma = float(config.gamma)
    for out, rewards, live in zip(returns, token_level_rewards, response_mask.bool(), strict=False):
        tail = list(accumulate(rewards[live].tolist()[::-1], lambda later, now: now + gamma * later))
        out[live] = out.new_tensor(tail[::-1])
    return _whiten(returns, response_mask) * response_mask, returns
