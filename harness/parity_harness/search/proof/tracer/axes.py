"""Axes of any length.

Such an axis is given a prime size, by which it is known wherever it goes. Every position along it holds the same term,
which speaks of "this token". That is sound so long as no operator tells positions apart, and no tensor has one axis
twice. A trace at a fixed shape has no such axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from parity_harness.search.proof import terms
from parity_harness.search.proof.terms import ONE, ZERO, Term

_PRIMES = [number for number in range(11, 400) if all(number % factor for factor in range(2, number))]


@dataclass(frozen=True)
class Axis:
    """The positions along `names`, flattened, at which `condition` holds. Boolean indexing gives it a condition."""

    names: tuple[str, ...]
    condition: Term = ONE

    def total(self, body: Term) -> Term:
        result = terms.where(self.condition, body, ZERO)
        for name in reversed(self.names):
            result = terms.total(name, result)
        return result

    @property
    def count(self) -> Term:
        return self.total(ONE)


class Axes:
    def __init__(self, names: tuple[str, ...] = (), salt: int = 0) -> None:
        self._unused = iter(_PRIMES[salt::2])
        self._by_size: dict[float, Axis] = {}
        self.shape = tuple(self.size_of(Axis((name,))) for name in names)
        if len(names) > 1:
            self._by_size[math.prod(self.shape)] = Axis(names)

    def __bool__(self) -> bool:
        return bool(self._by_size)

    def get(self, size: int) -> Axis | None:
        return self._by_size.get(size)

    def size_of(self, axis: Axis) -> int:
        size = next((size for size, known in self._by_size.items() if known == axis), None) or next(self._unused)
        self._by_size[size] = axis
        return int(size)

    def count_of_size(self, size: float) -> Term | None:
        return self._by_size[size].count if size in self._by_size else None

    def size_counting(self, count: Term) -> int | None:
        return next((int(size) for size, axis in self._by_size.items() if axis.count is count), None)

    def names_in(self, shape: Sequence[int]) -> list[str]:
        return [name for size in shape if size in self._by_size for name in self._by_size[size].names]

    def outline(self, shape: Sequence[int]) -> list[object]:
        """Return what a reshape must keep: the order of the axes, however they are flattened or padded with ones."""
        found: list[object] = []
        for size in shape:
            axis = self.get(size)
            if axis and axis.condition is ONE:
                found += axis.names
            elif size != 1:
                found.append(axis or size)
        return found
