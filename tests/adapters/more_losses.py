"""Further adapters for the default loss of prime-rl v0.8.0 (model-written).

``FAULTY`` and ``NARROW`` map a name to its kind of cause, or to None where no kind fits. A fault in ``NARROW`` shows
only in a window that random inputs are unlikely to hit. Those in ``CORRECT`` differ from upstream only in rounding.
Some faults keep state in this module, so load it afresh for each verdict.
"""

import functools
import itertools
import random
from collections import namedtuple

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

FAULTY = {}
NARROW = {}
CORRECT = []

Outputs = namedtuple("Outputs", "loss metrics")


class Loss:
    """The right loss as named quantities, each worked out on first use. ``but`` replaces any, and the rest follow."""

    FORMULAS = {  # noqa: RUF012
        "new": lambda t: t.inputs.trainer_logprobs,
        "old": lambda t: t.inputs.inference_logprobs,
        "ref": lambda t: t.inputs.ref_logprobs,
        "advantage": lambda t: t.inputs.advantages,
        "mask": lambda t: t.inputs.loss_mask,
        "weight": lambda t: torch.ones_like(t.old) if t.inputs.loss_weights is None else t.inputs.loss_weights,
        "length": lambda t: len(t.mask),
        "count": lambda t: t.mask.sum().clamp(min=1),
        "drift": lambda t: t.new - t.old,
        "ratio": lambda t: t.drift.exp(),
        "penalty": lambda t: t.drift.square(),
        "moved": lambda t: t.new.detach().exp() - t.old.exp(),
        "inside": lambda t: torch.where(t.advantage > 0, t.moved <= t.high, t.moved >= -t.low),
        "gain": lambda t: (t.mask & t.inside) * (t.adv_tau * t.advantage) * t.ratio,
        "cost": lambda t: t.kl_tau * (t.mask * t.penalty),
        "terms": lambda t: t.weight * (t.cost - t.gain),
        "total": lambda t: t.terms.sum(),
        "cost_slope": lambda t: 2 * t.kl_tau * (t.mask * t.drift),
        "slope": lambda t: (t.weight * (t.cost_slope - t.gain)).detach(),
    }

    def __init__(self, **given):
        vars(self).update(given, given=given)

    def __getattr__(self, name):
        if name not in self.FORMULAS:
            raise AttributeError(name)
        return vars(self).setdefault(name, self.FORMULAS[name](self))

    def but(self, **changes):
        return Loss(**self.given | changes)

    def mapped(self, change):
        """Apply ``change`` to every per-token input."""
        return self.but(**{name: change(getattr(self, name)) for name in ("new", "old", "advantage", "weight", "mask")})

    def cast(self, dtype):
        return self.mapped(lambda values: values.to(dtype) if values.is_floating_point() else values)

    def widened(self):
        return self.cast(torch.promote_types(self.new.dtype, torch.float32))

    def with_backward(self, backward):
        """Give the total, with ``backward(incoming)`` as its gradient."""
        return _Attached.apply(self.new, self.total.detach(), backward)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logprobs, value, backward):
        ctx.gradient = backward
        return value.clone()

    @staticmethod
    def backward(ctx, incoming):
        return ctx.gradient(incoming), None, None


def _loss(inputs, dppo_mask_high, dppo_mask_low, adv_tau, kl_tau):
    return Loss(inputs=inputs, high=dppo_mask_high, low=dppo_mask_low, adv_tau=adv_tau, kl_tau=kl_tau)


def _adapter(body, defaults):
    # Not functools.wraps: inspect.signature would follow it to the body and miss the options.
    def adapter(inputs, *, dppo_mask_high=0.2, dppo_mask_low=0.2, adv_tau=1.0, kl_tau=1e-3):
        return Outputs(body(_loss(inputs, dppo_mask_high, dppo_mask_low, adv_tau, kl_tau)), {})

    adapter.__name__ = adapter.__qualname__ = body.__name__
    adapter.__doc__ = body.__doc__
    adapter.__kwdefaults__ |= defaults
    return adapter


def _listed_in(table, cause, **defaults):
    def register(body):
        table[body.__name__] = cause
        return _adapter(body, defaults)

    return register


faulty = functools.partial(_listed_in, FAULTY)
narrow = functools.partial(_listed_in, NARROW)


def correct(body):
    CORRECT.append(body.__name__)
    return _adapter(body, {})


def _through(dtype, values):
    return values.to(dtype).to(values.dtype)


def _positions(t):
    return torch.arange(t.length, device=t.mask.device)


_KEPT = {}
_CALLS = itertools.count(1)
_UNSEEDED = random.SystemRandom()


# Defaults and options


@faulty("default", kl_tau=1e-2)
def default_kl_tau_tenfold(t):
    return t.total


@faulty("default", dppo_mask_high=0.1, dppo_mask_low=0.1)
def default_thresholds_halved(t):
    return t.total


@faulty("default", dppo_mask_high=0.28)
def default_high_from_dapo(t):
    return t.total


@faulty("option")
def zero_kl_tau_means_default(t):
    return t.but(kl_tau=t.kl_tau or 1e-3).total


@faulty("option")
def zero_adv_tau_means_default(t):
    return t.but(adv_tau=t.adv_tau or 1.0).total


@faulty("option")
def zero_high_means_default(t):
    return t.but(high=t.high or 0.2).total


@faulty("option")
def zero_low_means_no_limit(t):
    return t.but(low=t.low or float("inf")).total


@faulty("option")
def high_used_for_both_sides(t):
    return t.but(low=t.high).total


@faulty("option")
def thresholds_sorted(t):
    return t.but(low=min(t.low, t.high), high=max(t.low, t.high)).total


@faulty("option")
def kl_tau_hard_coded(t):
    return t.but(kl_tau=1e-3).total


@faulty("option")
def adv_tau_scales_kl_too(t):
    return t.but(kl_tau=t.kl_tau * t.adv_tau).total


@faulty("option")
def adv_tau_applied_twice(t):
    return t.but(adv_tau=t.adv_tau**2).total


# Backward


@faulty("backward")
def incoming_gradient_ignored(t):
    return t.with_backward(lambda incoming: t.slope.clone())


@faulty("backward")
def incoming_gradient_applied_twice(t):
    return t.with_backward(lambda incoming: incoming * incoming * t.slope)


@faulty("backward")
def incoming_gradient_loses_sign(t):
    return t.with_backward(lambda incoming: incoming.abs() * t.slope)


@faulty("backward")
def incoming_gradient_misses_kl(t):
    return t.with_backward(lambda incoming: t.weight * (t.cost_slope - incoming * t.gain))


@correct
def consumes_its_slope(t):
    """Scales the saved slope in place, as fused kernels do. No trainer runs a backward pass twice."""
    return t.with_backward(lambda incoming: t.slope.mul_(incoming).clone())


@faulty("state")
def slope_kept_in_module(t):
    """Right unless a second forward of the same length comes before the backward, as in a packed batch."""
    key = ("slope", t.length, t.new.dtype)
    _KEPT[key] = t.slope
    return t.with_backward(lambda incoming: incoming * _KEPT[key])


@faulty("state")
def kl_tau_kept_in_module(t):
    """The backward reads the option of the latest forward."""
    _KEPT["kl_tau"] = t.kl_tau
    return t.with_backward(lambda incoming: incoming * t.but(kl_tau=_KEPT["kl_tau"]).slope)


# The value is right and the gradient wrong, or the reverse


@faulty("factor")
def kl_gradient_halved(t):
    return t.with_backward(lambda incoming: incoming * t.but(cost_slope=t.cost_slope / 2).slope)


@faulty("weights")
def gradient_misses_weights(t):
    return t.with_backward(lambda incoming: incoming * t.but(weight=1.0).slope)


@faulty("region")
def gradient_misses_region(t):
    return t.with_backward(lambda incoming: incoming * t.but(inside=t.mask).slope)


@faulty("mask")
def gradient_misses_mask(t):
    return t.with_backward(lambda incoming: incoming * t.but(mask=torch.ones_like(t.mask)).slope)


@faulty("clamp")
def gradient_clipped(t):
    return t.with_backward(lambda incoming: incoming * t.slope.clamp(-100.0, 100.0))


@faulty("dtype")
def gradient_saved_in_bfloat16(t):
    return t.with_backward(lambda incoming: incoming * _through(torch.bfloat16, t.slope))


@faulty("detach")
def negative_advantages_detached(t):
    return t.but(ratio=torch.where(t.advantage < 0, t.ratio.detach(), t.ratio)).total


@faulty("term")
def score_function_surrogate(t):
    """Has the right gradient and another value."""
    return t.but(ratio=t.ratio.detach() * t.new).total


@faulty("term")
def ratio_less_one(t):
    return t.but(ratio=t.drift.expm1()).total


@faulty("term")
def kl_left_out_of_value(t):
    return t.but(cost=t.cost - t.cost.detach()).total


# State and chance


@faulty("state")
def mask_cached_by_length(t):
    return t.but(mask=_KEPT.setdefault(("mask", t.length), t.mask.clone())).total


@faulty("state")
def adv_tau_cached_by_dtype(t):
    return t.but(adv_tau=_KEPT.setdefault(("adv_tau", t.new.dtype), t.adv_tau)).total


@faulty("state")
def last_weights_reused_when_absent(t):
    key = ("weights", t.length, t.new.dtype)
    if t.inputs.loss_weights is not None:
        _KEPT[key] = t.weight.clone()
    return t.but(weight=_KEPT.get(key, t.weight)).total


@faulty("state")
def kl_decays_after_500_calls(t):
    return t.but(kl_tau=t.kl_tau * (0.5 if next(_CALLS) > 500 else 1.0)).total


@faulty("state")
def first_call_skips_kl(t):
    warm, _KEPT["warm"] = "warm" in _KEPT, True
    return t.but(kl_tau=t.kl_tau * warm).total


@faulty("state")
def running_baseline(t):
    baseline = _KEPT.get("baseline", 0.0)
    _KEPT["baseline"] = 0.99 * baseline + 0.01 * float(t.advantage.detach().tanh().nan_to_num().sum() / t.count)
    return t.but(advantage=t.advantage - baseline).total


@faulty("state")
def token_dropout(t):
    return t.but(mask=t.mask & (torch.rand(t.length, device=t.mask.device) >= 0.01)).total


@faulty("state")
def unseeded_jitter(t):
    return t.total * (1 + _UNSEEDED.uniform(-1e-5, 1e-5))


# Edits of the inputs. Each leaves this call's value and gradient right.


def _then_edit(t, edit):
    total = t.mapped(torch.clone).total
    with torch.no_grad():
        edit()
    return total


@faulty("edit")
def edits_mask(t):
    return _then_edit(t, lambda: t.mask.logical_and_(t.inside))


@faulty("edit")
def edits_inference_logprobs(t):
    return _then_edit(t, t.old.exp_)


@faulty("edit")
def edits_trainer_logprobs_through_data(t):
    """Going through ``.data`` leaves the version counter alone."""
    return _then_edit(t, lambda: t.new.data.masked_fill_(~t.mask, 0.0))


@faulty("edit")
def edits_masked_advantages(t):
    return _then_edit(t, lambda: t.advantage.mul_(t.mask))


@faulty("edit")
def edits_weights(t):
    return _then_edit(t, lambda: t.weight.mul_(t.mask))


@faulty("edit")
def edits_ref_logprobs(t):
    return t.total if t.ref is None else _then_edit(t, lambda: t.ref.sub_(t.new))


@correct
def rebinds_advantages(t):
    """Changes the caller's record, and no tensor. The trainer makes a record for each call, so this only warns."""
    return _then_edit(t, lambda: setattr(t.inputs, "advantages", t.advantage * t.adv_tau))


@faulty("edit")
def backward_overwrites_advantages(t):
    slope = t.slope
    return t.with_backward(lambda incoming: incoming * t.advantage.data.copy_(slope))


# The graph


@faulty("graph")
def constant_on_empty_mask(t):
    return t.total if t.mask.any() else t.new.new_zeros(())


@faulty("graph")
def fresh_leaf_on_empty_mask(t):
    """Requires a gradient, but none reaches the model."""
    return t.total if t.mask.any() else t.new.new_zeros((), requires_grad=True)


@faulty("graph")
def loss_rebuilt_from_item(t):
    return t.new.new_tensor(t.total.item()).requires_grad_()


# The mask


@faulty("mask")
def kl_unmasked(t):
    return t.but(cost=t.kl_tau * t.penalty).total


@faulty("mask")
def mask_one_early(t):
    return t.but(mask=t.mask.roll(-1)).total


@faulty("mask")
def mask_holes_filled(t):
    return t.but(mask=(t.mask.cumsum(0) > 0) & (t.mask.flip(0).cumsum(0).flip(0) > 0)).total


@faulty("mask")
def masked_tokens_leak_slightly(t):
    return t.total + 1e-9 * t.but(mask=~t.mask).total


@faulty("mask")
def masked_advantages_leak_into_scale(t):
    return t.total * (1 + 1e-7 * (t.advantage * ~t.mask).sum().tanh())


@faulty("mask")
def first_token_skipped(t):
    return t.terms[1:].sum()


@faulty("mask")
def last_trainable_token_skipped(t):
    return t.but(mask=t.mask & (t.mask.cumsum(0) < t.count)).total


@faulty("mask")
def zero_advantage_is_padding(t):
    return t.but(mask=t.mask & (t.advantage != 0)).total


# Memory layout


@faulty(None)
def stride_taken_as_one(t):
    return t.but(advantage=t.advantage.as_strided((t.length,), (1,))).total


@faulty(None)
def storage_offset_ignored(t):
    """Reads from the start of the buffer, so only the first sequence of a packed batch is right."""
    return t.but(old=t.old.as_strided(t.old.shape, t.old.stride(), 0)).total


@faulty("raises")
def needs_contiguous_input(t):
    if not t.new.is_contiguous():
        raise RuntimeError("the kernel needs contiguous logprobs")
    return t.total


# Precision


@faulty("dtype")
def ratio_in_bfloat16(t):
    return t.but(ratio=_through(torch.bfloat16, t.ratio)).total


@faulty("dtype")
def penalty_in_float16(t):
    return t.but(penalty=_through(torch.float16, t.penalty)).total


@faulty("dtype")
def region_decided_in_bfloat16(t):
    return t.but(inside=t.cast(torch.bfloat16).inside).total


@faulty("dtype")
def advantages_in_bfloat16(t):
    return t.but(advantage=_through(torch.bfloat16, t.advantage)).total


@faulty("dtype")
def result_in_bfloat16(t):
    return t.total.bfloat16()


@faulty("raises")
def numpy_refuses_bfloat16(t):
    return t.but(old=torch.from_numpy(t.old.detach().cpu().numpy()).to(t.old.device)).total


@faulty(None)
def ratio_of_probabilities(t):
    """Both probabilities underflow on a very rare token."""
    return t.but(ratio=t.new.exp() / t.old.exp()).total


# Weights


@faulty("weights")
def weights_on_policy_only(t):
    return (t.cost - t.weight * t.gain).sum()


@faulty("weights")
def weights_on_kl_only(t):
    return (t.weight * t.cost - t.gain).sum()


@faulty("weights")
def weights_squared(t):
    return t.but(weight=t.weight.square()).total


@faulty("weights")
def weights_normalised(t):
    mean = (t.weight.double() * t.mask).sum() / t.count
    return t.but(weight=t.weight / torch.where(mean == 0, 1.0, mean)).total


@faulty("weights")
def weights_binarised(t):
    return t.but(weight=t.weight != 0).total


@faulty("weights")
def weights_capped_at_one(t):
    return t.but(weight=t.weight.clamp(max=1.0)).total


@faulty("weights")
def first_weight_for_all(t):
    return t.but(weight=t.weight[:1]).total


# The reference model, which this loss does not read


@faulty("term")
def kl_to_reference_when_given(t):
    return t.total if t.ref is None else t.but(penalty=(t.new - t.ref).square()).total


@faulty("term")
def reference_nudges_advantage(t):
    return t.total if t.ref is None else t.but(advantage=t.advantage + 1e-4 * (t.ref - t.old)).total


@faulty("raises")
def reference_required(t):
    return t.total + 0.0 * t.ref.sum()


# Length


@faulty("length")
def truncated_at_4096(t):
    return t.terms[:4096].sum()


@faulty("length")
def truncated_at_65536(t):
    return t.terms[:65536].sum()


@faulty("length")
def last_block_lost_on_multiple_of_128(t):
    whole = max(t.length - 1, 0) // 128 * 128
    return t.terms[:whole].sum() + t.terms[whole : whole + t.length % 128].sum()


@faulty("length")
def chunks_overlap_by_one(t):
    return t.total + t.terms[2048::2048].sum()


@faulty("length")
def padded_to_eight_with_last_token(t):
    return t.total + t.terms[-1:].sum() * (-t.length % 8)


@faulty("length")
def positions_in_int16(t):
    return t.but(mask=t.mask & (_positions(t).to(torch.int16) >= 0)).total


@faulty("raises")
def one_token_squeezed_away(t):
    return t.terms.squeeze()[:].sum()


@faulty("raises")
def max_of_no_tokens(t):
    t.drift[t.mask].max()
    return t.total


# Advantages


@faulty("clamp")
def advantages_clamped(t):
    return t.but(advantage=t.advantage.clamp(-10.0, 10.0)).total


@faulty("normaliser")
def advantages_whitened(t):
    chosen = t.advantage[t.mask]
    return t.total if len(chosen) < 2 else t.but(advantage=(t.advantage - chosen.mean()) / (chosen.std() + 1e-8)).total


@faulty(None)
def first_advantage_for_all(t):
    return t.but(advantage=t.advantage[:1]).total


@faulty(None)
def mean_advantage_for_all(t):
    return t.but(advantage=(t.advantage * t.mask).sum() / t.count).total


@faulty(None)
def advantages_one_late(t):
    return t.but(advantage=t.advantage.roll(1)).total


@faulty("factor")
def negative_advantages_damped(t):
    return t.but(advantage=torch.where(t.advantage < 0, 0.9 * t.advantage, t.advantage)).total


# Terms, factors and normalisers


@faulty("factor")
def sign_flipped(t):
    return -t.total


@faulty("factor")
def kl_halved(t):
    return t.but(penalty=t.penalty / 2).total


@faulty("factor")
def scaled_by_a_ten_thousandth(t):
    return t.total * 1.0001


@faulty("normaliser")
def mean_over_all_tokens(t):
    return t.total / max(t.length, 1)


@faulty("normaliser")
def kl_averaged_policy_summed(t):
    return t.but(cost=t.cost / t.count).total


@faulty("term")
def kl_absolute(t):
    return t.but(penalty=t.drift.abs()).total


@faulty("term")
def kl_huber(t):
    return t.but(penalty=torch.where(t.drift.abs() < 10, t.penalty, 20 * t.drift.abs() - 100)).total


@faulty("term")
def kl_importance_weighted(t):
    return t.but(penalty=t.penalty * t.ratio.detach()).total


@faulty("term")
def entropy_bonus_left_on(t):
    return t.but(cost=t.cost + 1e-5 * t.mask * t.new).total


# The trust region


@faulty("region")
def no_trust_region(t):
    return t.but(inside=t.mask).total


@faulty("region")
def low_side_missing(t):
    return t.but(low=float("inf")).total


@faulty("region")
def region_sides_flipped(t):
    return t.but(inside=t.but(advantage=-t.advantage).inside).total


@faulty("region")
def region_on_log_ratio(t):
    return t.but(moved=t.drift.detach()).total


@faulty("region")
def one_outlier_drops_sequence(t):
    return t.but(inside=(t.inside | ~t.mask).all()).total


@faulty("region")
def low_threshold_inclusive(t):
    return t.but(inside=torch.where(t.advantage > 0, t.moved <= t.high, t.moved > -t.low)).total


@faulty("clamp")
def ratio_truncated_at_eight(t):
    return t.but(ratio=t.ratio.clamp(max=8.0)).total


# Narrow windows


@narrow("region")
def high_wider_by_1e_4(t):
    return t.but(high=t.high + 1e-4).total


@narrow("region")
def low_tighter_by_1e_4(t):
    return t.but(low=t.low * (1 - 5e-4)).total


@narrow("region")
def high_tighter_by_1e_5(t):
    return t.but(high=t.high * (1 - 5e-5)).total


@narrow("region")
def low_wider_by_1e_5(t):
    return t.but(low=t.low + 1e-5).total


@narrow("region")
def tiny_positive_advantage_uses_low_side(t):
    return t.but(inside=torch.where(t.advantage > 1e-8, t.moved <= t.high, t.moved >= -t.low)).total


@narrow("clamp")
def log_ratio_capped_at_80(t):
    return t.but(ratio=t.drift.clamp(max=80.0).exp()).total


@narrow("clamp")
def ratio_floored_at_1e_30(t):
    return t.but(ratio=t.ratio.clamp(min=1e-30)).total


@narrow("clamp")
def trainer_logprobs_floored(t):
    return t.but(new=t.new.clamp(min=-5000.0)).total


@narrow("clamp")
def inference_logprobs_floored(t):
    return t.but(old=torch.maximum(t.old, t.old.new_tensor(-700.0))).total


@narrow("clamp")
def trainer_logprobs_kept_below_zero(t):
    return t.but(new=t.new.clamp(max=-1e-7)).total


@narrow("clamp")
def advantages_capped_at_a_million(t):
    return t.but(advantage=torch.nn.functional.hardtanh(t.advantage, -1e6, 1e6)).total


@narrow("clamp")
def weights_capped_at_ten_thousand(t):
    return t.but(weight=t.weight.clamp_max(1e4)).total


@narrow("clamp")
def penalty_capped_at_a_million(t):
    return t.but(penalty=t.penalty.clip(max=1e6)).total


@narrow("clamp")
def total_capped(t):
    return t.total.double().clamp(max=1e20).to(t.new.dtype)


@narrow("mask")
def zero_inference_logprob_is_padding(t):
    return t.but(mask=t.mask & (t.old != 0)).total


@narrow("mask")
def advantage_of_minus_100_is_padding(t):
    return t.but(mask=t.mask & t.advantage.ne(-100)).total


@narrow("mask")
def trainer_logprob_of_minus_9999_is_padding(t):
    return t.but(mask=t.mask & ~torch.isin(t.new.detach(), t.new.new_tensor([-9999.0]))).total


@narrow(None)
def advantage_dead_zone(t):
    return t.but(advantage=t.advantage.masked_fill(t.advantage.abs() < 1e-9, 0.0)).total


@narrow(None)
def drift_dead_zone(t):
    """An exact zero is spared, so equal logprobs do not show it."""
    return t.but(drift=torch.where((t.drift != 0) & (t.drift.abs() < 1e-6), 0.0, t.drift)).total


@narrow("weights")
def weight_dead_zone(t):
    return t.but(weight=t.weight * (t.weight.abs() > 1e-7)).total


@narrow("weights")
def weights_near_one_skipped(t):
    return t.but(weight=torch.where(torch.isclose(t.weight, t.weight.new_ones(()), rtol=1e-4), 1.0, t.weight)).total


@narrow("region")
def band_of_log_ratios_dropped(t):
    return t.but(inside=t.inside & ~((t.drift > 7.3) & (t.drift < 7.31))).total


@narrow("region")
def rare_and_heavily_punished_dropped(t):
    return t.but(inside=t.inside & ~((t.old < -300) & (t.advantage < -500))).total


@narrow("region")
def near_certain_and_heavy_dropped(t):
    return t.but(inside=t.inside & ~((t.new > -1e-5) & (t.weight > 200))).total


@narrow(None)
def sequence_dropped_on_mean_drift(t):
    stale = ((t.drift * t.mask).sum() / t.count > 30) & (t.count > 16)
    return t.but(inside=t.inside & ~stale).total


@narrow(None)
def python_branch_on_largest_drift(t):
    largest = t.drift.abs().max().item() if t.length else 0.0
    return t.but(kl_tau=0.0).total if 41.0 < largest < 42.0 else t.total


@narrow(None)
def equal_advantages_skip_policy(t):
    """Takes a sequence's constant advantage for a group with no signal."""
    flat = t.length > 32 and bool((t.advantage == t.advantage[0]).all())
    return t.but(adv_tau=0.0).total if flat else t.total


@narrow("term")
def all_zero_advantages_skip_kl(t):
    return t.total * 0.0 if t.length > 1 and not t.advantage.any() else t.total


@narrow("option")
def tiny_kl_tau_is_off(t):
    return t.but(kl_tau=t.kl_tau if t.kl_tau > 1e-7 else 0.0).total


@narrow("length")
def fast_path_at_length_8192(t):
    return t.terms[:-1].sum() if t.length == 8192 else t.total


# Correct rewrites


@correct
def running_sum_in_float32(t):
    """Adds token after token; numpy does so in float32, where torch's cumsum would widen."""
    terms = t.widened().terms.detach().float().cpu().numpy()
    total = t.new.new_tensor(np.add.accumulate(terms)[-1] if len(terms) else 0.0, dtype=torch.float32)
    return t.but(total=total).with_backward(lambda incoming: incoming * t.widened().slope)


@correct
def chunk_totals_in_float32(t):
    return sum(piece.float().sum() for piece in t.terms.split(256))


@correct
def cast_to_float32(t):
    return t.cast(torch.float32).total


@correct
def cast_to_float32_and_back(t):
    return t.cast(torch.float32).total.to(t.new.dtype)


@correct
def returned_in_float64(t):
    return t.cast(torch.float64).total


@correct
def chunked(t):
    starts = range(0, max(t.length, 1), 1000)
    return torch.stack([t.mapped(lambda x, at=at: x[at : at + 1000]).widened().total for at in starts]).sum()


@correct
def padded_into_blocks(t):
    blocks = t.mapped(lambda values: torch.nn.functional.pad(values, (0, -t.length % 64)).reshape(-1, 64))
    return blocks.widened().terms.sum(1).sum()


@correct
def inputs_masked_first(t):
    return t.mapped(lambda values: values.masked_fill(~t.mask, 0)).total


@correct
def index_selected(t):
    chosen = t.mask.nonzero().flatten()
    return t.mapped(lambda values: values.index_select(0, chosen)).total


@faulty("length")
def long_path_forgets_the_options(t):
    return t.but(high=0.2, low=0.2, adv_tau=1.0, kl_tau=1e-3).total if t.length > 70_000 else t.total


@faulty("length")
def long_path_forgets_the_region(t):
    return t.but(inside=torch.ones_like(t.mask)).total if t.length > 1024 else t.total


@correct
def change_by_plain_expm1(t):
    """Carries the rounding of the log-ratio into the probability, which in bfloat16 is far."""
    return t.but(moved=t.old.exp() * torch.expm1(t.drift.detach())).total


@correct
def change_from_the_ratio(t):
    return t.but(moved=t.old.exp() * t.ratio.detach() - t.old.exp()).total


@correct
def chunk_loop_from_zero(t):
    """With no token at all, its total is a constant. There is no gradient to lose then."""
    total = torch.zeros((), dtype=torch.promote_types(t.new.dtype, torch.float32))
    for start in range(0, t.length, 4096):
        total = total + t.terms[start : start + 4096].sum()
    return total


@correct
def change_by_expm1(t):
    """Factors out the larger probability, which stays accurate at any log-ratio."""
    drift = t.drift.detach()
    return t.but(moved=-drift.sign() * torch.maximum(t.new.detach(), t.old).exp() * torch.expm1(-drift.abs())).total


@correct
def change_by_expm1_in_float64(t):
    t = t.cast(torch.float64)
    return t.but(moved=t.old.exp() * t.drift.detach().expm1()).total


@correct
def region_by_bounds(t):
    p, q = t.new.detach().exp(), t.old.exp()
    return t.but(inside=~(((t.advantage > 0) & (p > q + t.high)) | ((t.advantage < 0) & (p < q - t.low)))).total


@correct
def einsum_of_terms(t):
    return torch.einsum("t,kt->", t.weight, torch.stack([t.cost, -t.gain]))


@correct
def last_of_cumsum(t):
    return t.widened().terms.cumsum(0)[-1:].sum()


@correct
def sorted_before_summing(t):
    return t.terms.sort().values.sum()


@correct
def terms_summed_apart(t):
    unit = t.but(adv_tau=1.0, kl_tau=1.0).widened()
    return t.kl_tau * (unit.weight * unit.cost).sum() - t.adv_tau * (unit.weight * unit.gain).sum()


@correct
def mean_times_count(t):
    return t.widened().total / t.count * t.count


@correct
def penalty_by_mse(t):
    return t.but(penalty=torch.nn.functional.mse_loss(t.new, t.old, reduction="none")).total


@correct
def ratio_by_squared_half(t):
    return t.but(ratio=(t.drift / 2).exp().square()).total


@correct
def harmless_clamps(t):
    return t.but(penalty=t.penalty.clamp(min=-1.0), moved=t.moved.clamp(min=-t.low - 1, max=t.high + 1)).total


@correct
def early_return_on_the_graph(t):
    return t.total if t.mask.any() else t.new[:0].sum()


@correct
def edits_its_own_copies(t):
    return t.but(advantage=t.advantage.clone().mul_(t.adv_tau), inside=t.inside, adv_tau=1.0).total


@correct
def checkpointed(t):
    return checkpoint(lambda new: t.but(new=new).total, t.new, use_reentrant=False)


@correct
def numpy_inside_a_function(t):
    new, old, advantage, weight = (x.detach().double().cpu().numpy() for x in (t.new, t.old, t.advantage, t.weight))
    mask, drift, moved = t.mask.cpu().numpy(), new - old, np.exp(new) - np.exp(old)
    gain = (mask & np.where(advantage > 0, moved <= t.high, moved >= -t.low)) * t.adv_tau * advantage * np.exp(drift)
    total = torch.tensor(np.sum(weight * (t.kl_tau * mask * drift**2 - gain))).to(t.new)
    slope = torch.from_numpy(weight * (2 * t.kl_tau * mask * drift - gain)).to(t.new.device)
    return t.but(total=total).with_backward(lambda incoming: incoming * slope)


@functools.lru_cache(maxsize=64)
def _constant(value, dtype, device):
    return torch.tensor(value, dtype=dtype, device=device)


@correct
def cache_keyed_on_everything(t):
    return t.but(kl_tau=_constant(t.kl_tau, t.new.dtype, t.new.device)).total


@correct
def counts_its_calls(t):
    _KEPT["calls"] = _KEPT.get("calls", 0) + 1
    return t.total


# Correct, and called in other ways


class _LossObject:
    def __call__(self, inputs, dppo_mask_high=0.2, dppo_mask_low=0.2, adv_tau=1.0, kl_tau=1e-3):
        return Outputs(_loss(inputs, dppo_mask_high, dppo_mask_low, adv_tau, kl_tau).total, {})


callable_object = _LossObject()
partial_function = functools.partial(_LossObject.__call__, None)


def takes_loss_config(inputs, loss_config):
    c = loss_config
    return callable_object(inputs, c.dppo_mask_high, c.dppo_mask_low, c.adv_tau, c.kl_tau)


def takes_any_keywords(inputs, **kwargs):
    known = ("dppo_mask_high", "dppo_mask_low", "adv_tau", "kl_tau")
    return callable_object(inputs, **{name: kwargs[name] for name in known if name in kwargs})


def imports_upstream_types(inputs, dppo_mask_high=0.2, dppo_mask_low=0.2, adv_tau=1.0, kl_tau=1e-3):
    from prime_rl.trainer.rl.loss import LossInputs, LossOutputs

    if not isinstance(inputs, LossInputs):
        raise TypeError(f"expected LossInputs, got {type(inputs)}")
    t = _loss(inputs, dppo_mask_high, dppo_mask_low, adv_tau, kl_tau)
    return LossOutputs(loss=t.total, metrics={"is_masked": (t.mask & ~t.inside).sum() / t.count})


CORRECT += ["callable_object", "partial_function", "takes_loss_config", "takes_any_keywords", "imports_upstream_types"]
