"""Sampling settings that raw logprobs hide. On policy the mean of t is minus the entropy, whatever q says."""

import math

import numpy as np

from parity_cli.logprobs.causes.model import RELIABLE_TOKENS, Cause, Pairs
from parity_harness.contract.model import CauseLimits

_MAX_VOCABULARY = 1 << 20
_ROUNDING = 0.02  # in nats, and as a share: entropy is often computed in bfloat16
_MAX_MISFITS = 0.01
_MAX_GAP = 0.15  # past this mean abs(d), nothing is hidden: the sides plainly differ


def has_entropy(pairs: Pairs) -> bool:
    """Whether the entropy is there, and can be that of the distribution which gave t.

    A token of probability p bounds it: below by the entropy of a coin with that bias, and above by spreading the
    rest evenly. An entropy that is shifted, or was taken before the temperature or top-p, breaks these bounds.
    """
    entropy = pairs.records["entropy"]
    known = np.isfinite(entropy)
    if np.count_nonzero(known) < RELIABLE_TOKENS:
        return False
    p = np.exp(pairs.t[known]).clip(1e-12, 1 - 1e-12)
    low = -p * np.log(p) - (1 - p) * np.log1p(-p)
    high = low + (1 - p) * math.log(_MAX_VOCABULARY)
    too_low = entropy[known] < low * (1 - _ROUNDING) - _ROUNDING
    too_high = entropy[known] > high * (1 + _ROUNDING) + _ROUNDING
    return bool(np.mean(too_low | too_high) <= _MAX_MISFITS)


def find_hidden_sampling(pairs: Pairs, limits: CauseLimits) -> Cause | None:
    """The estimate is mean(t + entropy), which is positive if the tokens are likelier than the trainer would draw."""
    if np.abs(pairs.d).mean() > _MAX_GAP or not has_entropy(pairs):
        return None
    known = np.isfinite(pairs.records["entropy"])
    entropy = pairs.records["entropy"][known]
    excess = pairs.t[known] + entropy
    z = pairs.z(excess)
    # Two sides that differ leave an excess of their own, of about the size of their gap.
    floor = max(limits.entropy_gap * entropy.mean(), 2 * np.abs(pairs.d).mean())
    if abs(z) < limits.significance or abs(excess.mean()) < floor:
        return None
    return Cause("sampling", float(excess.mean()), {"mean_t": pairs.t[known].mean(), "mean_entropy": entropy.mean()})
