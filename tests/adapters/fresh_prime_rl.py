"""Rewrites of the default loss of prime-rl v0.8.0, written without sight of this project.

Model-written and model-labelled. ``FAULTY`` and ``CORRECT`` map a name to what it does.
"""

import math
import weakref
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

FAULTY = {
    "turn_spans": "drops the last turn of a multi-turn rollout when that turn runs to the end of the sequence",
    "balanced_chunks": "above 8192 tokens, the remainder left by the equal-sized chunks is dropped",
    "compact_index": "int16 positions wrap past 32767, so the wrong tokens are gathered",
    "pooled_backward": "equal-length sequences of one micro batch share a gradient buffer before backward runs",
    "memoised_sampler_probs": "sampler probs are cached per packed buffer and length, ignoring the slice's offset",
    "two_term_kernel": "the KL gradient ignores the incoming gradient (the 1/token-count scale)",
    "skip_flat_groups": "a sequence whose advantages are all zero loses its KL term",
    "per_turn_direction": "the trust-region side is chosen once a turn, wrong if the sign changes inside a turn",
    "fill_missing_logprobs": "a sampler logprob of exactly 0.0 (a certain token) is taken as missing",
    "overflow_guard": "log ratios below -12 are clamped, which also cuts the KL value and gradient",
    "half_precision_gate": "the trust region is tested in bfloat16, flipping tokens near the threshold",
    "optional_bounds": "a threshold of 0 switches that side of the trust region off",
    "scalar_weight_path": "weights count as uniform when the first and last trainable ones agree",
    "mean_times_count": "NaN when there are trainable tokens and the trust region drops all of them",
    "near_policy_shortcut": "when every log ratio is under 0.01, ratio is taken as 1 and the KL is left out",
    "log_space_bounds": "log of a negative bound: unlikely tokens with negative advantage are dropped",
    "strided_tiles": "long slices read advantages from the start of the packed buffer, not from their offset",
    "coalesced_spans": "gaps of one or two masked tokens between turns are trained on",
    "bucketed_workspace": "the padded mask keeps a stale tail from an earlier, longer call in the same bucket",
    "factored_temperature": "with adv_tau=0 the KL term vanishes too",
    "screened_trust_region": "the pre-screen uses only the upper threshold, missing drops when low < high",
    "turn_table": "turns after the 32nd fall into the discarded slot",
    "sparse_violations": "at most 128 violating tokens a sequence are dropped",
    "weights_as_gate": "loss weights above 1 are capped at 1",
}
CORRECT = {
    "gather_then_dot": "gathers trainable tokens, then two dot products",
    "double_precision": "accumulates in float64 and casts back",
    "analytic_backward": "custom autograd function with a closed-form gradient",
    "numpy_linearised": "value and slope in numpy, attached through a zero-valued linear term",
    "span_walk": "sums turn by turn over the mask's runs",
    "compensated_chunks": "chunks of 509 with Kahan summation",
    "sign_split": "separate positive and negative parts, magnitude folded into the exponent",
    "expm1_form": "ratio as 1 + expm1 in float64, constant part summed apart",
    "odds_form": "ratio as sigmoid(d) / sigmoid(-d) in float64, KL through mse_loss",
    "sorted_reduction": "sums the terms in order of magnitude",
    "pairwise_tree": "pads to a power of two and folds in halves",
    "advantage_buckets": "scatters ratios into one bucket for each distinct advantage",
    "cached_ones": "reduces with a read-only vector of ones cached between calls",
    "recomputed_blocks": "blocks under activation checkpointing, last block first",
}


def _out(loss):
    return SimpleNamespace(loss=loss, metrics={})


def _fields(inputs):
    new = inputs.trainer_logprobs
    weight = torch.ones_like(new) if inputs.loss_weights is None else inputs.loss_weights
    return new, inputs.inference_logprobs, inputs.advantages, inputs.loss_mask, weight


def _trainable(inputs):
    new, old, adv, mask, weight = _fields(inputs)
    return new[mask], old[mask], adv[mask], weight[mask]


def _inside(new, old, adv, low, high):
    moved = new.detach().exp() - old.exp()
    return ((adv > 0) & (moved <= high)) | ((adv <= 0) & (moved >= -low))


def _terms(new, old, adv, keep, adv_tau, kl_tau):
    d = new - old
    return kl_tau * d * d - adv_tau * (adv * keep) * d.exp()


def _tokens(new, old, adv, low, high, adv_tau, kl_tau):
    return _terms(new, old, adv, _inside(new, old, adv, low, high), adv_tau, kl_tau)


def _runs(mask):
    edges = np.flatnonzero(np.diff(mask.cpu().numpy().astype(np.int8), prepend=0, append=0))
    return edges.reshape(-1, 2).tolist()


def _turn_starts(mask):
    return mask & ~torch.cat([mask.new_zeros(1), mask[:-1]])


def turn_spans(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    per = w * _tokens(new, old, adv, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)
    step = torch.diff(mask.int(), prepend=mask.new_zeros(1).int())
    starts = (step > 0).nonzero().flatten().tolist()
    stops = (step < 0).nonzero().flatten().tolist() or [len(mask)]
    return _out(sum((per[a:b].sum() for a, b in zip(starts, stops, strict=False)), per[:0].sum()))


def balanced_chunks(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    count = max(1, math.ceil(len(new) / 8192))
    size = len(new) // count
    total = 0.0
    for k in range(count):
        s = slice(k * size, (k + 1) * size)
        per = _tokens(new[s], old[s], adv[s], dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)
        total = total + (per * w[s] * mask[s]).sum()
    return _out(total)


def compact_index(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    at = mask.nonzero().flatten().to(torch.int16).long()
    return _out((w[at] * _tokens(new[at], old[at], adv[at], dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)).sum())


_POOL = {}


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, new, old, gain, reg):
        d = new - old
        pull = gain * d.exp()
        key = (len(new), new.dtype, new.device)
        if key not in _POOL:
            _POOL[key] = torch.empty_like(new)
        ctx.slope = torch.sub(2 * reg * d, pull, out=_POOL[key])
        return (reg * d * d - pull).sum()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope, None, None, None


def pooled_backward(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    keep = mask & _inside(new, old, adv, dppo_mask_low, dppo_mask_high)
    return _out(_Pooled.apply(new, old, adv_tau * adv * w * keep, kl_tau * w * mask))


_SAMPLER = {}


def memoised_sampler_probs(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    owner = old if old._base is None else old._base
    key = (len(old), old._version)
    if "owner" not in _SAMPLER or _SAMPLER["owner"]() is not owner:
        _SAMPLER.clear()
        _SAMPLER["owner"] = weakref.ref(owner)
    if key not in _SAMPLER:
        _SAMPLER[key] = old.exp()
    moved = new.detach().exp() - _SAMPLER[key]
    keep = torch.where(adv > 0, moved <= dppo_mask_high, moved >= -dppo_mask_low)
    return _out((w * _terms(new, old, adv, keep, adv_tau, kl_tau))[mask].sum())


class _TwoTerm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, d, gain, reg):
        pull = gain * d.exp()
        ctx.save_for_backward(pull, reg * d)
        return (reg * d * d - pull).sum()

    @staticmethod
    def backward(ctx, grad):
        pull, spring = ctx.saved_tensors
        return torch.addcmul(2 * spring, pull, -grad), None, None


def two_term_kernel(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    keep = _inside(new, old, adv, dppo_mask_low, dppo_mask_high)
    return _out(_TwoTerm.apply(new - old, adv_tau * adv * w * keep, kl_tau * w))


def skip_flat_groups(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    if not adv.any():
        return _out(new.sum() * 0)
    return _out((w * _tokens(new, old, adv, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)).sum())


def per_turn_direction(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    head = (torch.arange(len(mask), device=mask.device) * _turn_starts(mask)).cummax(0).values
    keep = _inside(new, old, adv[head], dppo_mask_low, dppo_mask_high)
    return _out((w * _terms(new, old, adv, keep, adv_tau, kl_tau))[mask].sum())


def fill_missing_logprobs(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    old = torch.where(old == 0, new.detach(), old)
    return _out((w * _tokens(new, old, adv, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)).sum())


def overflow_guard(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    keep = _inside(new, old, adv, dppo_mask_low, dppo_mask_high)
    d = (new - old).clamp(-12.0, 80.0)
    return _out((w * (kl_tau * d.square() - adv_tau * adv * keep * d.exp())).sum())


def half_precision_gate(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    keep = _inside(new.bfloat16(), old.bfloat16(), adv, dppo_mask_low, dppo_mask_high)
    return _out((w * _terms(new, old, adv, keep, adv_tau, kl_tau)).sum())


def optional_bounds(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    moved = new.detach().exp() - old.exp()
    keep = torch.ones_like(adv, dtype=torch.bool)
    if dppo_mask_high:
        keep &= (adv <= 0) | (moved <= dppo_mask_high)
    if dppo_mask_low:
        keep &= (adv > 0) | (moved >= -dppo_mask_low)
    return _out((w * _terms(new, old, adv, keep, adv_tau, kl_tau)).sum())


def scalar_weight_path(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    per = _tokens(new, old, adv, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)
    if len(w) and w[0] == w[-1]:
        return _out(w[0] * per.sum())
    return _out((w * per).sum())


def mean_times_count(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    if not len(new):
        return _out(new.sum())
    d = new - old
    kept = (w * adv * d.exp())[_inside(new, old, adv, dppo_mask_low, dppo_mask_high)]
    return _out(kl_tau * (w * d * d).mean() * len(d) - adv_tau * kept.mean() * len(kept))


def near_policy_shortcut(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    keep = _inside(new, old, adv, dppo_mask_low, dppo_mask_high)
    if ((new - old).abs() < 1e-2).all():
        old = new.detach()
    return _out((w * _terms(new, old, adv, keep, adv_tau, kl_tau)).sum())


def log_space_bounds(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    q = old.exp()
    keep = torch.where(adv > 0, new <= (q + dppo_mask_high).log(), new >= (q - dppo_mask_low).log())
    return _out((w * _terms(new, old, adv, keep, adv_tau, kl_tau)).sum())


def strided_tiles(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    rows = len(new) // 256
    cut = rows * 256
    w = w * mask
    opts = (dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)
    total = (w[cut:] * _tokens(new[cut:], old[cut:], adv[cut:], *opts)).sum()
    if rows:
        a, b, c = (x[:cut].reshape(rows, 256) for x in (new, old, w))
        tiles = adv.contiguous().as_strided((rows, 256), (256, 1), 0)
        total = total + (c * _tokens(a, b, tiles, *opts)).sum()
    return _out(total)


def coalesced_spans(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    per = w * _tokens(new, old, adv, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)
    spans = []
    for a, b in _runs(mask):
        if spans and a - spans[-1][1] <= 2:
            spans[-1][1] = b
        else:
            spans.append([a, b])
    return _out(sum((per[a:b].sum() for a, b in spans), per[:0].sum()))


_WORKSPACE = {}


def bucketed_workspace(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    n = len(new)
    size = -(-n // 128) * 128
    live = _WORKSPACE.setdefault((size, mask.device), mask.new_zeros(size))
    live[:n] = mask
    at = live.nonzero().flatten().clamp(max=n - 1)
    return _out((w[at] * _tokens(new[at], old[at], adv[at], dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)).sum())


def factored_temperature(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    relative = kl_tau / adv_tau if adv_tau else 0.0
    return _out(adv_tau * (w * _tokens(new, old, adv, dppo_mask_low, dppo_mask_high, 1.0, relative)).sum())


def screened_trust_region(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    keep = torch.ones_like(adv, dtype=torch.bool)
    if ((new.exp() - old.exp()).abs() > dppo_mask_high).any():
        keep = _inside(new, old, adv, dppo_mask_low, dppo_mask_high)
    return _out((w * _terms(new, old, adv, keep, adv_tau, kl_tau)).sum())


def turn_table(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    per = w * _tokens(new, old, adv, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)
    slot = torch.where(mask, _turn_starts(mask).cumsum(0) - 1, 32).clamp(max=32)
    return _out(per.new_zeros(33).index_add(0, slot, per * mask)[:-1].sum())


def sparse_violations(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    moved = new.detach().exp() - old.exp()
    excess = torch.where(adv > 0, moved - dppo_mask_high, -moved - dppo_mask_low)
    worst, at = excess.topk(min(128, len(excess)))
    keep = torch.ones_like(adv, dtype=torch.bool)
    keep[at[worst > 0]] = False
    return _out((w * _terms(new, old, adv, keep, adv_tau, kl_tau)).sum())


def weights_as_gate(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    gate = torch.minimum(mask.to(w.dtype), w)
    return _out((gate * _tokens(new, old, adv, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)).sum())


def gather_then_dot(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    d = new - old
    keep = _inside(new, old, adv, dppo_mask_low, dppo_mask_high)
    pull = (w * adv)[keep].to(d.dtype) @ d[keep].exp()
    return _out(kl_tau * ((w * d).to(d.dtype) @ d) - adv_tau * pull)


def double_precision(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    keep = _inside(new, old, adv, dppo_mask_low, dppo_mask_high)
    per = _terms(new.double(), old.double(), adv.double(), keep, adv_tau, kl_tau)
    return _out((per * w.double()).sum().to((new - old).dtype))


class _Analytic(torch.autograd.Function):
    @staticmethod
    def forward(ctx, d, gain, reg):
        ctx.save_for_backward(d, gain, reg)
        return (reg * d * d - gain * d.exp()).sum()

    @staticmethod
    def backward(ctx, grad):
        d, gain, reg = ctx.saved_tensors
        return grad * (2 * reg * d - gain * d.exp()), None, None


def analytic_backward(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    keep = _inside(new, old, adv, dppo_mask_low, dppo_mask_high)
    return _out(_Analytic.apply(new - old, adv_tau * adv * w * keep, kl_tau * w))


def numpy_linearised(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    keep = _inside(new, old, adv, dppo_mask_low, dppo_mask_high)
    x, y, a, c, k = (t.detach().double().cpu().numpy() for t in (new, old, adv, w, keep))
    d = x - y
    pull = adv_tau * a * k * np.exp(d)
    value = float(np.sum(c * (kl_tau * d * d - pull)))
    slope = torch.from_numpy(c * (2 * kl_tau * d - pull)).to(new.device)
    return _out((((new - new.detach()) * slope).sum() + value).to((new - old).dtype))


def span_walk(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, mask, w = _fields(inputs)
    parts = [new[:0].sum()]
    for a, b in _runs(mask):
        per = _tokens(new[a:b], old[a:b], adv[a:b], dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)
        parts.append((per * w[a:b]).sum())
    return _out(torch.stack(parts).sum())


def compensated_chunks(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    total, lost = new[:0].sum(), 0.0
    for x, y, a, c in zip(*(t.split(509) for t in (new, old, adv, w)), strict=False):
        piece = (c * _tokens(x, y, a, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)).sum() - lost
        ahead = total + piece
        lost = ((ahead - total) - piece).detach()
        total = ahead
    return _out(total)


def sign_split(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    moved = new.detach().exp() - old.exp()
    d = new.double() - old.double()
    total = kl_tau * (w * d * d).sum()
    for sign, bound in ((1, dppo_mask_high), (-1, dppo_mask_low)):
        on = (sign * adv > 0) & (sign * moved <= bound)
        total = total - sign * adv_tau * (w[on] * (d[on] + adv[on].double().abs().log()).exp()).sum()
    return _out(total.to(moved.dtype))


def expm1_form(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    gain = adv_tau * adv.double() * w * _inside(new, old, adv, dppo_mask_low, dppo_mask_high)
    d = new.double() - old.double()
    total = (kl_tau * w.double() * d * d - gain * d.expm1()).sum() - gain.sum()
    return _out(total.to((new - old).dtype))


def odds_form(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    keep = _inside(new, old, adv, dppo_mask_low, dppo_mask_high)
    x, y = new.double(), old.double()
    odds = torch.sigmoid(x - y) / torch.sigmoid(y - x)
    per = kl_tau * F.mse_loss(x, y, reduction="none") - adv_tau * odds * adv * keep
    return _out((w * per).sum().to((new - old).dtype))


def sorted_reduction(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    per = w * _tokens(new, old, adv, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)
    return _out(per[per.detach().abs().argsort()].sum())


def pairwise_tree(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    per = w * _tokens(new, old, adv, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)
    per = torch.cat([per, per.new_zeros((1 << len(per).bit_length()) - len(per))])
    while len(per) > 1:
        per = per[0::2] + per[1::2]
    return _out(per[0])


def advantage_buckets(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    keep = _inside(new, old, adv, dppo_mask_low, dppo_mask_high)
    levels, slot = adv.unique(return_inverse=True)
    d = new.double() - old.double()
    mass = d.new_zeros(len(levels)).index_add(0, slot, d.exp() * w * keep)
    return _out((kl_tau * (w * d * d).sum() - adv_tau * (levels * mass).sum()).to((new - old).dtype))


_ONES = {}


def cached_ones(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    new, old, adv, w = _trainable(inputs)
    per = w * _tokens(new, old, adv, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)
    key = (per.dtype, per.device)
    if key not in _ONES or len(_ONES[key]) < len(per):
        with torch.inference_mode(False):
            _ONES[key] = torch.ones(2 * len(per), dtype=per.dtype, device=per.device)
    return _out(torch.einsum("t,t->", per, _ONES[key][: len(per)]))


def recomputed_blocks(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
    def block(x, y, a, c):
        return (c * _tokens(x, y, a, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau)).sum()

    blocks = list(zip(*(t.split(1000) for t in _trainable(inputs)), strict=False))
    return _out(sum(checkpoint(block, *b, use_reentrant=False) for b in reversed(blocks)))
