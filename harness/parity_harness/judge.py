"""Holds one observation against another, under a pair of cells. numpy only, so no side can bend it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from parity_harness.case import Array, Expectation, Observation
from parity_harness.contract.model import Cell
from parity_harness.dtypes import FORMATS

Kind = Literal["raises", "edits", "off_graph", "shape", "value", "gradient", "both"]


@dataclass(frozen=True, eq=False)
class Bounds:
    """What a value and a gradient should be, and how far from that each element may lie."""

    value: Array
    value_allowance: Array
    gradient: Array | None
    gradient_allowance: Array


@dataclass(frozen=True, eq=False)
class Judgment:
    """`kind` is None if the observation holds. `share` is the most that any element used of its allowance."""

    kind: Kind | None
    share: float = 0.0
    difference: float = 0.0
    value_wrong: Array | None = None
    gradient_wrong: Array | None = None

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("value", "gradient", "both")

    @property
    def parts(self) -> frozenset[str]:
        """Return which of "value" and "gradient" do not hold."""
        if self.kind in ("value", "gradient"):
            return frozenset({self.kind})
        return frozenset(("value", "gradient") if self.kind else ())


def bounds(
    cells: tuple[Cell, Cell], dtype: str, expectation: Expectation, against: tuple[Observation, Observation]
) -> Bounds:
    """Return the bounds around `against`: one observation for the value, and one for the gradient."""
    value, gradient = against[0].value, against[1].gradient
    assert value is not None
    form = FORMATS[dtype]
    # A sum of n terms, kept in float32 or better, may lose n/2 roundings.
    summing = expectation.terms / 2 * min(form.eps, FORMATS["float32"].eps)

    def allowance(cell: Cell, reference: Array | None, scale: Array | None, extra: float, count: int) -> Array:
        if cell.mode == "bitwise" or reference is None:
            return np.float64(0)
        if cell.mode == "tolerance":
            return cell.atol + cell.rtol * np.abs(reference)  # type: ignore[operator]
        assert cell.factor is not None and scale is not None
        return (cell.factor * form.eps + extra) * scale + form.tiny * expectation.floor * count

    return Bounds(
        value,
        allowance(cells[0], value, expectation.value_scale, summing, max(expectation.terms, 1)),
        gradient,
        allowance(cells[1], gradient, expectation.gradient_scale, 0.0, 1),
    )


def judge(observed: Observation, expected: Bounds, ignored: Array | None = None) -> Judgment:
    """Compare, leaving out the `ignored` elements of the value so long as they are finite."""
    if observed.value is None:
        return Judgment("raises")
    if observed.value.shape != expected.value.shape:
        return Judgment("shape")
    error = np.abs(observed.value - expected.value)
    if ignored is not None:
        error = np.where(ignored & np.isfinite(error), 0.0, error)
    value_wrong, share = _exceeds(error, expected.value_allowance)
    gradient_wrong = None
    if expected.gradient is not None and observed.gradient is not None:
        gradient_wrong, used = _exceeds(np.abs(observed.gradient - expected.gradient), expected.gradient_allowance)
        share = max(share, used)

    kind: Kind | None = None
    if observed.edited:
        kind = "edits"
    elif expected.gradient is not None and expected.gradient.size and observed.gradient is None and value_wrong is None:
        kind = "off_graph"
    elif value_wrong is not None:
        kind = "value" if gradient_wrong is None else "both"
    elif gradient_wrong is not None:
        kind = "gradient"
    return Judgment(kind, share, float(error.max(initial=0.0)), value_wrong, gradient_wrong)


def _exceeds(error: Array, allowance: Array) -> tuple[Array | None, float]:
    """Return where the error is too large, or None, and the largest share of the allowance. NaN is too large."""
    within = error <= allowance
    if not within.all():
        return ~within, np.inf
    return None, float((error / (allowance + 5e-324)).max(initial=0.0))


def metric_differs(observed: Array, expected: Array, cell: Cell) -> bool:
    """A per-token metric and a scalar one are compared by their means, which is what a trainer logs."""
    assert cell.atol is not None and cell.rtol is not None
    if not expected.size or not observed.size or not np.isfinite(expected).all():
        return False
    if observed.shape != expected.shape:
        observed, expected = observed.mean(), expected.mean()
    return not (np.abs(observed - expected) <= cell.atol + cell.rtol * np.abs(expected)).all()
