"""What one upstream function takes, at one revision, and how a case's arrays are laid out for it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from parity_harness.case import Array, Case
from parity_stubs.option import Option

Role = Literal[
    "trainer",  # the logprobs that the gradient is taken for
    "sampler",  # the logprobs that the tokens were sampled with
    "logprob",  # any other logprobs, such as a teacher's
    "advantage",
    "weight",
    "mask",
    "flag",  # any other booleans
    "reward",
    "value",
    "logits",
    "token_id",
    "group",
    "task",
]
LOGPROBS = ("trainer", "sampler", "logprob")
LABELS = ("group", "task")
_FLOATS = (*LOGPROBS, "advantage", "weight", "reward", "value", "logits")


@dataclass(frozen=True)
class Field:
    """One input array. Its axes are some of "row", "token" and "vocab". An `integer` mask is passed as int64."""

    name: str
    role: Role
    axes: tuple[str, ...] = ("token",)
    optional: bool = False
    integer: bool = False

    @property
    def is_float(self) -> bool:
        return self.role in _FLOATS


@dataclass(frozen=True)
class Interface:
    """Read from upstream's source. `family` names the `Target` class that knows how to call it.

    `parameters` are the names that upstream's caller supplies, `config` is `module:Class` of its options,
    and `unchecked` lists what the source offers and the sweep leaves alone.
    """

    target: str
    family: str
    function: str
    fields: tuple[Field, ...]
    options: tuple[Option, ...] = ()
    parameters: tuple[str, ...] = ()
    config: str | None = None
    unchecked: tuple[str, ...] = ()

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        return {option.name: option.default for option in self.options if not option.required}

    @cached_property
    def by_role(self) -> Mapping[str, Field]:
        """Return the first field of each role."""
        return {field.role: field for field in reversed(self.fields)}

    @cached_property
    def policy(self) -> Field | None:
        """Return the input that the gradient is taken for, if there is one."""
        return self.by_role.get("trainer") or self.by_role.get("logits")

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """Return the axes along which tokens lie."""
        return tuple(axis for axis in ("row", "token") if any(axis in field.axes for field in self.fields))

    def present(self, case: Case) -> list[Field]:
        return [field for field in self.fields if field.name in case.arrays]

    def shape(self, case: Case) -> tuple[int, ...]:
        field = next(field for field in self.present(case) if "token" in field.axes)
        return case.arrays[field.name].shape[: len(self.axes)]

    def tokens(self, case: Case) -> int:
        return math.prod(self.shape(case))

    def array(self, case: Case, role: Role) -> Array | None:
        return case.arrays.get(self.by_role[role].name) if role in self.by_role else None

    def log_ratio(self, case: Case) -> Array | None:
        trainer, sampler = self.array(case, "trainer"), self.array(case, "sampler")
        return None if trainer is None or sampler is None else trainer.astype(np.float64) - sampler

    def take(self, case: Case, axis: str, indices: Array) -> Case:
        """Return the case cut down to some rows or tokens."""
        arrays = {
            field.name: case.arrays[field.name].take(indices, field.axes.index(axis))
            for field in self.present(case)
            if axis in field.axes
        }
        sequence = np.repeat(np.arange(len(case.packed)), case.packed)[indices] if case.packed else np.empty(0)
        packed = tuple(np.unique(sequence, return_counts=True)[1].tolist())
        return replace(case, arrays=case.arrays | arrays, packed=packed)

    def without_tokens(self, case: Case, unwanted: Array) -> Case | None:
        """Overwrite some tokens with one of the others, so that lengths and masks stay. None if there is no other."""
        if unwanted.all():
            return None
        donor = np.unravel_index(np.argmin(unwanted), unwanted.shape)
        arrays = dict(case.arrays)
        for field in self.present(case):
            if "token" in field.axes and field.role != "mask":
                arrays[field.name] = changed = arrays[field.name].copy()
                changed[unwanted] = changed[donor]
        return replace(case, arrays=arrays)


def with_array(case: Case, name: str, array: Array | None) -> Case:
    """Return the case with one input changed, or absent."""
    arrays = {key: value for key, value in case.arrays.items() if key != name}
    return replace(case, arrays=arrays if array is None else arrays | {name: array})


def with_options(case: Case, options: Mapping[str, Any]) -> Case:
    return replace(case, options={**case.options, **options})
