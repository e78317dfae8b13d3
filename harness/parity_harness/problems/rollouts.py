"""Sequences with the structure of real rollouts, which tokens drawn one by one never have.

A rollout is a pattern of logprobs, of turns, of advantages and of weights. Each is drawn apart from the others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from parity_harness.model.case import Array
from parity_harness.model.dtypes import round_to
from parity_harness.model.interface import Field
from parity_harness.problems.drawing import Rng, magnitude, pick
from parity_harness.problems.tokens import Pair, fill, laid_out, near, sampled_logprobs


def _quiet(rng: Rng, length: int) -> Pair:
    return near(sampled_logprobs(rng, (length,)), magnitude(rng, 1e-3, 0.02) * rng.standard_normal(length))


def _one_outlier(rng: Rng, length: int) -> Pair:
    """One unlikely token that the two engines score very differently. Its probability hardly moves."""
    new, old = _quiet(rng, length)
    at = rng.integers(length)
    old[at] = -rng.uniform(7.0, 12.0)
    new[at] = old[at] + pick(rng, (-1, 1)) * magnitude(rng, 0.5, 5.0)
    return new, old


def _one_jump(rng: Rng, length: int) -> Pair:
    """One likely token whose probability moves far."""
    new, old = _quiet(rng, length)
    at = rng.integers(length)
    new[at], old[at] = rng.permutation([-0.1, -2.0])
    return new, old


def _growing_drift(rng: Rng, length: int) -> Pair:
    new, old = _quiet(rng, length)
    return near(new, np.linspace(0.0, pick(rng, (-1, 1)) * magnitude(rng, 0.1, 3.0), length))[0], old


def _offset(rng: Rng, length: int) -> Pair:
    """Every token has moved one way, as under another temperature."""
    old = sampled_logprobs(rng, (length,))
    return old * pick(rng, (0.5, 0.9, 0.99, 1.01, 1.1, 2.0)), old


def _weight_update(rng: Rng, length: int) -> Pair:
    """The sampler got new weights part of the way through, and is exact from there on."""
    old = sampled_logprobs(rng, (length,))
    return near(old, (np.arange(length) < rng.integers(length)) * 0.4 * rng.standard_normal(length))


def _bad_run(rng: Rng, length: int) -> Pair:
    """Many tokens in a row leave the trust region, on one side. The run may be the whole sequence."""
    new, old = _quiet(rng, length)
    size = max(round(length * pick(rng, (0.05, 0.3, 0.7, 0.95, 1.0))), 1)
    start = rng.integers(length - size + 1)
    likely, unlikely = np.log(rng.uniform(0.6, 0.9, size)), np.log(rng.uniform(0.1, 0.3, size))
    new[start : start + size], old[start : start + size] = pick(rng, ((likely, unlikely), (unlikely, likely)))
    return new, old


def _loop(rng: Rng, length: int) -> Pair:
    """The model ends up repeating a few tokens, with near certainty."""
    new, old = _quiet(rng, length)
    start = rng.integers(length // 2 + 1)
    cycle = -magnitude(rng, 1e-6, 1e-2) * rng.uniform(0.5, 1.0, (2, pick(rng, (1, 3))))
    new[start:], old[start:] = (np.resize(part, length - start) for part in cycle)
    return new, old


def _forced_tokens(rng: Rng, length: int) -> Pair:
    """Constrained decoding gives the sampler a logprob of exactly 0 wherever it had no choice."""
    new, old = _quiet(rng, length)
    forced = rng.random(length) < 0.3
    return np.where(forced, new / 16, new), np.where(forced, 0.0, old)


PATTERNS: tuple[Callable[[Rng, int], Pair], ...] = (
    _quiet,
    _one_outlier,
    _one_jump,
    _growing_drift,
    _offset,
    _weight_update,
    _bad_run,
    _loop,
    _forced_tokens,
)


def draw_rollouts(
    rng: Rng, fields: Sequence[Field], pattern: Callable[[Rng, int], Pair], shape: tuple[int, ...], dtype: str
) -> dict[str, Array]:
    """Return one rollout, or a batch of them. In some batches the last row repeats the first."""
    rows = [_rollout(rng, pattern, shape[-1]) for _ in range(shape[0] if len(shape) > 1 else 1)]
    if rng.random() < 0.2:
        rows[-1] = rows[0]
    drawn = {role: np.stack([row[role] for row in rows]).reshape(shape) for role in rows[0]}
    arrays = fill(rng, fields, (drawn["new"], drawn["old"]), dtype, largest=10.0)
    for field in fields:
        if field.name in arrays and field.role in ("mask", "advantage", "weight"):
            values = drawn[field.role]
            arrays[field.name] = laid_out(field, round_to(values, dtype) if field.is_float else values)
    return arrays


def _rollout(rng: Rng, pattern: Callable[[Rng, int], Pair], length: int) -> dict[str, Array]:
    new, old = pattern(rng, length)
    turn = np.searchsorted(
        np.sort(rng.integers(1, length + 1, pick(rng, (1, 1, 3, 7, 41)))), np.arange(length), "right"
    )
    mask = _mask(rng, turn)
    if rng.random() < 0.5:  # the sampler never scored the prompt or a tool's output
        old = np.where(mask, old, 0.0)
    return {"new": new, "old": old, "mask": mask, "advantage": _advantages(rng, turn), "weight": _weights(rng, turn)}


def _mask(rng: Rng, turn: Array) -> Array:
    """The even turns are the prompt, the user's and the tools'."""
    roll, position = rng.random(), np.arange(len(turn))
    mask = turn % 2 == 1
    if roll < 0.2:
        mask = position >= 0
    elif roll < 0.3:
        mask = turn == turn[-1]
    elif roll < 0.35:
        mask = position == rng.integers(len(turn))
    elif roll < 0.5:
        mask &= position < rng.integers(len(turn))
    return mask if mask.any() else position == len(turn) - 1


def _advantages(rng: Rng, turn: Array) -> Array:
    roll, length = rng.random(), len(turn)
    outcome = pick(rng, (-1, 1)) * pick(rng, (0.125, 0.5, 0.875, 2.5))
    if roll < 0.45:
        return np.full(length, outcome)
    if roll < 0.65:  # a reward for each turn, of which some are 0
        return np.round(rng.standard_normal(turn[-1] + 1) * 2)[turn] / 2
    if roll < 0.75:
        return outcome * 0.99 ** np.arange(length)[::-1]
    if roll < 0.8:
        return outcome * (np.arange(length) == length - 1)
    noise = rng.standard_normal(length)
    if roll < 0.9:
        noise[rng.integers(length)] = 300 * outcome
        return noise / 8
    return (noise - noise.mean()) / (noise.std() or 1.0)


def _weights(rng: Rng, turn: Array) -> Array:
    length = len(turn)
    kinds = (
        np.ones(length),
        np.full(length, 1 / length),
        (turn % 4 < 2).astype(float),
        rng.choice([0.0, 0.25, 0.5, 1.0], length),
        rng.choice([0.0, 0.25, 0.5, 1.0], length, p=[0.3, 0.01, 0.01, 0.68]),
        0.5 ** (turn[-1] - turn).clip(max=8),
        np.exp(0.5 * rng.standard_normal(length)).clip(max=2.0),
        np.exp(0.01 * rng.standard_normal(length)),
    )
    return pick(rng, kinds)
