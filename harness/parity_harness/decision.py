"""What a traced call decided: each comparison, clamp and selection that it ran."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from parity_harness.case import Array


@dataclass(frozen=True)
class Site:
    """One operation in the source. `offset` tells apart those on a line, and `part` the two bounds of a clamp."""

    file: str
    line: int
    offset: int
    op: str
    part: int = 0


@dataclass(frozen=True, eq=False)
class Decision:
    """`gap` is left operand minus right, and `taken` is the way each element went.

    A `test` gives booleans, a `kink` is continuous (clamp, maximum, abs), and a `ranking` gives positions.
    `exact` means that an input itself was compared with a constant, which rounding cannot sway.
    """

    site: Site
    kind: Literal["test", "kink", "ranking"]
    gap: Array
    taken: Array
    constant: float | None = None
    exact: bool = False


@dataclass(frozen=True)
class Trace:
    """`detaches` cut the graph. `narrows` and `halves` tell whether any 32-bit, or 16-bit, arithmetic ran."""

    decisions: tuple[Decision, ...] = ()
    detaches: tuple[Site, ...] = ()
    constants: frozenset[float] = frozenset()
    functions: frozenset[tuple[str, str]] = frozenset()
    narrows: bool = False
    halves: bool = False
