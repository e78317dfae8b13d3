"""A repetition, presence or frequency penalty: the sampler is lower on the tokens that a row has had before."""

import math

import numpy as np

from parity_cli.logprobs.causes.model import RELIABLE_TOKENS, Cause, Pairs, rising
from parity_harness.contract.model import CauseLimits

# The share of repeated tokens on which d > 0: about 99% under a penalty, and at most 60% in a healthy run.
_ONE_SIDED = 0.8
# By how much repeated tokens outrank new ones of equal likelihood in d, out of a possible 0.5. A temperature gives 0.1.
_RANK_GAP = 0.25
# After this many tokens of text, 20% or more are repeats.
_LATE = 16
_MIN_REPEATED = 0.01


def find_penalty(pairs: Pairs, limits: CauseLimits, *, tempered: bool) -> Cause | None:
    """The estimate is how much higher d is on a repeated token than on a new one of equal likelihood.

    Where no token repeats, it is minus the log of the mass that the sampler kept.
    """
    repeated = pairs.repeated
    if not tempered and _forbids_repeats(pairs, limits):
        return Cause("penalty", -math.log(np.exp(pairs.d).mean()), {"repeated_share": float(repeated.mean())})
    if np.count_nonzero(repeated) < limits.significance:
        return None
    # Repeated tokens are the likelier ones, so only what differs within a band of likelihood counts.
    contrast = repeated - pairs.band_means(repeated)
    spread = float(np.sum(contrast**2))
    if spread < 1:
        return None
    order = np.lexsort((pairs.d, pairs.bands))
    ranks = np.empty(len(order))
    ranks[order] = np.arange(len(order)) / len(order) * (pairs.bands.max() + 1)
    rank_gap = float(np.sum(contrast * ranks)) / spread
    gap = float(np.sum(contrast * pairs.d)) / spread
    if rank_gap < _RANK_GAP or gap < limits.penalty_gap:
        return None

    rises = pairs.d > 0
    sign_z = np.sum(contrast * rises) / math.sqrt(spread) / max(float(rises.std()), 1e-12)
    rank_z = rank_gap * math.sqrt(12 * spread)  # a rank is uniform, with a variance of 1/12
    if max(sign_z, rank_z) * math.sqrt(pairs.fresh) < limits.significance:
        return None
    shares = {"repeated_rising": rising(pairs.d[repeated]), "new_rising": rising(pairs.d[~repeated])}
    if not tempered and shares["repeated_rising"] < _ONE_SIDED and shares["new_rising"] > 1 - _ONE_SIDED:
        return None
    return Cause("penalty", gap, shares)


def _forbids_repeats(pairs: Pairs, limits: CauseLimits) -> bool:
    """Whether mass is lost and almost no token repeats. A repetition penalty scales logits, and large ones by far."""
    ids = pairs.records["token_id"]
    # Made-up ids do not repeat either. Those of real text recur from row to row, and do not count up.
    is_text = ids.min() >= 0 and len(np.unique(ids)) < 0.9 * len(ids) and np.mean(np.diff(ids) == 1) < 0.5
    late = pairs.repeated[pairs.records["depth"] >= _LATE]
    if not is_text or len(late) < RELIABLE_TOKENS or late.mean() > _MIN_REPEATED:
        return False
    return pairs.z(np.expm1(pairs.d)) <= -limits.significance
