"""Adapters for the policy losses and advantage estimators of verl 0.9.1 (model-written).

``FAULTY`` maps a name to its target and kind of cause (None where no kind fits); ``CORRECT`` maps a name to its target.
``PER_TASK_FAULTY`` and ``PER_TASK_CORRECT`` do the same for adapters that also take ``task``, one label per row.
"""

import functools
from types import SimpleNamespace

import numpy as np
import torch

FAULTY = {}
CORRECT = {}
PER_TASK_FAULTY = {}
PER_TASK_CORRECT = {}

VANILLA, GSPO, CISPO = "verl:vanilla", "verl:gspo", "verl:cispo"
GAE, GRPO, RLOO = "verl:gae", "verl:grpo", "verl:rloo"
REINFORCE, BASELINE = "verl:reinforce_plus_plus", "verl:reinforce_plus_plus_baseline"


def _listed_in(table, target, *cause):
    def register(adapter):
        table[adapter.__name__] = (target, *cause) if cause else target
        return adapter

    return register


faulty = functools.partial(_listed_in, FAULTY)
correct = functools.partial(_listed_in, CORRECT)
per_task_faulty = functools.partial(_listed_in, PER_TASK_FAULTY)
per_task_correct = functools.partial(_listed_in, PER_TASK_CORRECT)


def _widened(values):
    return values.to(torch.promote_types(values.dtype, torch.float32))


# Policy losses. A body gets the batch as one record, and returns the loss.


def policy_loss(body, default_mode="token-mean"):
    # Not functools.wraps: inspect.signature would follow it to the body and miss the arguments.
    def adapter(
        old_log_prob, log_prob, advantages, response_mask, loss_agg_mode=default_mode, config=None,
        rollout_is_weights=None,
    ):  # fmt: skip
        batch = SimpleNamespace(
            new=log_prob,
            drift=log_prob - old_log_prob,
            advantage=advantages,
            mask=response_mask,
            mode=loss_agg_mode,
            weight=1.0 if rollout_is_weights is None else rollout_is_weights,
            low=config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low,
            high=config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high,
            dual=config.get("clip_ratio_c", 3.0),
            shared=config.get("global_batch_info") or {},
        )
        return body(batch), {}

    adapter.__name__ = adapter.__qualname__ = body.__name__
    adapter.__doc__ = body.__doc__
    return adapter


sequence_loss = functools.partial(policy_loss, default_mode="seq-mean-token-mean")


def _but(b, **changes):
    return SimpleNamespace(**vars(b) | changes)


def _aggregate(b, terms, tokens=None, rows=None, lengths=None, horizon=None):
    """Reduce as one weighted sum. The optional arguments replace a divisor."""
    mask = b.mask.double()
    tokens = b.shared.get("batch_num_tokens") or (mask.sum() if tokens is None else tokens)
    rows = b.shared.get("global_batch_size") or (mask.any(-1).sum() if rows is None else rows)
    lengths = mask.sum(-1, keepdim=True).clamp(min=1) if lengths is None else lengths
    horizon = b.shared.get("loss_scale_factor") or (mask.shape[-1] if horizon is None else horizon)
    divisor = {
        "token-sum": 1,
        "token-mean": tokens,
        "seq-mean-token-sum": rows,
        "seq-mean-token-mean": rows * lengths,
        "seq-mean-token-sum-norm": rows * horizon,
    }[b.mode]
    terms = _widened(torch.where(b.mask.bool(), terms * b.weight, 0.0))
    return (terms * (mask / divisor).to(terms.dtype)).sum() * b.shared.get("dp_size", 1)


def _ppo_terms(b, limit=20.0):
    ratio = b.drift.clamp(-limit, limit).exp()
    return -b.advantage * torch.where(b.advantage < 0, ratio.clamp(1 - b.low, b.dual), ratio.clamp(max=1 + b.high))


def _ppo(b, **changes):
    b = _but(b, **changes)
    return _aggregate(b, _ppo_terms(b))


@correct(VANILLA)
@policy_loss
def ppo_clamped_by_sign(b):
    return _ppo(b)


@correct(VANILLA)
@policy_loss
def ppo_as_a_surrogate_to_maximise(b):
    ratio, advantage = _widened(b.drift).clamp(-20.0, 20.0).exp(), _widened(b.advantage)
    surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - b.low, 1 + b.high) * advantage)
    return -_aggregate(b, torch.where(advantage < 0, torch.maximum(surrogate, b.dual * advantage), surrogate))


@faulty(VANILLA, "clamp")
@policy_loss
def ppo_without_dual_clip(b):
    return _ppo(b, dual=float("inf"))


@faulty(VANILLA, "option")
@policy_loss
def ppo_dual_clip_hard_coded(b):
    return _ppo(b, dual=3.0)


@faulty(VANILLA, "option")
@policy_loss
def ppo_clip_ratios_swapped(b):
    return _ppo(b, low=b.high, high=b.low)


@faulty(VANILLA, "option")
@policy_loss
def ppo_always_token_mean(b):
    return _ppo(b, mode="token-mean")


@faulty(VANILLA, "weights")
@policy_loss
def ppo_rollout_weights_ignored(b):
    return _ppo(b, weight=1.0)


@faulty(VANILLA, "region")
@policy_loss
def ppo_clipped_on_both_sides(b):
    return _aggregate(b, -b.advantage * b.drift.clamp(-20.0, 20.0).exp().clamp(1 - b.low, 1 + b.high))


@faulty(VANILLA, "clamp")
@policy_loss
def ppo_log_ratio_limited_to_ten(b):
    return _aggregate(b, _ppo_terms(b, limit=10.0))


@faulty(VANILLA, "normaliser")
@policy_loss
def ppo_padding_in_token_mean(b):
    return _aggregate(b, _ppo_terms(b), tokens=b.mask.numel())


@faulty(VANILLA, "normaliser")
@policy_loss
def ppo_padding_in_row_mean(b):
    return _aggregate(b, _ppo_terms(b), lengths=b.mask.shape[-1])


@faulty(VANILLA, "normaliser")
@policy_loss
def ppo_empty_rows_counted(b):
    return _aggregate(b, _ppo_terms(b), rows=len(b.mask))


@faulty(VANILLA, "normaliser")
@policy_loss
def ppo_horizon_from_longest_row(b):
    return _aggregate(b, _ppo_terms(b), horizon=b.mask.sum(-1).max())


@faulty(VANILLA, "normaliser")
@policy_loss
def ppo_token_sum_averaged_over_rows(b):
    return _ppo(b, mode="seq-mean-token-sum" if b.mode == "token-sum" else b.mode)


def _row_mean(b):
    return _widened(b.drift * b.mask).sum(-1, keepdim=True) / b.mask.sum(-1, keepdim=True).clamp(min=1)


def _per_token(b, row_drift):
    """Give each token its row's value and its own gradient."""
    return row_drift.detach() + (b.new - b.new.detach())


def _gspo(b, drift, dual=float("inf")):
    return _aggregate(b, _ppo_terms(_but(b, drift=drift.clamp(max=10.0), dual=dual), limit=float("inf")))


@correct(GSPO)
@sequence_loss
def gspo_clamped_by_sign(b):
    return _gspo(b, _per_token(b, _row_mean(b)))


@faulty(GSPO, "normaliser")
@sequence_loss
def gspo_padding_in_ratio(b):
    return _gspo(b, _per_token(b, (b.drift * b.mask).mean(-1, keepdim=True)))


@faulty(GSPO, "detach")
@sequence_loss
def gspo_gradient_through_row_mean(b):
    """Right while each row has one advantage and one weight."""
    return _gspo(b, _row_mean(b).expand_as(b.drift))


@faulty(GSPO, "clamp")
@sequence_loss
def gspo_with_dual_clip(b):
    return _gspo(b, _per_token(b, _row_mean(b)), dual=b.dual)


def _cispo(b, drift):
    return _aggregate(b, -b.new * (b.advantage * drift.clamp(-20.0, 20.0).exp().clamp(1 - b.low, 1 + b.high)))


@correct(CISPO)
@policy_loss
def cispo_detached_first(b):
    return _cispo(b, b.drift.detach())


@faulty(CISPO, "detach")
@policy_loss
def cispo_ratio_not_detached(b):
    return _cispo(b, b.drift)


@faulty(CISPO, "clamp")
@policy_loss
def cispo_without_lower_clip(b):
    return _cispo(_but(b, low=1.0), b.drift.detach())


# Advantages


def _scan(gain, carry):
    """Solve x[t] = gain[t] + carry[t] * x[t + 1] for every t at once, doubling the reach each round."""
    reach = 1
    while reach < gain.shape[-1]:
        gain, carry = gain + carry * _ahead(gain, reach), carry * _ahead(carry, reach)
        reach *= 2
    return gain


def _ahead(values, steps=1):
    return torch.nn.functional.pad(values[:, steps:], (0, steps))


def _discounted(gain, mask, discount):
    """Discount over the active tokens, stepping over the masked ones."""
    gain = _widened(gain)
    return _scan(gain * mask, torch.ones_like(gain).masked_fill(mask.bool(), float(discount)))


def _whiten(values, mask, correction=1, epsilon=1e-8):
    variance, mean = torch.var_mean(values[mask.bool()], correction=correction)
    return (values - mean) / (variance + epsilon).sqrt()


def _raw_gae(rewards, values, mask, gamma, decay):
    values = _widened(values)
    following = _ahead(_discounted(values, mask, 0.0))
    return _discounted(rewards + gamma * following - values, mask, decay)


@correct(GAE)
def gae_by_scan(token_level_rewards, values, response_mask, gamma, lam):
    raw = _raw_gae(token_level_rewards, values, response_mask, gamma, gamma * lam)
    return _whiten(raw, response_mask), raw + values


@correct(GAE)
def gae_in_float64(token_level_rewards, values, response_mask, gamma, lam):
    results = gae_by_scan(token_level_rewards.double(), values.double(), response_mask, gamma, lam)
    return tuple(result.to(values.dtype) for result in results)


@faulty(GAE, "option")
def gae_decay_misses_gamma(token_level_rewards, values, response_mask, gamma, lam):
    raw = _raw_gae(token_level_rewards, values, response_mask, gamma, lam)
    return _whiten(raw, response_mask), raw + values


@faulty(GAE, "mask")
def gae_reads_masked_values(token_level_rewards, values, response_mask, gamma, lam):
    raw = _discounted(token_level_rewards + gamma * _ahead(values) - values, response_mask, gamma * lam)
    return _whiten(raw, response_mask), raw + values


@faulty(GAE, None)
def gae_returns_from_whitened(token_level_rewards, values, response_mask, gamma, lam):
    """The advantages are right; only the second result is wrong."""
    advantages, _ = gae_by_scan(token_level_rewards, values, response_mask, gamma, lam)
    return advantages, advantages + values


@faulty(GAE, "normaliser")
def gae_biased_variance(token_level_rewards, values, response_mask, gamma, lam):
    raw = _raw_gae(token_level_rewards, values, response_mask, gamma, gamma * lam)
    return _whiten(raw, response_mask, correction=0), raw + values


def _groups(rewards, index, correction=1):
    """Give each row its score, and its group's size, mean and deviation. A group of one has mean 0 and deviation 1."""
    score = _widened(rewards).sum(-1)
    group = torch.as_tensor(np.unique(index, return_inverse=True)[1], device=score.device)

    def summed(values):
        return torch.zeros_like(score).index_add(0, group, values)[group]

    size = summed(torch.ones_like(score))
    mean = summed(score) / size
    deviation = (summed((score - mean).square()) / (size - correction).clamp(min=1)).sqrt()
    return SimpleNamespace(score=score, size=size, mean=mean * (size > 1), deviation=deviation.where(size > 1, 1.0))


def _on_tokens(per_row, mask):
    advantages = per_row[:, None] * mask
    return advantages, advantages


def _grpo(g, mask, epsilon, normalise):
    return _on_tokens((g.score - g.mean) / (g.deviation + epsilon if normalise else 1.0), mask)


@correct(GRPO)
def grpo_by_index_add(token_level_rewards, response_mask, index, epsilon=1e-6, norm_adv_by_std_in_grpo=True):
    return _grpo(_groups(token_level_rewards, index), response_mask, epsilon, norm_adv_by_std_in_grpo)


@correct(GRPO)
def grpo_in_numpy(token_level_rewards, response_mask, index, epsilon=1e-6, norm_adv_by_std_in_grpo=True, config=None):
    scores = token_level_rewards.detach().double().sum(-1).cpu().numpy()
    for label in set(index):
        group = scores[index == label]
        mean, deviation = (group.mean(), group.std(ddof=1)) if len(group) > 1 else (0.0, 1.0)
        scores[index == label] = (group - mean) / (deviation + epsilon if norm_adv_by_std_in_grpo else 1.0)
    return _on_tokens(torch.from_numpy(scores).to(token_level_rewards), response_mask)


@faulty(GRPO, "normaliser")
def grpo_biased_deviation(token_level_rewards, response_mask, index, epsilon=1e-6, norm_adv_by_std_in_grpo=True):
    return _grpo(_groups(token_level_rewards, index, correction=0), response_mask, epsilon, norm_adv_by_std_in_grpo)


@faulty(GRPO, "default")
def grpo_default_epsilon_larger(token_level_rewards, response_mask, index, epsilon=1e-4, norm_adv_by_std_in_grpo=True):
    return _grpo(_groups(token_level_rewards, index), response_mask, epsilon, norm_adv_by_std_in_grpo)


@faulty(GRPO, "option")
def grpo_always_normalises(token_level_rewards, response_mask, index, epsilon=1e-6, norm_adv_by_std_in_grpo=True):
    return _grpo(_groups(token_level_rewards, index), response_mask, epsilon, True)


@faulty(GRPO, None)
def grpo_lone_row_zeroed(token_level_rewards, response_mask, index, epsilon=1e-6, norm_adv_by_std_in_grpo=True):
    g = _groups(token_level_rewards, index)
    return _grpo(_but(g, score=g.score * (g.size > 1)), response_mask, epsilon, norm_adv_by_std_in_grpo)


@faulty(GRPO, None)
def grpo_groups_must_be_adjacent(token_level_rewards, response_mask, index, epsilon=1e-6, norm_adv_by_std_in_grpo=True):
    runs = np.cumsum(index != np.roll(index, 1))
    return _grpo(_groups(token_level_rewards, runs), response_mask, epsilon, norm_adv_by_std_in_grpo)


@faulty(GRPO, "mask")
def grpo_masks_rewards(token_level_rewards, response_mask, index, epsilon=1e-6, norm_adv_by_std_in_grpo=True):
    """Upstream counts a reward that sits on a masked token."""
    return _grpo(_groups(token_level_rewards * response_mask, index), response_mask, epsilon, norm_adv_by_std_in_grpo)


@correct(RLOO)
def rloo_by_mean_of_others(token_level_rewards, response_mask, index):
    scores = _widened(token_level_rewards).sum(-1)
    others = torch.as_tensor(index[:, None] == index[None, :]).fill_diagonal_(False).to(scores)
    return _on_tokens(scores - others @ scores / others.sum(-1).clamp(min=1), response_mask)


@correct(RLOO)
def rloo_by_rescaling(token_level_rewards, response_mask, index, **kwargs):
    g = _groups(token_level_rewards, index)
    return _on_tokens((g.score - g.mean) * g.size / (g.size - 1).clamp(min=1), response_mask)


@faulty(RLOO, "factor")
def rloo_own_score_in_baseline(token_level_rewards, response_mask, index):
    g = _groups(token_level_rewards, index)
    return _on_tokens(g.score - g.mean, response_mask)


@faulty(RLOO, "mask")
def rloo_padding_not_zeroed(token_level_rewards, response_mask, index):
    return rloo_by_rescaling(token_level_rewards, torch.ones_like(response_mask), index)


@faulty(RLOO, "edit")
def rloo_overwrites_rewards(token_level_rewards, response_mask, index):
    advantages, returns = rloo_by_rescaling(token_level_rewards, response_mask, index)
    token_level_rewards.data.copy_(advantages)
    return advantages, returns


def _returns(rewards, mask, gamma):
    return _discounted(rewards, mask, gamma) * mask


@correct(REINFORCE)
def reinforce_by_scan(token_level_rewards, response_mask, config):
    returns = _returns(token_level_rewards, response_mask, config.gamma)
    return _whiten(returns, response_mask) * response_mask, returns


@faulty(REINFORCE, "mask")
def reinforce_chain_cut_at_holes(token_level_rewards, response_mask, config):
    """As verl did up to 0.8.0."""
    rewards = _widened(token_level_rewards)
    returns = _scan(rewards * response_mask, config.gamma * response_mask.to(rewards.dtype))
    return _whiten(returns, response_mask) * response_mask, returns


@faulty(REINFORCE, "option")
def reinforce_gamma_ignored(token_level_rewards, response_mask, config):
    return reinforce_by_scan(token_level_rewards, response_mask, SimpleNamespace(gamma=1.0))


@faulty(REINFORCE, "mask")
def reinforce_padding_in_whitening(token_level_rewards, response_mask, config):
    returns = _returns(token_level_rewards, response_mask, config.gamma)
    return _whiten(returns, torch.ones_like(response_mask)) * response_mask, returns


@faulty(REINFORCE, "normaliser")
def reinforce_whitening_epsilon_smaller(token_level_rewards, response_mask, config):
    """Shows only when the returns barely vary."""
    returns = _returns(token_level_rewards, response_mask, config.gamma)
    return _whiten(returns, response_mask, epsilon=1e-16) * response_mask, returns


def _centred(rewards, mask, index):
    g = _groups(rewards, index)
    return (g.score - g.mean)[:, None].expand_as(mask)


@correct(BASELINE)
def baseline_by_index_add(token_level_rewards, response_mask, index):
    advantages = _whiten(_centred(token_level_rewards, response_mask, index), response_mask) * response_mask
    return advantages, advantages


@faulty(BASELINE, "normaliser")
def baseline_whitened_over_rows(token_level_rewards, response_mask, index):
    g = _groups(token_level_rewards, index)
    return _on_tokens(_whiten(g.score - g.mean, torch.ones_like(g.score)), response_mask)


@faulty(BASELINE, None)
def baseline_over_whole_batch(token_level_rewards, response_mask, index):
    return baseline_by_index_add(token_level_rewards, response_mask, np.zeros(len(index)))


# One task at a time


def _whiten_by_task(values, mask, task, correction=1):
    whitened = torch.zeros_like(values)
    for label in set(task):
        rows = torch.as_tensor(task == label, device=values.device)
        whitened[rows] = _whiten(values[rows], mask[rows], correction)
    return whitened


@per_task_correct(REINFORCE)
def tasks_whitened_apart(token_level_rewards, response_mask, config, task):
    returns = _returns(token_level_rewards, response_mask, config.gamma)
    return _whiten_by_task(returns, response_mask, task) * response_mask, returns


@per_task_correct(GAE)
def gae_tasks_whitened_apart(token_level_rewards, values, response_mask, gamma, lam, task):
    raw = _raw_gae(token_level_rewards, values, response_mask, gamma, gamma * lam)
    return _whiten_by_task(raw, response_mask, task), raw + values


@per_task_correct(GRPO)
def grpo_groups_within_tasks(
    token_level_rewards, response_mask, index, task, epsilon=1e-6, norm_adv_by_std_in_grpo=True
):
    keys = np.array([repr(pair) for pair in zip(task, index, strict=True)])
    return _grpo(_groups(token_level_rewards, keys), response_mask, epsilon, norm_adv_by_std_in_grpo)


@per_task_faulty(REINFORCE, "pooled")
def tasks_pooled(token_level_rewards, response_mask, config, task):
    return reinforce_by_scan(token_level_rewards, response_mask, config)


@per_task_faulty(GAE, "pooled")
def gae_tasks_pooled(token_level_rewards, values, response_mask, gamma, lam, task):
    return gae_by_scan(token_level_rewards, values, response_mask, gamma, lam)


@per_task_faulty(REINFORCE, "normaliser")
def tasks_centred_apart_scaled_together(token_level_rewards, response_mask, config, task):
    returns = _returns(token_level_rewards, response_mask, config.gamma)
    same = torch.as_tensor(task[:, None] == task[None, :]).to(returns)
    means = (same @ returns.sum(-1)) / (same @ response_mask.sum(-1).to(returns))
    return _whiten(returns - means[:, None], response_mask) * response_mask, returns


@per_task_faulty(REINFORCE, "normaliser")
def tasks_biased_variance(token_level_rewards, response_mask, config, task):
    returns = _returns(token_level_rewards, response_mask, config.gamma)
    return _whiten_by_task(returns, response_mask, task, correction=0) * response_mask, returns


@per_task_faulty(REINFORCE, None)
def tasks_left_sorted(token_level_rewards, response_mask, config, task):
    """Joins the tasks' results without putting the rows back in their order."""
    order = torch.as_tensor(np.argsort(task, kind="stable"))
    return tuple(result[order] for result in tasks_whitened_apart(token_level_rewards, response_mask, config, task))
