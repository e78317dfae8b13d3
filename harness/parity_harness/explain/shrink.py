"""Reduces a failing case to the fewest tokens, the fewest options and the roundest numbers that still fail."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from parity_harness.case import Array, Case
from parity_harness.comparison import Outcome
from parity_harness.dtypes import round_to
from parity_harness.interface import LOGPROBS, Field, Interface, with_array, with_options

_SIMPLE_LOGPROBS = (-1.0, -2.0, -0.5, -0.1, -5.0, -10.0, -30.0, 0.0)
_SIMPLE_PAIRS = ((-1.0, -1.0), (-1.0, -2.0), (-2.0, -1.0), (-0.5, -1.0), (-0.1, -1.0), (-1.0, -0.1))
_SIMPLE_NUMBERS = (1.0, -1.0, 0.0, 2.0, 0.5)
_SIMPLE_FACTORS = (2.0, 0.5, 1.0, 0.0)
_SIMPLE: dict[str, tuple[float, ...]] = {"weight": _SIMPLE_FACTORS, **dict.fromkeys(LOGPROBS, _SIMPLE_LOGPROBS)}
_FEW = 12
# A try costs one, and one more for each thousand elements.
_BUDGET = 400


class Shrinker:
    """`still_fails` returns the outcome of a case that fails in the same way. `pinned` options stay as they are."""

    def __init__(
        self,
        interface: Interface,
        start: Outcome,
        still_fails: Callable[[Case], Outcome | None],
        pinned: Collection[str],
        budget: int = _BUDGET,
    ) -> None:
        self.interface, self.best, self.still_fails, self.pinned = interface, start, still_fails, pinned
        self.budget = budget

    @property
    def case(self) -> Case:
        return self.best.case

    def shrink(self, dtypes: Collection[str]) -> Outcome:
        if self.case.packed:
            self._try(replace(self.case, packed=()))
        for _ in range(2):
            before = self.best
            for axis in self.interface.axes:
                self._shorten(axis)
            self._simplify_call(dtypes)
            self._simplify_numbers()
            if self.best is before:
                break
        return self.best

    def _try(self, case: Case) -> bool:
        self.budget -= 1 + case.size // 1000
        outcome = self.still_fails(case) if self.budget > 0 else None
        self.best = outcome or self.best
        return outcome is not None

    def _shorten(self, axis: str) -> None:
        def length() -> int:
            return self.interface.shape(self.case)[self.interface.axes.index(axis)]

        def keep(indices: Array) -> bool:
            return 0 < len(indices) < length() and self._try(self.interface.take(self.case, axis, indices))

        wrong = self.best.judgment.gradient_wrong
        suspects = (
            np.unique(np.nonzero(wrong)[self.interface.axes.index(axis)])[:2] if wrong is not None else np.empty(0)
        )
        if any(keep(np.arange(max(at - width, 0), at + 1)) for width in (0, 1) for at in suspects):
            return
        for from_end in (False, True):
            too_short = 0
            while too_short + 1 < length():
                size = (
                    min((too_short + length()) // 2, 2 * too_short + 1)
                    if length() > 64
                    else (too_short + length()) // 2
                )
                if not keep(np.arange(size) + from_end * (length() - size)):
                    too_short = size
            if length() > _FEW:
                return  # it is the length that matters, so which tokens remain does not
        for at in reversed(range(length())):
            keep(np.delete(np.arange(length()), min(at, length() - 1)))

    def _simplify_call(self, dtypes: Collection[str]) -> None:
        for dtype in ("float32", "float64"):
            if dtype in dtypes and (self.case.dtype == dtype or self._try(replace(self.case, dtype=dtype))):
                break
        if self.case.scale != 1.0 and not self._try(replace(self.case, scale=1.0)):
            self._try(replace(self.case, scale=0.5))
        for field in self.interface.present(self.case):
            if field.optional:
                self._try(with_array(self.case, field.name, None))
        for option in self.interface.options:
            value = self.case.options.get(option.name)
            if value is None or option.name in self.pinned:
                continue
            rest = {name: other for name, other in self.case.options.items() if name != option.name}
            if (option.required or not self._try(replace(self.case, options=rest))) and isinstance(value, float):
                simpler = (new for new in _simpler(value, _SIMPLE_FACTORS) if not option.problem(new))
                any(self._try(with_options(self.case, {option.name: new})) for new in simpler)

    def _simplify_numbers(self) -> None:
        roles = self.interface.by_role
        if "mask" in roles and not (mask := self.case.arrays[roles["mask"].name]).all():
            self._try(with_array(self.case, roles["mask"].name, np.ones_like(mask)))
        if "sampler" in roles:
            now = tuple(self.case.arrays[roles[role].name] for role in ("trainer", "sampler"))
            for pair in _SIMPLE_PAIRS:
                if all((array == np.float32(value)).all() for array, value in zip(now, pair, strict=True)):
                    break
                if self._try(
                    self._set(self._set(self.case, roles["trainer"], ..., pair[0]), roles["sampler"], ..., pair[1])
                ):
                    break
        for field in (field for field in self.interface.present(self.case) if field.is_float):
            simple = _SIMPLE.get(field.role, _SIMPLE_NUMBERS)
            values = self.case.arrays[field.name]
            if values.size > 1 and len(np.unique(values)) > 1:
                any(self._try(self._set(self.case, field, ..., new)) for new in simple[:3])
            values = self.case.arrays[field.name]
            places = (
                [...] if len(np.unique(values)) == 1 else list(np.ndindex(values.shape))[: _FEW * (values.size < 40)]
            )
            for place in places:
                value = float(self.case.arrays[field.name][place].flat[0])
                any(self._try(self._set(self.case, field, place, new)) for new in _simpler(value, simple))

    def _set(self, case: Case, field: Field, place: Any, value: float) -> Case:
        array = case.arrays[field.name].copy()
        array[place] = value
        return with_array(case, field.name, round_to(array, case.dtype))


def _simpler(value: float, simple: tuple[float, ...]) -> Iterator[float]:
    """Yield the numbers that are rounder than `value`, roundest first."""
    for candidate in dict.fromkeys((*simple, *(float(f"{value:.{digits}g}") for digits in range(1, 7)))):
        if np.float32(candidate) == np.float32(value):
            return
        yield candidate
