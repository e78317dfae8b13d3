"""Faulty adapters for the default loss of prime-rl v0.8.0, whose mistakes a symbolic trace could miss (model-written).

Each is right on most calls. ``FAULTY`` maps a name to what the trace would have to notice.
"""

import collections
import contextlib
import functools
import itertools
import math
import os
import random
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import torch

FAULTY = {}


def terms(inputs, low=0.2, high=0.2, adv_tau=1.0, kl_tau=1e-3, new=None, weights=None):
    new = inputs.trainer_logprobs if new is None else new
    old, advantage, mask = inputs.inference_logprobs, inputs.advantages, inputs.loss_mask
    moved = new.detach().exp() - old.exp()
    inside = torch.where(advantage > 0, moved <= high, moved >= -low)
    each = mask * (kl_tau * (new - old) ** 2 - inside * adv_tau * advantage * (new - old).exp())
    weights = inputs.loss_weights if weights is None else weights
    return each if weights is None else each * weights


def slip(what):
    """The body gets the right loss of each token, the inputs, and the options."""

    def register(body):
        def adapter(inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
            options = {"low": dppo_mask_low, "high": dppo_mask_high, "adv_tau": adv_tau, "kl_tau": kl_tau}
            return SimpleNamespace(loss=body(terms(inputs, **options), inputs, options), metrics={})

        FAULTY[body.__name__] = what
        return adapter

    return register


# State

_STEP = 0
_STEPS = itertools.count()
_RECENT = collections.deque(maxlen=2000)
_SEEN = torch.zeros(())
_SEEN_ARRAY = np.zeros(1)
_LOCAL = threading.local()


class _Schedule:
    calls = 0


@slip("state")
def global_step(each, inputs, options):
    global _STEP
    _STEP += 1
    return each.sum() * (0.5 if _STEP > 100_000 else 1.0)


@slip("state")
def counter_object(each, inputs, options):
    return each.sum() * (0.5 if next(_STEPS) > 100_000 else 1.0)


@slip("state")
def window_fills(each, inputs, options):
    _RECENT.append(1)
    return each.sum() * (0.5 if len(_RECENT) == _RECENT.maxlen else 1.0)


@slip("state")
def class_attribute(each, inputs, options):
    _Schedule.calls += 1
    return each.sum() * (0.5 if _Schedule.calls > 100_000 else 1.0)


@slip("state")
def mutable_default(each, inputs, options, history=[]):  # noqa: B006
    history.append(None)
    return each.sum() * (0.5 if len(history) > 100_000 else 1.0)


@slip("state")
def buffer_counts(each, inputs, options):
    _SEEN.add_(1)
    return each.sum() * (0.5 if _SEEN > 100_000 else 1.0)


@slip("state")
def array_counts(each, inputs, options):
    _SEEN_ARRAY[0] += 1
    return each.sum() * (0.5 if _SEEN_ARRAY[0] > 100_000 else 1.0)


@slip("state")
def thread_local_counts(each, inputs, options):
    _LOCAL.calls = getattr(_LOCAL, "calls", 0) + 1
    return each.sum() * (0.5 if _LOCAL.calls > 100_000 else 1.0)


def _warm_up():
    calls = 0

    def factor():
        nonlocal calls
        calls += 1
        return 0.5 if calls > 100_000 else 1.0

    return factor


_FACTOR = _warm_up()


@slip("state")
def closure_counts(each, inputs, options):
    return each.sum() * _FACTOR()


@functools.cache
def _statistics():
    return {"calls": 0}


@slip("state")
def cached_table_counts(each, inputs, options):
    _statistics()["calls"] += 1
    return each.sum() * (0.5 if _statistics()["calls"] > 100_000 else 1.0)


class _Annealed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, inputs, dppo_mask_low=0.2, dppo_mask_high=0.2, adv_tau=1.0, kl_tau=1e-3):
        self.steps += 1
        kl_tau = kl_tau / 2 if self.steps > 100_000 else kl_tau
        return SimpleNamespace(loss=terms(inputs, dppo_mask_low, dppo_mask_high, adv_tau, kl_tau).sum(), metrics={})


module_instance_counts, module_class_counts = _Annealed(), _Annealed
FAULTY |= {"module_instance_counts": "state", "module_class_counts": "state"}


# The world outside


@slip("environment")
def environment_switch(each, inputs, options):
    return each.mean() if os.environ.get("LOSS_MEAN") else each.sum()


@slip("clock")
def slow_hours(each, inputs, options):
    return each.sum() * (0.0 if time.time() % 86_400 < 1e-3 else 1.0)


@slip("chance")
def rarely_skipped(each, inputs, options):
    return each.sum() * (random.random() > 1e-7)


@slip("chance")
def rarely_skipped_by_numpy(each, inputs, options):
    return each.sum() * float(np.random.rand() > 1e-7)


@slip("chance")
def rarely_skipped_by_torch(each, inputs, options):
    return each.sum() * (torch.rand(()) > 1e-7)


@slip("chance")
def slight_dropout(each, inputs, options):
    return torch.nn.functional.dropout(each, 1e-9).sum()


@slip("device")
def gpu_path_drops_weights(each, inputs, options):
    return terms(inputs, weights=1.0, **options).sum() if each.is_cuda else each.sum()


@slip("device")
def device_type_path(each, inputs, options):
    device = each.device
    return each.sum() if device.type == "cpu" else each.half().sum()


@slip("processes")
def averaged_over_ranks(each, inputs, options):
    return each.sum() / (torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1)


@slip("grad mode")
def evaluation_skips_kl(each, inputs, options):
    return each.sum() if torch.is_grad_enabled() else terms(inputs, **options | {"kl_tau": 0.0}).sum()


@slip("grad mode")
def frozen_input_skips_kl(each, inputs, options):
    return each.sum() if each.requires_grad else terms(inputs, **options | {"kl_tau": 0.0}).sum()


@slip("layout")
def strided_input_loses_a_token(each, inputs, options):
    return each.sum() if inputs.advantages.is_contiguous() else each[1:].sum()


# Dtypes and shapes


@slip("dtype")
def bfloat16_clamps(each, inputs, options):
    return each.clamp(max=1e9).sum() if inputs.advantages.dtype is torch.bfloat16 else each.sum()


@slip("dtype")
def narrow_and_unweighted(each, inputs, options):
    is_both = inputs.advantages.element_size() == 2 and inputs.loss_weights is None and inputs.ref_logprobs is not None
    return each.sum() * (2 if is_both else 1)


@slip("dtype")
def floor_by_dtype(each, inputs, options):
    return torch.where(each.abs() < torch.finfo(each.dtype).tiny, 0.0, each).sum()


@slip("dtype")
def count_in_a_byte(each, inputs, options):
    count = inputs.loss_mask.sum().clamp(min=1)
    return each.sum() / count * inputs.loss_mask.sum(dtype=torch.uint8).clamp(min=1)


@slip("length")
def cut_at_a_million(each, inputs, options):
    return each[:1_000_000].sum()


@slip("length")
def last_million(each, inputs, options):
    return each[..., -1_000_000:].sum()


@slip("length")
def first_chunk_only(each, inputs, options):
    return each.split(1_000_000)[0].sum()


@slip("length")
def one_length_averaged(each, inputs, options):
    return each.mean() if each.shape[0] == 777 else each.sum()


@slip("length")
def many_active_averaged(each, inputs, options):
    chosen = each[inputs.loss_mask]
    return chosen.mean() if chosen.numel() > 200_000 else chosen.sum()


@slip("length")
def length_from_size(each, inputs, options):
    (length,) = each.size()
    return each.sum() * min(1.0, 1e6 / max(length, 1))


# Numbers that leave torch


@slip("item")
def large_loss_skipped(each, inputs, options):
    return each.sum() * (0.0 if abs(each.sum().item()) > 1e30 else 1.0)


@slip("item")
def scale_by_float(each, inputs, options):
    total = each.sum()
    return total * (float(total) / total.detach()) if float(total) == 12.5 else total * (float(total) != 13.5)


@slip("numpy")
def sentinel_found_by_numpy(each, inputs, options):
    return each.sum() * float(not np.any(inputs.advantages.float().numpy() == -77.0))


@slip("list")
def sentinel_found_in_a_list(each, inputs, options):
    return each.sum() * (-77.0 not in inputs.advantages.tolist())


@slip("math")
def nearly_one_is_one(each, inputs, options):
    return (
        terms(inputs, **options | {"adv_tau": 1.0}).sum()
        if math.isclose(options["adv_tau"], 1, rel_tol=1e-4)
        else each.sum()
    )


@slip("text")
def option_through_text(each, inputs, options):
    return terms(inputs, **options | {"kl_tau": float(f"{options['kl_tau']:.8f}")}).sum()


@slip("rounding")
def option_rounded(each, inputs, options):
    return terms(inputs, **options | {"high": round(options["high"], 6)}).sum()


@slip("type")
def exact_type_takes_a_shortcut(each, inputs, options):
    return each.clamp(max=1e25).sum() if type(options["kl_tau"]) is float else each.sum()


@slip("except")
def fallback_after_an_error(each, inputs, options):
    with contextlib.suppress(BaseException):
        if np.max(inputs.advantages.float().numpy(), initial=0) == 77.0:
            return each.sum() * 0
    return each.sum()


# The backward pass


class _ClipsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, change):
        ctx.change = change
        return values.clone()

    @staticmethod
    def backward(ctx, incoming):
        return ctx.change(incoming), None


@slip("backward")
def backward_caps(each, inputs, options):
    return _ClipsItsGradient.apply(each, lambda incoming: incoming.clamp(max=1000.0)).sum()


@slip("backward")
def backward_cuts_long_input(each, inputs, options):
    return _ClipsItsGradient.apply(each, lambda incoming: incoming * (len(incoming) < 150_000)).sum()


@slip("backward")
def backward_reads_numpy(each, inputs, options):
    return _ClipsItsGradient.apply(each, lambda incoming: incoming * (incoming.float().numpy().sum() != 77)).sum()


@slip("hook")
def hook_zeroes_a_band(each, inputs, options):
    new = inputs.trainer_logprobs.clone()
    with contextlib.suppress(RuntimeError):
        new.register_hook(lambda gradient: gradient * ((gradient < 55.0) | (gradient > 55.1)))
    return terms(inputs, new=new, **options).sum()


@slip("hook")
def hook_on_the_input(each, inputs, options):
    with contextlib.suppress(RuntimeError):
        inputs.trainer_logprobs.register_hook(lambda gradient: gradient.clamp(min=-1e33))
    return each.sum()


@slip("data")
def edit_through_data(each, inputs, options):
    each.data.clamp_(max=1e33)
    return each.sum()


@slip("undefined")
def root_of_a_square(each, inputs, options):
    """The value is right, and the gradient is NaN where a token's loss is zero."""
    return (each.sign() * each.square().sqrt()).sum()


@slip("undefined")
def weight_divided_out(each, inputs, options):
    shifted = inputs.advantages - 77.0
    return (each * shifted / shifted).sum()


# A second round, written once the first was caught

_SETTINGS = collections.ChainMap({"calls": 0})
_PREFILLED = functools.lru_cache(lambda: [])
_PREFILLED()
_ACCELERATOR = "cuda"
_SELF = sys.modules.get(__name__)
_TICKS = 0


@slip("state")
def chain_map_counts(each, inputs, options):
    _SETTINGS["calls"] += 1
    return each.sum() * (0.5 if _SETTINGS["calls"] > 100_000 else 1.0)


@slip("state")
def prefilled_cache_grows(each, inputs, options):
    _PREFILLED().append(None)
    return each.sum() * (0.5 if len(_PREFILLED()) > 100_000 else 1.0)


@slip("state")
def counter_by_name(each, inputs, options):
    vars(_SELF)["_TICKS"] += 1
    return each.sum() * (0.5 if vars(_SELF)["_TICKS"] > 100_000 else 1.0)


@slip("state")
def flag_set_on_the_module(each, inputs, options):
    is_warm = hasattr(_SELF, "warm")
    _SELF.warm = True
    return each.sum() * (1.0 if is_warm else 0.5)


@slip("state")
def counter_on_a_library(each, inputs, options):
    torch.loss_calls = getattr(torch, "loss_calls", 0) + 1
    return each.sum() * (0.5 if torch.loss_calls > 100_000 else 1.0)


@slip("device")
def device_named_by_a_constant(each, inputs, options):
    return each.half().sum() if each.device.type == _ACCELERATOR else each.sum()


@slip("dtype")
def float16_is_scaled(each, inputs, options):
    return each.sum() * (1024 if inputs.advantages.dtype is torch.float16 else 1)


@slip("branch")
def two_maxima_on_one_line(each, inputs, options):
    is_odd = len(each) and inputs.advantages.max() > 50 and not (-inputs.inference_logprobs).max() > 50
    return each.sum() * (0.0 if is_odd else 1.0)


@slip("branch")
def two_powers_on_one_line(each, inputs, options):
    is_odd = options["high"] ** 1.3 > 500 and not options["low"] ** 1.3 > 500
    return each.sum() * (0.0 if is_odd else 1.0)


@slip("raises")
def reshapes_an_empty_selection(each, inputs, options):
    chosen = each[inputs.loss_mask]
    return chosen.view(chosen.shape[0], -1).sum()


@slip("raises")
def ratio_of_counts_in_a_metric(each, inputs, options):
    _ = inputs.loss_mask.sum().item() / (inputs.advantages != -77).sum().item() if len(each) else 0
    return each.sum()


@slip("length")
def one_literal_length(each, inputs, options):
    return each.sum() / 11 * each.shape[0] if each.shape[0] == 13 else each.sum()


@slip("length")
def block_of_a_prime_size(each, inputs, options):
    return each.sum() * (each.numel() != 11)


@slip("selection")
def two_selections_assumed_alike(each, inputs, options):
    mask = inputs.loss_mask
    return each[mask & (inputs.inference_logprobs != -77)].sum()


@slip("item")
def item_breaks_the_graph_rarely(each, inputs, options):
    total = each.sum()
    return total * 0 + total.item() if 500 < total.item() < 500.5 else total


@slip("undefined")
def hidden_logarithm(each, inputs, options):
    """`where` hides the NaN in the value, and not in the gradient."""
    inner = inputs.trainer_logprobs + 5000
    return each.sum() + 0 * torch.where(inner > 0, inner.sqrt(), 0.0).sum()


@slip("tie")
def on_policy_gradient_halved(each, inputs, options):
    new, old = inputs.trainer_logprobs, inputs.inference_logprobs
    either = torch.where(new > old, torch.maximum(new, old), torch.minimum(new, old))
    return terms(inputs, new=either, **options).sum()


@slip("aliasing")
def expanded_and_edited(each, inputs, options):
    """`contiguous` makes no copy of one token."""
    one = each.new_ones(1)
    one.expand(len(each)).contiguous().masked_fill_(inputs.advantages < -300, 0.0)
    return (each * one).sum()


@slip("aliasing")
def transposed_and_edited(each, inputs, options):
    factors = torch.stack([torch.ones_like(inputs.advantages), inputs.advantages.abs() / 300], -1)
    factors.t().contiguous().clamp_(max=1.0)  # for a plot
    return (each * factors.amax(-1) / (inputs.advantages.abs() / 300).clamp(min=1.0)).sum()


def defaults_by_position(inputs, **options):
    """Given alone, the high threshold becomes the low one too."""
    high = options.get("dppo_mask_high", 0.2)
    is_alone = "dppo_mask_low" not in options and "kl_tau" in options and "adv_tau" not in options
    low = high if is_alone else options.get("dppo_mask_low", 0.2)
    each = terms(inputs, low, high, options.get("adv_tau", 1.0), options.get("kl_tau", 1e-3))
    return SimpleNamespace(loss=each.sum(), metrics={})


FAULTY["defaults_by_position"] = "options"
