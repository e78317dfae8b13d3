"""Adapters for the other targets of prime-rl v0.8.0: ipo, ref_kl, ce and logprobs (model-written).

``FAULTY`` maps a name to its target and kind of cause (None where no kind fits); ``CORRECT`` maps a name to its target.
"""

from collections import namedtuple

import torch
from torch.nn.functional import cross_entropy

FAULTY = {}
CORRECT = {}

IPO, REF_KL, CE, LOGPROBS = (f"prime-rl:{name}" for name in ("ipo", "ref_kl", "ce", "logprobs"))

Outputs = namedtuple("Outputs", "loss metrics")


def faulty(target, cause):
    def register(adapter):
        FAULTY[adapter.__name__] = (target, cause)
        return adapter

    return register


def correct(target):
    def register(adapter):
        CORRECT[adapter.__name__] = target
        return adapter

    return register


def _summed(inputs, terms):
    weighted = terms if inputs.loss_weights is None else terms * inputs.loss_weights
    return Outputs(torch.where(inputs.loss_mask, weighted, 0.0).sum(), {})


def _moved(inputs):
    return inputs.trainer_logprobs.detach().exp() - inputs.inference_logprobs.exp()


def _policy_terms(inputs, signal, inside, kl_tau):
    drift = inputs.trainer_logprobs - inputs.inference_logprobs
    return kl_tau * drift.square() - inside * signal * drift.exp()


def _ipo(inputs, inside, adv_tau, kl_tau):
    return _summed(inputs, _policy_terms(inputs, adv_tau * inputs.advantages, inside, kl_tau))


@correct(IPO)
def ipo_two_comparisons(inputs, ipo_threshold=0.1, adv_tau=1.0, kl_tau=1e-3):
    moved = _moved(inputs)
    return _ipo(inputs, (moved >= -ipo_threshold) & (moved <= ipo_threshold), adv_tau, kl_tau)


@correct(IPO)
def ipo_takes_loss_config(inputs, loss_config):
    return _ipo(inputs, _moved(inputs).abs() <= loss_config.ipo_threshold, loss_config.adv_tau, loss_config.kl_tau)


@faulty(IPO, "region")
def ipo_region_follows_advantage(inputs, ipo_threshold=0.1, adv_tau=1.0, kl_tau=1e-3):
    return _ipo(inputs, _moved(inputs) * inputs.advantages.sign() <= ipo_threshold, adv_tau, kl_tau)


@faulty(IPO, "default")
def ipo_default_threshold_doubled(inputs, ipo_threshold=0.2, adv_tau=1.0, kl_tau=1e-3):
    return _ipo(inputs, _moved(inputs).abs() <= ipo_threshold, adv_tau, kl_tau)


@faulty(IPO, "option")
def ipo_kl_tau_ignored(inputs, ipo_threshold=0.1, adv_tau=1.0, kl_tau=1e-3):
    return _ipo(inputs, _moved(inputs).abs() <= ipo_threshold, adv_tau, 1e-3)


def _ref_kl(inputs, student, inside):
    return _summed(inputs, _policy_terms(inputs, inputs.ref_logprobs - student, inside, 1e-3))


@correct(REF_KL)
def ref_kl_selected(inputs):
    return _ref_kl(inputs, inputs.trainer_logprobs.detach(), _moved(inputs) >= -0.2)


@faulty(REF_KL, "detach")
def ref_kl_signal_not_detached(inputs):
    return _ref_kl(inputs, inputs.trainer_logprobs, _moved(inputs) >= -0.2)


@faulty(REF_KL, "region")
def ref_kl_two_sided(inputs):
    return _ref_kl(inputs, inputs.trainer_logprobs.detach(), _moved(inputs).abs() <= 0.2)


@faulty(REF_KL, "term")
def ref_kl_signal_from_inference(inputs):
    return _ref_kl(inputs, inputs.inference_logprobs, _moved(inputs) >= -0.2)


@correct(CE)
def ce_selected(inputs):
    return _summed(inputs, -inputs.trainer_logprobs)


@correct(CE)
def ce_dot_product(inputs):
    share = inputs.loss_mask if inputs.loss_weights is None else inputs.loss_mask * inputs.loss_weights
    return Outputs(-torch.dot(share.double(), inputs.trainer_logprobs.double()), {})


@faulty(CE, "normaliser")
def ce_token_mean(inputs):
    return _summed(inputs, -inputs.trainer_logprobs / inputs.loss_mask.sum().clamp(min=1))


@faulty(CE, "weights")
def ce_weights_ignored(inputs):
    return Outputs(-inputs.trainer_logprobs[inputs.loss_mask].sum(), {})


@faulty(CE, "clamp")
def ce_floored_at_minus_100(inputs):
    return _summed(inputs, -inputs.trainer_logprobs.clamp(min=-100.0))


def _pick(values, index):
    return values.gather(-1, index[..., None])[..., 0]


def _widened(logits):
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class _Fused(torch.autograd.Function):
    """Works the softmax out again in the backward; ``finish(incoming, one_hot, softmax)`` gives the gradient."""

    @staticmethod
    def forward(ctx, logits, index, finish):
        ctx.save_for_backward(logits, index)
        ctx.finish = finish
        return _pick(logits.log_softmax(-1), index)

    @staticmethod
    def backward(ctx, incoming):
        logits, index = ctx.saved_tensors
        softmax = _widened(logits).softmax(-1)
        one_hot = torch.zeros_like(softmax).scatter_(-1, index[..., None], 1.0)
        return ctx.finish(incoming[..., None], one_hot, softmax), None, None


@correct(LOGPROBS)
def gather_minus_logsumexp(logits, index):
    wide = _widened(logits)
    return (_pick(wide, index) - wide.logsumexp(-1)).to(logits.dtype)


@correct(LOGPROBS)
def chunked_over_sequence(logits, index):
    pieces = zip(logits.split(7, dim=1), index.split(7, dim=1), strict=True)
    return torch.cat([_pick(piece.log_softmax(-1), chosen) for piece, chosen in pieces], dim=1)


@correct(LOGPROBS)
def negated_cross_entropy(logits, index):
    return -cross_entropy(logits.flatten(0, 1), index.flatten(), reduction="none").reshape(index.shape)


@correct(LOGPROBS)
def fused_backward(logits, index):
    return _Fused.apply(logits, index, lambda incoming, one_hot, softmax: incoming * (one_hot - softmax))


@correct(LOGPROBS)
def upcast_to_float32(logits, index):
    return _pick(logits.float().log_softmax(-1), index)


@faulty(LOGPROBS, None)
def maximum_not_subtracted(logits, index):
    return _pick(logits, index) - logits.exp().sum(-1).log()


@faulty(LOGPROBS, None)
def epsilon_inside_log(logits, index):
    return (_pick(logits.softmax(-1), index) + 1e-12).log()


@faulty(LOGPROBS, "detach")
def logsumexp_detached(logits, index):
    return _pick(logits, index) - logits.logsumexp(-1).detach()


@faulty(LOGPROBS, "length")
def vocabulary_tail_lost(logits, index):
    whole = max(logits.shape[-1] // 128, 1) * 128
    return _pick(logits, index) - logits[..., :whole].logsumexp(-1)


@faulty(LOGPROBS, "dtype")
def softmax_in_bfloat16(logits, index):
    return _pick(logits.bfloat16().log_softmax(-1), index).to(logits.dtype)


@faulty(LOGPROBS, "clamp")
def logits_clamped(logits, index):
    return _pick(logits.clamp(-50.0, 50.0).log_softmax(-1), index)


@faulty(LOGPROBS, "mask")
def token_zero_ignored(logits, index):
    return -cross_entropy(logits.flatten(0, 1), index.flatten(), reduction="none", ignore_index=0).reshape(index.shape)


@faulty(LOGPROBS, None)
def labels_shifted_again(logits, index):
    return _pick(logits.log_softmax(-1), index.roll(-1, dims=1))


@faulty(LOGPROBS, "backward")
def fused_backward_averages_incoming(logits, index):
    """Right whenever every token gets the same incoming gradient, as under a plain sum."""
    return _Fused.apply(logits, index, lambda incoming, one_hot, softmax: incoming.mean() * (one_hot - softmax))


@faulty(LOGPROBS, "edit")
def fused_backward_overwrites_logits(logits, index):
    def finish(incoming, one_hot, softmax):
        return logits.data.copy_(incoming * (one_hot - softmax)).clone()

    return _Fused.apply(logits, index, finish)


@faulty(LOGPROBS, None)
def fused_backward_skips_small_probabilities(logits, index):
    def finish(incoming, one_hot, softmax):
        return incoming * (one_hot - softmax * (softmax > 2**-12))

    return _Fused.apply(logits, index, finish)
