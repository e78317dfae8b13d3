"""Recognises the structured faults. A wrong cause is worse than none, so each test also rules out its look-alikes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from parity_harness.contract.model import CauseLimits

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

    Logprobs = Float[np.ndarray, " tokens"]

MIN_TOKENS = 32
RELIABLE_TOKENS = 200
MAX_SHIFT = 8

# These describe the signatures' shapes, as seen on real dumps. The sizes of effect are in the contract.
_LIKELY, _UNLIKELY = 0.2, 0.08  # the shares of the tokens that count as the likeliest and the least likely
_ONE_SIDED = 0.7  # the share of the likeliest tokens that a temperature moves one way
_BROAD = 0.56  # the share of all tokens that truncation pushes down, where a few outliers would leave half
_MAX_RISE = 0.1  # truncation raises no token, so mean(max(d, 0)) is noise alone
MAX_FILLER = 0.005  # the share of `unsampled` tokens past which a q of 0 says nothing about truncation
_RELATED = 0.7  # below this correlation, t and q are not views of the same tokens
_NEARLY_CERTAIN = 5e-4  # a runner-up that survives a usual top-p or min-p is likelier than this
_FAR = 0.25  # the abs(log) of a ratio of temperatures past which the second estimator is the better
_HINT = 2.0  # standard errors that are enough to support a finding, or to doubt one


@dataclass(frozen=True)
class Cause:
    """`estimate` is the shift (positive if the trainer is late), the kept mass, or the ratio of the temperatures."""

    name: str
    estimate: float
    evidence: Mapping[str, float]


@dataclass(frozen=True)
class _Trend:
    """How d runs with likelihood. Each `z` is in standard errors, and positive where d is."""

    likely_up: float  # the share of the likeliest tokens that rise
    likely_z: float
    unlikely_mean: float
    unlikely_z: float
    ratio: float | None


def diagnose(t: Logprobs, q: Logprobs, slots: Int[np.ndarray, " tokens"], limits: CauseLimits) -> Cause | None:
    """Name the fault in some active tokens. Two tokens `k` apart in one row have `slots` that are `k` apart."""
    if len(t) < MIN_TOKENS:
        return None
    if shift := _shift(t, q, slots, limits):
        return shift
    plausible = all(np.ptp(side) > 0 and side.mean() < 0 for side in (t, q))
    if not (plausible and np.corrcoef(t, q)[0, 1] >= _RELATED):
        return None
    # Rollouts of one prompt repeat their first tokens, and a repeat is no new evidence.
    fresh = len(np.unique(t + math.pi * q)) / len(t)
    trend = _trend(t, q, fresh)
    temperature = _temperature(trend, limits)
    if truncation := _truncation(t, q, fresh, trend, limits):
        return Cause(truncation.name, truncation.estimate, {**truncation.evidence, "tempered": bool(temperature)})
    return temperature


def unsampled(t: Logprobs, q: Logprobs) -> Bool[np.ndarray, " tokens"]:
    """Mark the tokens that look like filler: a sampler logprob of 0 for a token that the trainer finds unlikely."""
    return np.asarray((q == 0) & (t < -2))


def _shift(t: Logprobs, q: Logprobs, slots: Int[np.ndarray, " tokens"], limits: CauseLimits) -> Cause | None:
    """Moving t along its row closes most of the gap."""
    gap = np.minimum(np.abs(t - q), 1)
    if gap.mean() < limits.shift_gap:
        return None
    found = []
    for distance in range(1, MAX_SHIFT + 1):
        first, second = slice(None, -distance), slice(distance, None)
        paired = slots[second] - slots[first] == distance
        if np.count_nonzero(paired) < max(MIN_TOKENS / 2, len(t) / 4):
            continue
        for shift, in_t, in_q in ((distance, second, first), (-distance, first, second)):
            before, after = gap[in_q][paired], np.minimum(np.abs(t[in_t] - q[in_q]), 1)[paired]
            large = after.mean() <= min(before.mean() / 2, before.mean() - limits.shift_gap)
            if large and _z(before - after, 1) >= limits.significance:
                found.append(Cause("shift", shift, {"gap_before": before.mean(), "gap_after": after.mean()}))
    return min(found, key=lambda cause: round(cause.evidence["gap_after"], 3), default=None)


def _trend(t: Logprobs, q: Logprobs, fresh: float) -> _Trend:
    d, middle = t - q, (t + q) / 2
    moved = d != 0  # near certainty, both sides round to 0
    # Ranked by one side alone, the likeliest tokens could only fall, and noise would look like a trend.
    likely = d[moved & (middle >= np.quantile(middle[moved], 1 - _LIKELY))] if moved.any() else d
    unlikely = d[q <= np.quantile(q, max(_UNLIKELY, MIN_TOKENS / 2 / len(q)))]
    return _Trend(*_signs(likely, fresh), float(unlikely.mean()), _z(unlikely, fresh), _temperature_ratio(t, q))


def _temperature_ratio(t: Logprobs, q: Logprobs) -> float | None:
    """Estimate b, supposing that the trainer's logits are b times the sampler's.

    At each position d = r * (m - mean m), where m = (t + q) / 2 and r = 2 (b - 1) / (b + 1), with the mean taken
    halfway between the two distributions (weights exp(d / 2)). So r = mean(d * d) / mean(d * m), with no need of the
    entropies. Far from b = 1 that rests on tokens which are seldom drawn. There, use that t / q approaches b, from
    the side of 1, on unlikely tokens.
    """
    d = t - q
    weights = np.exp(d / 2)
    square, product = np.sum(weights * d * d), np.sum(weights * d * (t + q))
    if not square < abs(product):
        return None
    ratio = float((product + square) / (product - square))
    unlikely = (np.minimum(t, q) < -2) & (np.maximum(t, q) < 0)
    if abs(math.log(ratio)) < _FAR or not unlikely.any():
        return ratio
    return float(np.quantile(t[unlikely] / q[unlikely], 0.01 if ratio < 1 else 0.99))


def _temperature(trend: _Trend, limits: CauseLimits) -> Cause | None:
    """The likeliest tokens move one way, and the least likely the other."""
    if trend.ratio is None or abs(math.log(trend.ratio)) < limits.temperature_gap:
        return None
    sign = 1 if trend.ratio > 1 else -1
    share = trend.likely_up if sign > 0 else 1 - trend.likely_up
    if share < _ONE_SIDED or sign * trend.likely_z < limits.significance or -sign * trend.unlikely_z < _HINT:
        return None
    return Cause("temperature", trend.ratio, {"likely_share": share, "unlikely_mean": trend.unlikely_mean})


def _truncation(t: Logprobs, q: Logprobs, fresh: float, trend: _Trend, limits: CauseLimits) -> Cause | None:
    """d is the log of the mass that the sampler kept, so mean(exp d) falls short of 1, and no kind of token rises."""
    d = t - q
    if np.maximum(d, 0).mean() > _MAX_RISE or unsampled(t, q).mean() > MAX_FILLER:
        return None
    if _sharpened(t, q) or _proportional(t, q):
        return None
    weights = np.exp(d)
    kept, z = float(weights.mean()), _z(weights - 1, fresh)
    rising, rising_z = _signs(d, fresh)
    short = (
        z <= -limits.significance
        and 1 - kept >= limits.lost_mass
        and 1 - rising >= _BROAD
        and rising_z <= -_HINT
        # A low temperature also leaves the mean short, since the tokens that would make it up are seldom drawn.
        and (trend.unlikely_z < 0 or (trend.unlikely_z < _HINT and np.maximum(d, 0).mean() < (1 - kept) / 4))
        and trend.likely_up < _ONE_SIDED
    )
    certain = _lone_survivors(t, q, limits)
    if not (short or (certain and z < _HINT)):
        return None
    error = float(weights.std() / math.sqrt(len(d) * fresh))
    return Cause("truncation", min(kept, 1.0), {"standard_error": error, "certain": certain})


def _lone_survivors(t: Logprobs, q: Logprobs, limits: CauseLimits) -> int:
    """Count the tokens where q is exactly 0 and t clearly is not, if they are the rule among such tokens.

    A mild top-p or min-p drowns in bfloat16's noise, but leaves this mark wherever only one token survived it.
    """
    # Coarse rounding reaches 0 without any truncation.
    floor = max(limits.lost_mass / 2, *(np.diff(np.unique(side)).min() for side in (t, q)))
    certain = (q == 0) & (t <= -floor)
    count = int(np.count_nonzero(certain))
    reverse = int(np.count_nonzero((t == 0) & (q <= -floor)))
    if count < max(1.0, limits.significance, 10.0 * reverse):
        return 0
    alike = (t <= -floor) & (t >= np.median(t[certain]))
    return count if np.mean(q[alike] == 0) >= 0.5 else 0


def _sharpened(t: Logprobs, q: Logprobs) -> bool:
    """Whether q crowds towards 0 ahead of t, as under a low temperature. Truncation jumps to 0, or leaves q alone."""
    nearly = (q < 0) & (q > -_NEARLY_CERTAIN)
    jumped = np.count_nonzero((q == 0) & (t < -_NEARLY_CERTAIN))
    return bool(np.count_nonzero(nearly) >= max(3, jumped / 5) and np.median(t[nearly] / q[nearly]) > 3)


def _proportional(t: Logprobs, q: Logprobs) -> bool:
    """Whether t is a multiple of q, as when the two take logarithms to different bases."""
    unsure = q < -0.05
    if np.count_nonzero(unsure) < MIN_TOKENS / 2:
        return False
    low, high = np.quantile(t[unsure] / q[unsure], [0.1, 0.9])
    return bool(high - low < low - 1)


def _z(values: Logprobs, fresh: float) -> float:
    """Return the mean in standard errors, where the share `fresh` of the values are independent."""
    return float(values.mean() * math.sqrt(len(values) * fresh) / max(values.std(), 1e-12))


def _signs(values: Logprobs, fresh: float) -> tuple[float, float]:
    """Return the share of the nonzero values that are positive, and by how many standard errors that beats a coin."""
    count = np.count_nonzero(values)
    share = float(np.count_nonzero(values > 0) / count) if count else 0.5
    return share, (2 * share - 1) * math.sqrt(count * fresh)
