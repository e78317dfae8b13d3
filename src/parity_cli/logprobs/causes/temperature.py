"""A temperature mismatch: the trainer's logits are b times the sampler's."""

import math

import numpy as np

from parity_cli.logprobs.causes.model import HINT, RELIABLE_TOKENS, Cause, Pairs, rising
from parity_harness.contract.model import CauseLimits

# A temperature moves all of the likeliest tokens one way. 4-bit weights, and even float16, move up to 80%.
_ONE_SIDED = 0.85
# How much of mean(d^2) must follow from likelihood: 0.45 or more under a temperature, and 0.25 under 4-bit weights.
_EXPLAINED = 0.35
# Below this mean abs(d), bfloat16's rounding may be most of the gap, and less need be explained.
_ROUNDING, _EXPLAINED_BESIDE_ROUNDING = 0.06, 0.15
# The abs(log b) past which the second estimator is the better.
_FAR = 0.25


def find_temperature(pairs: Pairs, limits: CauseLimits) -> Cause | None:
    """The likeliest tokens move one way, and d tilts the other way as tokens get less likely. The estimate is b."""
    sharper = rising(pairs.likeliest) > 0.5
    sign = 1 if sharper else -1
    share = rising(sign * pairs.likeliest)
    if share < _ONE_SIDED or sign * pairs.sign_z(pairs.likeliest) < limits.significance:
        return None
    # Truncation on top of a temperature can keep d from crossing 0, and the tilt must then be certain.
    if sign * _tilt(pairs) < (HINT if _crosses_zero(pairs, sign) else limits.significance):
        return None
    explained = np.mean(pairs.band_means(pairs.d) ** 2) / np.mean(pairs.d**2)
    if explained < (_EXPLAINED if np.abs(pairs.d).mean() > _ROUNDING else _EXPLAINED_BESIDE_ROUNDING):
        return None
    ratio = _ratio(pairs, sharper=sharper)
    if ratio is None or sign * math.log(ratio) < limits.temperature_gap:
        return None
    return Cause("temperature", ratio, {"likely_share": share})


def _tilt(pairs: Pairs) -> float:
    """Return, in standard errors, how d rises with likelihood over the tokens that are far from certain."""
    unsure = pairs.middle < min(-0.5, np.median(pairs.middle))
    if np.count_nonzero(unsure) < 2:
        return 0.0
    middle, d = pairs.middle[unsure], pairs.d[unsure]
    return float(np.nan_to_num(np.corrcoef(middle, d)[0, 1]) * math.sqrt(len(d) * pairs.fresh))


def _crosses_zero(pairs: Pairs, sign: int) -> bool:
    """Whether some unlikely tokens move against the likeliest, by more than rounding. Under truncation none do."""
    unlikely = sign * pairs.d[pairs.bands <= pairs.bands.max() // 10]
    return bool(np.maximum(-unlikely, 0).mean() > np.maximum(unlikely, 0).mean() / 2)


def _ratio(pairs: Pairs, *, sharper: bool) -> float | None:
    """Estimate b.

    At each position d = r * (m - mean m), where m = (t + q) / 2 and r = 2 (b - 1) / (b + 1), with the mean taken
    halfway between the two distributions. So r = mean(d * d) / mean(d * m), with no need of the entropies, given
    weights that lead halfway from the side that the tokens were drawn from. That side is the higher on average.

    Far from b = 1 this rests on tokens which are seldom drawn. There, use that t / q approaches b, from the side of 1,
    on unlikely tokens.
    """
    t, q, d = pairs.t, pairs.q, pairs.d
    unlikely = np.maximum(t, q) < -2
    if np.count_nonzero(unlikely) < RELIABLE_TOKENS:
        unlikely = (np.minimum(t, q) < -2) & (np.maximum(t, q) < 0)
    far = float(np.quantile(t[unlikely] / q[unlikely], 0.99 if sharper else 0.01)) if unlikely.any() else None
    weights = np.exp(d / 2) if d.mean() < 0 else np.exp(-d / 2)
    square, product = np.sum(weights * d * d), np.sum(weights * d * (t + q))
    if not square < abs(product):
        return far
    near = float((product + square) / (product - square))
    is_near = max(abs(math.log(near)), abs(math.log(far or 1))) < _FAR
    return near if is_near and (near > 1) == sharper else far
