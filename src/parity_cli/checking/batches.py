"""Turns the user's real sequences into cases."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from parity_cli.readers import MASK, SAMPLER, TRAINER, Row, place, read_rows
from parity_harness.case import Array, Case
from parity_harness.draw.scales import draw_options, generator
from parity_harness.interface import LABELS, LOGPROBS, Field, Interface
from parity_stubs.errors import ParityError

MAX_TOKENS, MAX_ROWS = 10_000_000, 100_000
_ROWS_PER_LOSS = 8
_PLACEHOLDER = -9999.0
_KNOWN_AS = {
    "trainer": TRAINER,
    "sampler": SAMPLER,
    "mask": MASK,
    "logprob": ("ref_logprobs", "teacher_logprobs"),
    "weight": ("rl_weights",),
    "group": ("uid",),
    "task": ("task_type",),
}


def read_batches(files: Sequence[str], interface: Interface, names: Mapping[str, str]) -> tuple[Case, ...]:
    """A loss gets each sequence, or a few at a time. An estimator gets all rows as one batch, as it normalises them."""
    if "mask" not in interface.by_role:
        raise ParityError(f"--batch takes logprobs or rewards, and {interface.target} needs logits.")
    rows = list(_rows(files, interface, names))
    if not any(row["mask"].any() for row in rows):
        raise ParityError(f"{', '.join(files)}: no token is active, so there is nothing to check.")
    size = len(rows) if interface.policy is None else _ROWS_PER_LOSS if "row" in interface.axes else 1
    cases = [_case(rows[at : at + size], interface) for at in range(0, len(rows), size)]
    # Healthy data never reaches a threshold at its default, so some of it runs under other options too.
    rng = generator("batch")
    return (*cases, *(replace(case, options=draw_options(rng, interface.options)) for case in (cases * 4)[:64]))


def _key(field: Field) -> str:
    """Return what `--field` calls an input: its role, as for `parity logprobs`, or else its own name."""
    return field.role if field.role in ("trainer", "sampler", "mask", "task") else field.name


def _rows(files: Sequence[str], interface: Interface, names: Mapping[str, str]) -> Iterator[dict[str, Array]]:
    fields = {_key(field): field for field in interface.fields}
    wanted = {key: tuple(dict.fromkeys((*_KNOWN_AS.get(f.role, ()), f.name))) for key, f in fields.items()}
    wanted |= {role: _KNOWN_AS[role] for role in ("trainer", "sampler") if role in wanted}
    optional = [key for key, field in fields.items() if field.optional or field.role in ("advantage", "task")]
    tokens, counter = 0, itertools.count(1)
    for file in files:
        for row in read_rows(Path(file), wanted, optional=optional, names=names):
            number, tokens = next(counter), tokens + row.values["mask"].size
            if tokens > MAX_TOKENS or number > MAX_ROWS:
                raise ParityError(f"--batch takes at most {MAX_TOKENS:,} tokens and {MAX_ROWS:,} rows. Give it less.")
            values = {key: _clean(row, key, fields[key]) for key in row.values}
            # A dump made for comparing logprobs has no advantages. Any will do, so long as both signs occur.
            stand_ins = {"advantage": np.full(values["mask"].shape, (-1.0) ** number), "task": np.array(file)}
            yield {key: stand_ins[f.role] for key, f in fields.items() if f.role in stand_ins} | values


def _clean(row: Row, key: str, field: Field) -> Array:
    values, active = row.values[key], np.nan_to_num(row.values["mask"]) != 0
    if field.role in LABELS:
        return np.array(str(values))
    if field.role in ("mask", "flag"):
        return np.nan_to_num(values) != 0
    where = place(row.file, row.number)
    if values.dtype.kind not in "fiub" or (values.ndim and values.shape != active.shape):
        raise ParityError(f"{where}: {key} must be a number for each of the {active.size} tokens.")
    if "token" not in field.axes:
        return values.astype(np.float32)
    if not values.ndim and field.role == "reward":  # an outcome reward, which verl puts on the last active token
        return np.where(np.cumsum(active[::-1])[::-1] * active == 1, values, 0).astype(np.float32)
    values = np.broadcast_to(values, active.shape).astype(np.float32)
    unusable = ~np.isfinite(values) | ((values <= _PLACEHOLDER) & (field.role in LOGPROBS))
    if (bad := np.flatnonzero(unusable & active)).size:
        raise ParityError(f"{where}: {key} is {values[bad[0]]:g} on the active token at position {bad[0]}.")
    return np.where(unusable, np.float32(0), values)


def _case(rows: Sequence[Mapping[str, Array]], interface: Interface) -> Case:
    width, arrays = max(row["mask"].size for row in rows), {}
    if width * len(rows) > 4 * MAX_TOKENS:
        raise ParityError(f"Padded to one length, --batch would hold over {4 * MAX_TOKENS:,} tokens. Give it less.")
    for field in interface.fields:
        key = _key(field)
        if not all(key in row for row in rows):
            continue
        column = [row[key] for row in rows]
        if field.role in LABELS:
            arrays[field.name] = np.unique(column, return_inverse=True)[1]
            continue
        stacked = np.stack([np.pad(item, (0, width - item.size)) if item.ndim else item for item in column])
        stacked = stacked.astype(np.float32) if field.is_float else stacked
        arrays[field.name] = stacked if "row" in field.axes else stacked[0]
    return Case(
        arrays, {option.name: 1.0 for option in interface.options if option.required}, "float32", "batch", 0, 0.5
    )
