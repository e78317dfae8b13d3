"""The sweep for a policy loss, on one sequence or on a padded batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from parity_harness.case import Array, Case
from parity_harness.draw.scales import (
    Rng,
    backward_scale,
    draw_options,
    edge_values,
    generator,
    magnitude,
    pick,
    unlike_defaults,
)
from parity_harness.draw.tokens import REGIMES, draw_tokens
from parity_harness.dtypes import grid, round_to
from parity_harness.interface import Interface, with_array

# Short cases show one token's share of the value, which a longer sum would drown.
_LENGTHS = ((1, 4), (4, 25), (25, 300))
# Around the sizes at which kernels chunk. The longest cost the most, so they do not run in every dtype.
_LONG = dict.fromkeys((512, 1023, 1025, 2048, 4097, 8193), ("float64", "float32", "bfloat16", "float16")) | {
    **dict.fromkeys((256, 1024, 4096, 8192, 16_385), ("float32",)),
    32_769: ("bfloat16",),
    65_537: ("float64",),
    131_072: ("bfloat16",),
}
_LONG_AND_VARIED = (1025, 4099, 16_387, 131_072)
# A long case repeats one block, which keeps recordings small. An odd length shows a shift or a lost chunk.
_PERIOD = 61
_INVARIANCE_STRIDE = 13
# A plain token of each role, for the cases that are about something else.
PLAIN = {"trainer": -0.75, "sampler": -0.875, "logprob": -1.25, "advantage": 1.0, "weight": 0.75}


def seeded_cases(interface: Interface, seed: int, dtypes: Sequence[str]) -> Iterator[Case]:
    """float64 and float32 get the same draws, one after the other, so that upstream answers both with one run."""
    number = seed * 5
    if seed == 0:
        yield _opening(interface, dtypes[0])
    for name, twins in itertools.groupby(dtypes, key=grid):
        rng, alike = generator(seed, name), list(twins)
        for regime, (low, high) in itertools.product(REGIMES, _LENGTHS):
            case = draw_case(rng, interface, regime, int(magnitude(rng, low, high)), name)
            for dtype in alike:
                number += 1
                yield replace(case, dtype=dtype, seed=seed, test_invariances=number % _INVARIANCE_STRIDE == 0)


def fixed_cases(interface: Interface, dtypes: Sequence[str]) -> Iterator[Case]:
    for dtype in dtypes:
        rng = generator("fixed", dtype)
        yield from (replace(case, regime="edges") for case in _edges(rng, interface, dtype))
        for length in (length for length, where in _LONG.items() if dtype in where):
            yield long_case(rng, interface, length, dtype)
    yield from (_varied_long_case(interface, length) for length in _LONG_AND_VARIED)
    yield from _probes(interface)


def draw_case(rng: Rng, interface: Interface, regime: str, tokens: int, dtype: str) -> Case:
    rows = pick(rng, (1, 2, 3, 5)) if tokens > 1 else 1
    shape = (rows, max(tokens // rows, min(tokens, 1))) if "row" in interface.axes else (tokens,)
    arrays = draw_tokens(rng, interface.fields, regime, shape, dtype)
    return Case(arrays, draw_options(rng, interface.options), dtype, regime, scale=backward_scale(rng, dtype))


def long_case(rng: Rng, interface: Interface, length: int, dtype: str) -> Case:
    """Return a case whose terms share a sign, so that a lost or stalled part of the sum shows."""
    shape = (1, _PERIOD) if "row" in interface.axes else (_PERIOD,)
    arrays = draw_tokens(rng, interface.fields, "tiny_perturb", shape, dtype)
    for field in interface.fields:
        if field.role in ("trainer", "sampler"):  # small logprobs are well conditioned, which keeps the allowance tight
            arrays[field.name] = round_to(arrays[field.name] / 8, dtype)
        elif field.role in ("advantage", "weight") and field.name in arrays:
            arrays[field.name] = round_to(rng.uniform(0.1, 0.5, shape), dtype)
        elif field.role == "mask":
            arrays[field.name] = (rng.random(shape) < 0.9) | (length % 2 == 1) | (length > 1e5)
    options = {option.name: 1.0 for option in interface.options if option.required}
    block = Case(arrays, options, dtype, "long", scale=0.75, test_invariances=length == 1025)
    return interface.take(block, "token", np.arange(length) % _PERIOD)


def _varied_long_case(interface: Interface, length: int) -> Case:
    """Return a case that holds a path for long sequences to every option, both signs and the trust region."""
    rng, shape = generator("varied", length), (2, _PERIOD) if "row" in interface.axes else (_PERIOD,)
    fields = [replace(field, optional=False) for field in interface.fields]
    arrays = draw_tokens(rng, fields, "wide_diff", shape, "float32")
    for field in fields:
        if field.role in ("advantage", "weight"):
            arrays[field.name] = round_to(
                rng.uniform(-1.0 if field.role == "advantage" else 0.2, 2.0, shape), "float32"
            )
        elif field.role == "mask":
            arrays[field.name] = rng.random(shape) < 0.8
    options = unlike_defaults(rng, interface.options)
    options |= {o.name: o.choices[length % len(o.choices)] for o in interface.options if o.kind == "choice"}
    block = Case(arrays, options, "float32", "long", scale=0.375)
    return interface.take(block, "token", np.arange(length) % _PERIOD)


def token_case(interface: Interface, columns: Mapping[str, Array], dtype: str, regime: str) -> Case:
    """Return a case of active tokens with the given values. In a batch, each token has a row of its own."""
    count = len(next(iter(columns.values())))
    arrays = {}
    for field in interface.fields:
        if field.is_float:
            column = round_to(columns.get(field.name, np.full(count, PLAIN[field.role])), dtype)
        else:
            column = np.ones(count, bool)
        arrays[field.name] = column[:, None] if "row" in interface.axes else column
    return Case(arrays, {option.name: 1.0 for option in interface.options if option.required}, dtype, regime)


def _opening(interface: Interface, dtype: str) -> Case:
    """Return the adapter's first call. It is one in which every term counts, as a fault may show in no later one."""
    values = {
        "trainer": [-0.125, -0.75, -2.0, -3.0],
        "sampler": [-1.0, -0.875, -0.5, -4.0],
        "advantage": [1, 2, -1, -0.5],
    }
    columns = {field.name: np.array(values[field.role], float) for field in interface.fields if field.role in values}
    return replace(token_case(interface, columns, dtype, "edges"), scale=0.5)


def _edges(rng: Rng, interface: Interface, dtype: str) -> Iterator[Case]:
    mask = interface.by_role["mask"].name
    yield draw_case(rng, interface, "stale", 0, dtype)
    for tokens, where in ((1, []), (2, []), (9, []), (9, [0]), (9, [-1])):
        case = draw_case(rng, interface, "stale", tokens, dtype)
        active = np.zeros_like(case.arrays[mask])
        active[..., where] = True
        yield replace(with_array(case, mask, active), test_invariances=tokens == 9)

    # Equal logprobs with a threshold at zero are the only exact tie, where `>` and `>=` can be told apart.
    trainer, sampler = (interface.by_role[role].name for role in ("trainer", "sampler"))
    columns = {trainer: np.array([-1.0, -1.0, -0.5, -2.0]), sampler: np.array([-1.0, -1.0, -1.0, -1.0])}
    if advantage := interface.by_role.get("advantage"):
        columns[advantage.name] = np.array([1.0, -2.0, 0.5, -0.25])
    tied = token_case(interface, columns, dtype, "edges")
    for option in interface.options:
        yield from (replace(tied, options=tied.options | {option.name: end}) for end in edge_values(option))

    # The last ratios before float32 overflows, where nothing else may be large.
    for log_ratio in (64.0, 73.0, 83.0) if dtype != "float16" else ():
        columns[trainer], columns[sampler] = np.array([-2.0, -0.5, -3.0, -4.0]), np.full(4, -log_ratio)
        yield token_case(interface, columns, dtype, "edges")


def _probes(interface: Interface) -> Iterator[Case]:
    """Yield tiny cases on which upstream itself may fail. One such token would void a whole ordinary case."""
    trainer, sampler, mask = (interface.by_role[role].name for role in ("trainer", "sampler", "mask"))
    plain = token_case(interface, {trainer: np.array([-0.125, -0.75])}, "float32", "hazards")
    if "row" in interface.axes:
        plain = replace(plain, arrays={name: array.T.copy() for name, array in plain.arrays.items()})

    def first(case: Case, name: str, value: float, probe: str) -> Case:
        array = case.arrays[name].copy()
        array.flat[0] = value
        return replace(with_array(case, name, array), probe=probe)

    yield first(plain, sampler, -100.0, "a log-ratio of 100, whose exponential overflows float32")
    padded = first(plain, mask, False, "")
    yield first(padded, sampler, -100.0, "a log-ratio of 100 at a masked position")
    for field in interface.fields:
        if field.role in ("trainer", "sampler", "advantage"):
            yield first(padded, field.name, np.nan, f"NaN on padding, in {field.name}")
