"""Finds where each decision flips, by walking lines through the inputs with all tokens in one traced call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from parity_harness.model.case import Array
from parity_harness.model.interface import LOGPROBS, Field
from parity_harness.model.trace import Site, Trace
from parity_harness.problems.base import Token

Columns = dict[str, Array]
Tracing = Callable[[Columns], Trace]
Key = tuple[Site, int]

_LOGPROB_GRID = -np.array(
    [0, 1e-12, 1e-6, 1e-3, 0.03, 0.1, 0.2, 0.35, 0.5, 0.8, 1.1, 1.5, 2, 3, 5, 10, 30, 80, 1e3, 1e7]
)
_NEAR_GRID = np.array([-0.1, -1e-3, 0.0, 1e-3, 0.1])
_SIZES = np.array([1e-18, 1e-9, 1e-4, 0.05, 0.5, 1.0, 3.0, 30.0, 1e4, 1e12])
_SIGNED_GRID = np.concatenate([-_SIZES, [0.0], _SIZES])
# Each step of the search cuts the range around a root into this many parts.
_PARTS = 40
_ROOTS_PER_DECISION = 6
_MAX_ROOTS = 150


@dataclass(frozen=True, eq=False)
class Line:
    """The tokens that differ from `base` in `field` alone; `follower` keeps its distance from it, if named."""

    base: Token
    field: Field
    follower: str | None = None

    def at(self, positions: Array) -> Columns:
        return _points([self], [positions])


@dataclass(frozen=True, eq=False)
class Root:
    """A decision goes one way at `low`, and another at `high`."""

    key: Key
    line: Line
    low: float
    high: float

    @property
    def place(self) -> tuple[Line, str]:
        """Return what two roots share if they are one threshold, computed in two ways."""
        return self.line, f"{self.low:.5g}" if abs(self.low) > 1e-30 else "0"


def find_roots(tracing: Tracing, lines: Sequence[Line], constants: Iterable[float]) -> list[Root]:
    grids = [_grid(line, constants) for line in lines]
    starts = np.cumsum([0, *map(len, grids)])
    roots: list[Root] = []
    for key, signs in _signs(tracing, lines, grids).items():
        found: dict[object, Root] = {}
        for flip in np.flatnonzero((signs[:-1] != signs[1:]) & np.isfinite(signs[:-1] + signs[1:])):
            number = int(np.searchsorted(starts, flip, "right")) - 1
            line, at = lines[number], flip - starts[number]
            if at + 1 < len(grids[number]):
                kind = (line.field, line.follower, signs[flip] > signs[flip + 1], *_context(line))
                found.setdefault(kind, Root(key, line, grids[number][at], grids[number][at + 1]))
        roots += _spread(list(found.values()), _ROOTS_PER_DECISION)
    roots = _spread(roots, _MAX_ROOTS)
    return _narrowed(tracing, roots) if roots else []


def join(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _context(line: Line) -> list[float]:
    """Return the signs of the other streams, such as the advantage, which often choose between thresholds."""
    return [np.sign(value) for name, value in line.base.items() if name != line.field.name]


def _spread(roots: list[Root], count: int) -> list[Root]:
    return roots if len(roots) <= count else [roots[at] for at in np.linspace(0, len(roots) - 1, count).astype(int)]


def _grid(line: Line, constants: Iterable[float]) -> Array:
    special = np.array([value for constant in constants for value in (constant, -constant)])
    if line.field.role not in LOGPROBS:
        return np.unique(np.concatenate([_SIGNED_GRID, special]).astype(np.float32))
    near = [value + _NEAR_GRID for value in line.base.values() if value < 0]
    positions = np.concatenate([_LOGPROB_GRID, special, *near]).astype(np.float32)
    return np.unique(positions[positions <= 0])


def _narrowed(tracing: Tracing, roots: list[Root]) -> list[Root]:
    """Close in on all roots at once, until each lies between two neighbouring float32 numbers."""
    low, high = (_ordinals(np.array([getattr(root, end) for root in roots], np.float32)) for end in ("low", "high"))
    lines, rows, alive = [root.line for root in roots], np.arange(len(roots)), np.ones(len(roots), bool)
    while (high - low)[alive].max(initial=0) > 1:
        points = np.linspace(low, high, _PARTS + 1, axis=1).round().astype(np.int64)
        signs = _signs(tracing, lines, list(_floats(points)))
        own = np.zeros(points.shape)
        for row, root in enumerate(roots):
            own[row] = signs[root.key].reshape(points.shape)[row] if root.key in signs else 0
        flips = (own[:, :-1] != own[:, 1:]) & (points[:, :-1] != points[:, 1:])
        first = flips.argmax(axis=1)
        low, high, alive = points[rows, first], points[rows, first + 1], alive & flips.any(axis=1)
    ends = zip(roots, _floats(low).tolist(), _floats(high).tolist(), alive, strict=True)
    return [Root(root.key, root.line, start, end) for root, start, end, found in ends if found]


def _signs(tracing: Tracing, lines: Sequence[Line], grids: Sequence[Array]) -> dict[Key, Array]:
    """Return, for each decision that is made token by token, the sign of its gap at each point."""
    count = sum(map(len, grids))
    pieces: dict[Site, list[Array]] = defaultdict(list)
    for decision in tracing(_points(lines, grids)).decisions:
        if decision.kind != "ranking" and decision.gap.size:
            whole = decision.gap.size % count == 0
            pieces[decision.site].append(decision.gap.reshape(count, -1)[:, 0] if whole else decision.gap.ravel())
    gaps = {site: np.concatenate(parts) for site, parts in pieces.items()}  # chunks, or several uses of one helper
    return {
        (site, use): np.sign(row)
        for site, gap in gaps.items()
        if gap.size % count == 0
        for use, row in enumerate(gap.reshape(-1, count)[:4])
    }


def _points(lines: Sequence[Line], grids: Sequence[Array]) -> Columns:
    """Return the tokens at each line's positions, one line after another."""
    counts, positions = [len(grid) for grid in grids], np.concatenate(grids).astype(np.float64)
    columns = {}
    for name in lines[0].base:
        moves = np.repeat([name in (line.field.name, line.follower) for line in lines], counts)
        distance = np.repeat([line.base[name] - line.base[line.field.name] for line in lines], counts)
        moved = np.where(distance == 0, positions, np.minimum(positions + distance, 0.0))
        columns[name] = np.where(moves, moved, np.repeat([line.base[name] for line in lines], counts))
    return columns


def _ordinals(values: Array) -> Array:
    """Number the float32 values in order, so that halving a range takes at most 32 steps at any magnitude."""
    return np.abs(values).view(np.int32).astype(np.int64) * np.where(values < 0, -1, 1)


def _floats(ordinals: Array) -> Array:
    return np.abs(ordinals).astype(np.int32).view(np.float32) * np.where(ordinals < 0, -1, 1).astype(np.float32)
