"""Truncated sampling (top-p, top-k, min-p): d is the log of the mass that the sampler kept."""

import math

import numpy as np

from parity_cli.logprobs.causes.model import HINT, MIN_TOKENS, Cause, Pairs, rising
from parity_harness.contract.model import CauseLimits

_UNLIKELY = 0.08  # the share of the tokens that count as the least likely
_MAX_LIKELY_RISING = 0.7  # past this share of the likeliest tokens, the trainer is the sharper side
_MAX_RISING = 0.44  # truncation pushes most tokens down, where a few outliers would leave half
_MAX_RISE = 0.1  # truncation raises no token, so mean(max(d, 0)) is noise alone
_NEARLY_CERTAIN = 5e-4  # a runner-up that survives a usual top-p or min-p is likelier than this
_COLD = 0.7  # below this ratio of temperatures, mean(exp d) rests on tokens that are seldom drawn


def find_truncation(pairs: Pairs, limits: CauseLimits, *, temperature: Cause | None, penalised: bool) -> Cause | None:
    """mean(exp d) falls short of 1, or q is exactly 0 where t is not. The estimate is the kept mass."""
    if _sharpened(pairs) or _proportional(pairs):
        return None
    if not (temperature or penalised) and np.maximum(pairs.d, 0).mean() > _MAX_RISE:
        return None
    weights = np.exp(pairs.d)
    kept, z = float(weights.mean()), pairs.z(weights - 1)
    short = z <= -limits.significance and 1 - kept >= limits.lost_mass
    if penalised:  # a strong penalty loses mass too
        short = False
    elif temperature:
        short = short and temperature.estimate > _COLD
    else:
        short = short and _falls_throughout(pairs, lost=1 - kept)
    certain = _lone_survivors(pairs, limits)
    if not (short or (certain and z < HINT)):
        return None
    error = float(weights.std() / math.sqrt(len(weights) * pairs.fresh))
    return Cause("truncation", min(kept, 1.0), {"standard_error": error, "certain": certain})


def _falls_throughout(pairs: Pairs, lost: float) -> bool:
    """Whether no kind of token rises. A low temperature also leaves the mean short, but raises the unlikely tokens."""
    d, q = pairs.d, pairs.q
    if rising(d) > _MAX_RISING or pairs.sign_z(d) > -HINT or rising(pairs.likeliest) >= _MAX_LIKELY_RISING:
        return False
    unlikely_z = pairs.z(d[q <= np.quantile(q, max(_UNLIKELY, MIN_TOKENS / 2 / len(q)))])
    return bool(unlikely_z < 0 or (unlikely_z < HINT and np.maximum(d, 0).mean() < lost / 4))


def _lone_survivors(pairs: Pairs, limits: CauseLimits) -> int:
    """Count the tokens where q is exactly 0 and t clearly is not, if they are the rule among such tokens.

    A mild top-p or min-p drowns in bfloat16's noise, but leaves this mark wherever only one token survived it.
    """
    t, q = pairs.t, pairs.q
    # Coarse rounding reaches 0 without any truncation.
    floor = max(limits.lost_mass / 2, *(np.diff(np.unique(side)).min() for side in (t, q)))
    certain = (q == 0) & (t <= -floor)
    count = int(np.count_nonzero(certain))
    reverse = int(np.count_nonzero((t == 0) & (q <= -floor)))
    if count < max(1.0, limits.significance, 10.0 * reverse):
        return 0
    alike = (t <= -floor) & (t >= np.median(t[certain]))
    return count if np.mean(q[alike] == 0) >= 0.5 else 0


def _sharpened(pairs: Pairs) -> bool:
    """Whether q crowds towards 0 ahead of t, as under a low temperature. Truncation jumps to 0, or leaves q alone."""
    t, q = pairs.t, pairs.q
    nearly = (q < 0) & (q > -_NEARLY_CERTAIN)
    jumped = np.count_nonzero((q == 0) & (t < -_NEARLY_CERTAIN))
    return bool(np.count_nonzero(nearly) >= max(3, jumped / 5) and np.median(t[nearly] / q[nearly]) > 3)


def _proportional(pairs: Pairs) -> bool:
    """Whether t is a multiple of q, as when the two take logarithms to different bases."""
    t, q = pairs.t, pairs.q
    unsure = q < -0.05
    if np.count_nonzero(unsure) < MIN_TOKENS / 2:
        return False
    low, high = np.quantile(t[unsure] / q[unsure], [0.1, 0.9])
    return bool(high - low < low - 1)
