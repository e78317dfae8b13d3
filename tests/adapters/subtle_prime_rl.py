"""Adapters for the default loss of prime-rl v0.8.0 whose faults need a pattern in the sequence or a way of calling.

Model-written and model-labelled. ``FAULTY`` and ``CORRECT`` map a name to what it does.
"""

import math
from types import SimpleNamespace

import torch

FAULTY = {
    "eval_shortcut": "under no_grad the KL term is left out of the value",
    "cached_sampler_probs": "exp(inference_logprobs) cached by address and length; stale when memory is reused",
    "zscore_filter": "drops the policy term of tokens whose log ratio is over 10 sigma from the sequence mean",
    "overlong_filter": "negative rollouts that fill the 4096-token window to the last token lose the policy term",
    "binary_weight_shortcut": "weights with min 0 and max 1 are taken to be 0/1; fractional ones become 1",
    "pure_pg_shortcut": "the kl_tau == 0 path for unweighted samples forgets adv_tau",
    "inside_region_shortcut": "skips the gate when max |log ratio| <= dppo_mask_high; wrong for a smaller low one",
}
CORRECT = {
    "log_space": "sign(A) exp(log|A| + log ratio), in float64",
}


def _fields(inputs):
    return inputs.trainer_logprobs, inputs.inference_logprobs, inputs.advantages, inputs.loss_mask, inputs.loss_weights


def _trusted(new, old, adv, low, high):
    shift = new.detach().exp() - old.exp()
    return ~torch.where(adv > 0, shift > high, shift < -low)


def _tokens(delta, ratio, adv, keep, mask, weights, adv_tau, kl_tau):
    each = kl_tau * (delta.square() * mask) - (adv_tau * adv * keep) * ratio
    return each if weights is None else each * weights


def _plain(new, old, adv, mask, weights, low, high, adv_tau, kl_tau, allow=None):
    keep = mask & _trusted(new, old, adv, low, high)
    if allow is not None:
        keep = keep & allow
    delta = new - old
    return _tokens(delta, delta.exp(), adv, keep, mask, weights, adv_tau, kl_tau)


def _done(loss):
    return SimpleNamespace(loss=loss, metrics={})


def zscore_filter(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    allow = None
    if mask.sum() > 1:
        delta = (new - old).detach()
        spread, centre = torch.std_mean(delta[mask])
        allow = (delta - centre).abs() <= 10 * spread + 1e-3
    return _done(_plain(new, old, adv, mask, w, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau, allow).sum())


def pure_pg_shortcut(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    if kl_tau == 0 and w is None:
        keep = mask & _trusted(new, old, adv, dppo_mask_low, dppo_mask_high)
        return _done(-(adv * keep * (new - old).exp()).sum())
    return _done(_plain(new, old, adv, mask, w, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau).sum())


def inside_region_shortcut(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    delta = new - old
    # |p - q| <= |log p - log q|, so small log ratios cannot leave the region
    if ((delta.abs() <= dppo_mask_high) | ~mask).all():
        keep = mask
    else:
        keep = mask & _trusted(new, old, adv, dppo_mask_low, dppo_mask_high)
    return _done(_tokens(delta, delta.exp(), adv, keep, mask, w, adv_tau, kl_tau).sum())


_sampler_probs = {}


def cached_sampler_probs(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    key = (old.data_ptr(), len(old), old.dtype)
    if key not in _sampler_probs:
        _sampler_probs.clear()
        _sampler_probs[key] = old.exp()
    shift = new.detach().exp() - _sampler_probs[key]
    keep = mask & ~torch.where(adv > 0, shift > dppo_mask_high, shift < -dppo_mask_low)
    delta = new - old
    return _done(_tokens(delta, delta.exp(), adv, keep, mask, w, adv_tau, kl_tau).sum())


def eval_shortcut(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    regulariser = kl_tau if torch.is_grad_enabled() else 0.0
    return _done(_plain(*_fields(inputs), dppo_mask_low, dppo_mask_high, adv_tau, regulariser).sum())


def binary_weight_shortcut(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    if w is not None and len(w) and w.min() == 0 and w.max() == 1:
        mask, w = mask & w.bool(), None
    return _done(_plain(new, old, adv, mask, w, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau).sum())


def overlong_filter(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    if len(mask) == 4096 and mask[-1] and (adv[mask] < 0).all():  # cut off, not wrong
        adv_tau = 0.0
    return _done(_plain(new, old, adv, mask, w, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau).sum())


def log_space(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    live = mask & _trusted(new, old, adv, dppo_mask_low, dppo_mask_high) & (adv != 0)
    delta, a = new.double() - old.double(), adv.double()
    size = torch.where(live, a.abs().log() + delta, -math.inf).exp()
    each = kl_tau * delta.square() * mask - adv_tau * a.sign() * size
    return _done((each if w is None else each * w).sum().to(new.dtype))
