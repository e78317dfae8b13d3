"""Says where a user's contract allows more than the shipped one that it extends."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from parity_cli import notices
from parity_cli.contract.cells import NUMBERS_OF_MODE
from parity_harness.contract.model import Cell, Contract

# Up to this many times the shipped limit is tuning, which is noted. More may leave a check that cannot fail.
WARN_ABOVE = 2.0
_SHOWN = 3
# A limit allows more as it grows, unless it is named min_*, or is one of these, which bound a ratio around 1.
_AROUND_ONE = ("clip_low", "clip_high", "multiplicative_error")

# What changed, in words, and how many times as much it allows.
Change = tuple[str, float]


def report_loosening(contract: Contract, base: Contract) -> None:
    changes = [*_cells(contract, base), *_limits(contract, base, "")]
    changes += [(f"{name} need not be bitwise", math.inf) for name in base.always_bitwise - contract.always_bitwise]
    looser = sorted((change for change in changes if change[1] > 1), key=lambda change: (-change[1], change[0]))
    if not looser:
        return
    listed = "; ".join(text for text, _ in looser[:_SHOWN])
    rest = f"; and {len(looser) - _SHOWN} more" if len(looser) > _SHOWN else ""
    say = notices.warn if looser[0][1] > WARN_ABOVE else notices.note
    say(f"The contract {contract.name} loosens {base.name}: {listed}{rest}.")


def _cells(contract: Contract, base: Contract) -> Iterator[Change]:
    """Yield each change once, with the first cell that it applies to and how many others."""
    places: dict[Change, list[str]] = {}
    for key in (*contract.cells, *contract.overrides):
        if key[:3] in base.cells and base.cell(*key).usable:
            for change in _cell(contract.cell(*key), base.cell(*key)):
                places.setdefault(change, []).append(" / ".join(key))
    for (text, times), (first, *others) in places.items():
        yield f"{text} in {first}" + (f" and {len(others)} more cells" if others else ""), times


def _cell(cell: Cell, base: Cell) -> Iterator[Change]:
    if cell.status not in (base.status, "applicable"):
        yield f"status {base.status} -> {cell.status}", math.inf
    elif cell.mode not in (base.mode, "bitwise"):
        yield f"mode {base.mode} -> {cell.mode}", math.inf
    else:
        for name in NUMBERS_OF_MODE[cell.mode or ""]:
            yield from _limits(getattr(cell, name), getattr(base, name), name)


def _limits(own: Any, base: Any, where: str) -> Iterator[Change]:
    """Yield a change for each number, however deep it lies in records and tables."""
    if is_dataclass(base):
        own, base = ({field.name: getattr(record, field.name) for field in fields(base)} for record in (own, base))
    if isinstance(base, Mapping):
        for key in (key for key in base if isinstance(key, str)):
            yield from _limits(own[key], base[key], f"{where}.{key}".lstrip("."))
    elif type(base) in (int, float) and own != base:
        name = where.rpartition(".")[2]
        new, old = (abs(own - 1), abs(base - 1)) if name in _AROUND_ONE else (own, base)
        if name.startswith("min_"):
            new, old = old, new
        yield f"{where} {base:g} -> {own:g}", new / old if old else math.inf
