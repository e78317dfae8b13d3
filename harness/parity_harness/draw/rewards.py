"""The sweep for an advantage estimator: ragged batches of rewards, in groups and tasks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from parity_harness.case import Array, Case
from parity_harness.draw.scales import Rng, draw_options, generator, magnitude, magnitudes, pick, signs
from parity_harness.dtypes import round_to
from parity_harness.interface import Field, Interface, with_array

# Each gives the rows' scores.
REGIMES: dict[str, Callable[[Rng, int], Array]] = {
    "binary": lambda rng, rows: (rng.random(rows) < 0.5).astype(float),
    "graded": lambda rng, rows: rng.standard_normal(rows),
    "dense": lambda rng, rows: rng.standard_normal(rows),
    "equal": lambda rng, rows: np.full(rows, pick(rng, (0.0, 1.0, -1.0, 0.7, 100.0))),
    "nearly_equal": lambda rng, rows: 1.0 + magnitude(rng, 1e-6, 0.1) * rng.standard_normal(rows),
    "tiny_rewards": lambda rng, rows: magnitude(rng, 1e-10, 1e-2) * rng.standard_normal(rows),
    "huge_rewards": lambda rng, rows: magnitude(rng, 10.0, 1e8) * rng.standard_normal(rows),
    "mixed_scales": lambda rng, rows: signs(rng, rows) * magnitudes(rng, 1e-4, 1e4, rows),
    "lone_groups": lambda rng, rows: rng.standard_normal(rows),
}
_SIZES = ((2, 2), (4, 5), (9, 12))
_LONG = ((3, 257), (130, 3), (2, 1025))
_FLOAT16_LARGEST = 8.0
_INVARIANCE_STRIDE = 11


def seeded_cases(interface: Interface, seed: int, dtypes: Sequence[str]) -> Iterator[Case]:
    for dtype in dtypes:
        rng = generator(seed, dtype)
        for number, (regime, (rows, width)) in enumerate(itertools.product(REGIMES, _SIZES)):
            case = draw_case(rng, interface, regime, rows + pick(rng, (0, 1)), pick(rng, range(1, width + 1)), dtype)
            yield replace(case, seed=seed, test_invariances=(number + seed * 5) % _INVARIANCE_STRIDE == 0)


def fixed_cases(interface: Interface, dtypes: Sequence[str]) -> Iterator[Case]:
    mask = interface.by_role["mask"].name
    for dtype in dtypes:
        rng = generator("fixed", dtype)
        for regime in ("binary", "graded", "dense") * 3:
            case = draw_case(rng, interface, regime, 5, 4, dtype)
            active = case.arrays[mask].copy()
            active[pick(rng, range(5))] = False
            yield replace(with_array(case, mask, active), regime="empty_row")
        for rows, width in _LONG if dtype in ("float64", "float32") else ():
            yield replace(draw_case(rng, interface, "graded", rows, width, dtype), regime="long")

    plain = draw_case(generator("probes"), interface, "graded", 4, 3, "float32")
    active = np.ones_like(plain.arrays[mask])
    active[0, -1] = False
    plain = replace(with_array(plain, mask, active), regime="hazards", options={})
    yield replace(interface.take(interface.take(plain, "row", np.arange(1)), "token", np.arange(1)), probe="one token")
    yield replace(with_array(plain, mask, np.zeros_like(active)), probe="no active token")
    for field in interface.present(plain):
        if field.role in ("reward", "value") and "token" in field.axes:
            poisoned = np.where(active, plain.arrays[field.name], np.float32("nan"))
            yield replace(with_array(plain, field.name, poisoned), probe=f"NaN on padding, in {field.name}")


def draw_case(rng: Rng, interface: Interface, regime: str, rows: int, width: int, dtype: str) -> Case:
    tasks = pick(rng, (2, 2, 3)) if "task" in interface.by_role else 1
    task = np.repeat(np.arange(tasks), [rows, *(pick(rng, (2, 3, rows)) for _ in range(tasks - 1))])
    count, position = len(task), np.arange(width)
    size = pick(rng, (1, 2)) if regime == "lone_groups" else pick(rng, (2, 3, 4, 8))
    group = task * count + (np.arange(count) - np.searchsorted(task, task)) // size

    lengths = rng.integers(1, width + 1, (count, 1)) if rng.random() < 0.8 else np.full((count, 1), width)
    last = position == lengths - 1
    mask = (position < lengths) & ((rng.random((count, width)) < pick(rng, (1.0, 0.7))) | last)
    # float16 cannot hold the square of a small reward.
    scores = REGIMES["graded" if (regime, dtype) == ("tiny_rewards", "float16") else regime](rng, count) * np.where(
        task == 0, 1.0, magnitude(rng, 0.1, 10.0)
    )
    rewards = scores[:, None] * last
    if regime == "dense":  # a per-token penalty, which a caller may leave on masked tokens too
        rewards = rewards + 0.3 * rng.standard_normal(mask.shape) * (mask | (rng.random() < 0.5))

    given = {"mask": mask, "reward": rewards, "group": group, "task": task}
    order = rng.permutation(count) if rng.random() < 0.6 else np.arange(count)
    arrays = {}
    for field in interface.fields:
        if not (field.optional and rng.random() < 0.45):
            values = given[field.role] if field.role in given else _other(rng, field, rewards)
            if field.is_float:
                limit = _FLOAT16_LARGEST if dtype == "float16" else np.inf
                values = round_to(values.clip(-limit, limit), dtype)
            arrays[field.name] = values[order]
    return Case(arrays, draw_options(rng, interface.options), dtype, regime)


def token_case(interface: Interface, columns: Mapping[str, Array], dtype: str, regime: str) -> Case:
    """Return one-token rows with the given values, in groups of two."""
    count = len(next(iter(columns.values())))
    arrays = {}
    for field in interface.fields:
        column = {"mask": np.ones(count, bool), "group": np.arange(count) // 2, "task": np.zeros(count, int)}.get(
            field.role, round_to(columns.get(field.name, np.full(count, 0.5)), dtype)
        )
        arrays[field.name] = column[:, None] if "token" in field.axes else column
    return Case(arrays, {}, dtype, regime)


def _other(rng: Rng, field: Field, rewards: Array) -> Array:
    shape = rewards.shape[: len(field.axes)]
    if field.role == "logprob":
        return np.log(rng.uniform(0.01, 0.45, shape))
    if field.role == "weight":
        return rng.uniform(0.25, 1.0, shape)
    return pick(rng, (0.0, 0.1, 1.0, 1.0)) * float(np.abs(rewards).max() or 1.0) * rng.standard_normal(shape)
