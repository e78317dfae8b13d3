"""Twenty faulty and six correct adapters for the default loss of prime-rl v0.8.0 (model-written).

Per token, with d = trainer - inference log-probability and A the advantage, the target is

    weight * (kl_tau * d^2 * [trainable] - adv_tau * A * exp(d) * [trainable and inside])

summed over the sequence. ``FAULTY`` maps a name to its kind of cause; those in ``CORRECT`` differ only in rounding.
Each adapter returns a bare tensor, and takes two options that upstream lacks.
"""

from collections import namedtuple

import torch

FAULTY = {}
CORRECT = []

Options = namedtuple("Options", "high low adv_tau kl_tau")
Tokens = namedtuple("Tokens", "drift ratio penalty moved advantage trainable inside weight")


def _adapter(body):
    # Not functools.wraps: inspect.signature would follow it to the body and miss the options.
    def adapter(
        inputs, *, alpha_sdpo=0.0, beta_dpo=0.0, dppo_mask_high=0.2, dppo_mask_low=0.2, adv_tau=1.0, kl_tau=1e-3
    ):
        return body(inputs, Options(dppo_mask_high, dppo_mask_low, adv_tau, kl_tau))

    adapter.__name__ = adapter.__qualname__ = body.__name__
    adapter.__doc__ = body.__doc__
    return adapter


def faulty(cause):
    def register(body):
        FAULTY[body.__name__] = cause
        return _adapter(body)

    return register


def correct(body):
    CORRECT.append(body.__name__)
    return _adapter(body)


def _inside(moved, advantage, o):
    rewarded = advantage > 0
    return (rewarded & (moved <= o.high)) | (~rewarded & (moved >= -o.low))


def _tokens(inputs, o, dtype=None):
    def cast(values):
        return values if dtype is None else values.to(dtype)

    new, old, advantage = cast(inputs.trainer_logprobs), cast(inputs.inference_logprobs), cast(inputs.advantages)
    drift = new - old
    moved = new.detach().exp() - old.exp()
    weight = torch.ones_like(advantage) if inputs.loss_weights is None else cast(inputs.loss_weights)
    inside = _inside(moved, advantage, o)
    return Tokens(drift, drift.exp(), drift.square(), moved, advantage, inputs.loss_mask, inside, weight)


def _gain(t, o):
    return (t.advantage * o.adv_tau) * (t.trainable & t.inside) * t.ratio


def _cost(t, o):
    return t.penalty * t.trainable * o.kl_tau


def _terms(t, o):
    return t.weight * (_cost(t, o) - _gain(t, o))


def _total(t, o, **changes):
    return _terms(t._replace(**changes), o).sum()


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logprobs, value, slope):
        ctx.save_for_backward(slope)
        return value.clone()

    @staticmethod
    def backward(ctx, incoming):
        return incoming * ctx.saved_tensors[0], None, None


_FIRST_SETTINGS = {}


@faulty("factor")
def kl_sign_flipped(inputs, o):
    return _total(_tokens(inputs, o), o._replace(kl_tau=-o.kl_tau))


@faulty("normaliser")
def token_mean(inputs, o):
    return _total(_tokens(inputs, o), o) / inputs.loss_mask.sum().clamp(min=1)


@faulty("region")
def two_sided_region(inputs, o):
    t = _tokens(inputs, o)
    return _total(t, o, inside=(t.moved <= o.high) & (t.moved >= -o.low))


@faulty("region")
def region_on_ratio(inputs, o):
    t = _tokens(inputs, o)
    return _total(t, o, inside=_inside(t.ratio - 1, t.advantage, o))


@faulty("mask")
def mask_off_by_one(inputs, o):
    t = _tokens(inputs, o)
    return _total(t, o, trainable=torch.cat([t.trainable.new_zeros(1), t.trainable])[:-1])


@faulty("option")
def thresholds_swapped(inputs, o):
    return _total(_tokens(inputs, o._replace(high=o.low, low=o.high)), o)


@faulty("option")
def adv_tau_ignored(inputs, o):
    return _total(_tokens(inputs, o), o._replace(adv_tau=1.0))


@faulty("weights")
def weights_ignored(inputs, o):
    t = _tokens(inputs, o)
    return _total(t, o, weight=torch.ones_like(t.weight))


@faulty("detach")
def ratio_detached(inputs, o):
    t = _tokens(inputs, o)
    return _total(t, o, ratio=t.ratio.detach())


@faulty("detach")
def kl_detached(inputs, o):
    t = _tokens(inputs, o)
    return _total(t, o, penalty=t.penalty.detach())


@faulty("term")
def kl_k3_estimator(inputs, o):
    """Twice the k3 estimator equals the square only to second order."""
    t = _tokens(inputs, o)
    return _total(t, o, penalty=2 * (torch.expm1(-t.drift) + t.drift))


@faulty("term")
def kl_on_kept_only(inputs, o):
    t = _tokens(inputs, o)
    return _total(t, o, penalty=t.penalty * t.inside)


@faulty("clamp")
def log_ratio_clamped(inputs, o):
    t = _tokens(inputs, o)
    drift = t.drift.clamp(-20.0, 20.0)
    return _total(t, o, ratio=drift.exp(), penalty=drift.square())


@faulty(None)
def epsilon_in_ratio(inputs, o):
    ratio = inputs.trainer_logprobs.exp() / (inputs.inference_logprobs.exp() + 1e-10)
    return _total(_tokens(inputs, o), o, ratio=ratio)


@faulty("region")
def threshold_inclusive(inputs, o):
    t = _tokens(inputs, o)
    return _total(t, o, inside=torch.where(t.advantage > 0, t.moved < o.high, t.moved > -o.low))


@faulty("length")
def tail_chunk_lost(inputs, o):
    terms = _terms(_tokens(inputs, o), o)
    return terms[: max(len(terms) // 1024, 1) * 1024].sum()


@faulty("mask")
def empty_mask_nan(inputs, o):
    chosen = _terms(_tokens(inputs, o), o)[inputs.loss_mask]
    return chosen.mean() * len(chosen)


@faulty("dtype")
def narrow_running_total(inputs, o):
    """A bfloat16 running total stalls on a long sequence."""
    terms = _terms(_tokens(inputs, o), o)
    if terms.dtype != torch.bfloat16:
        return terms.sum()
    total = terms.new_zeros(())
    for piece in terms.split(8):
        total = total + piece.sum()
    return total


@faulty("edit")
def scales_advantages_in_place(inputs, o):
    t = _tokens(inputs, o)
    inputs.advantages.mul_(o.adv_tau)
    return _total(t, o._replace(adv_tau=1.0))


@faulty("state")
def first_kl_tau_cached(inputs, o):
    return _total(_tokens(inputs, o), o._replace(kl_tau=_FIRST_SETTINGS.setdefault("kl_tau", o.kl_tau)))


@correct
def select_with_where(inputs, o):
    t = _tokens(inputs, o)
    gain = torch.where(t.inside, o.adv_tau * (t.ratio * t.advantage), 0.0)
    return torch.where(t.trainable, t.weight * (o.kl_tau * t.penalty - gain), 0.0).sum()


@correct
def boolean_indexing(inputs, o):
    return _total(Tokens(*(field[inputs.loss_mask] for field in _tokens(inputs, o))), o)


@correct
def reversed_sum(inputs, o):
    return _terms(_tokens(inputs, o), o).flip(0).sum()


@correct
def upcast_float64(inputs, o):
    return _total(_tokens(inputs, o, torch.float64), o).to(inputs.trainer_logprobs.dtype)


@correct
def dot_product(inputs, o):
    t = _tokens(inputs, o)
    return torch.dot(t.weight, _cost(t, o) - _gain(t, o))


@correct
def hand_written_backward(inputs, o):
    with torch.no_grad():
        t = _tokens(inputs, o)
        value = _total(t, o)
        slope = t.weight * (2 * o.kl_tau * t.drift * t.trainable - _gain(t, o))
    return _Fused.apply(inputs.trainer_logprobs, value, slope)
