"""A case, and what a side did on it. Plain data: arrays, never tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

if TYPE_CHECKING:
    # Shapes differ by target and by field, so `Interface` states them. numpy's stubs lose the type in most arithmetic.
    Array: TypeAlias = np.ndarray | Any
else:
    Array = np.ndarray

# The regime of the few cases that are run only to see what code a side holds.
SAMPLE = "sample"


@dataclass(frozen=True, eq=False)
class Case:
    """One call. An optional input that is absent, or an option left at its default, has no entry.

    The result is multiplied by `scale` before the backward pass, as a trainer does. `packed` holds the lengths of the
    sequences that the tokens form in upstream's own `compute_loss`. A `probe` describes a hazard that the case tries.
    """

    arrays: dict[str, Array]
    options: dict[str, Any]
    dtype: str
    regime: str
    seed: int = 0
    scale: float = 1.0
    packed: tuple[int, ...] = ()
    probe: str = ""
    test_invariances: bool = False

    @property
    def size(self) -> int:
        return max((array.size for array in self.arrays.values()), default=0)

    @property
    def is_finite(self) -> bool:
        return not any(array.dtype.kind == "f" and np.isnan(array).any() for array in self.arrays.values())


@dataclass(frozen=True)
class Note:
    """Something about a call that leaves the numbers alone. A `crash` would stop the real trainer."""

    kind: Literal["crash", "metric", "other"]
    subject: str
    message: str


@dataclass(frozen=True, eq=False)
class Observation:
    """`value` is None if the call raised. `gradient` is None if the value does not depend on the policy's input."""

    value: Array | None = None
    gradient: Array | None = None
    metrics: dict[str, Array] = field(default_factory=dict)
    edited: tuple[str, ...] = ()
    error: str | None = None
    notes: tuple[Note, ...] = ()
    form: str = ""
    dtype: str = ""
    where: tuple[str, int] | None = None

    @property
    def trouble(self) -> str | None:
        """Return how the call failed to give finite numbers, or None."""
        if self.value is None:
            return self.error
        if not np.isfinite(self.value).all():
            return "gives NaN" if np.isnan(self.value).any() else "gives an infinite value"
        if self.gradient is not None and not np.isfinite(self.gradient).all():
            return "gives a gradient that is NaN or infinite"
        return None


@dataclass(frozen=True, eq=False)
class Expectation:
    """Upstream's observation in float64, and how far rounding could move it, in units of eps.

    `terms` is the length of the sum behind the value, and `floor` bounds what may multiply a number that underflows.
    """

    observation: Observation
    value_scale: Array | None = None
    gradient_scale: Array | None = None
    terms: int = 0
    floor: float = 1.0
