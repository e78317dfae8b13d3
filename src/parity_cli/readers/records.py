"""Gathers rows that come one at a time, as mappings of Python values or arrays, into chunks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from parity_cli.readers.assembly import NULL_ROW, Column, assemble
from parity_cli.readers.fields import Roles, Selection
from parity_cli.readers.limits import CHUNK_ROWS, CHUNK_TOKENS
from parity_cli.readers.model import Chunk, place
from parity_stubs.errors import ParityError

SEQUENCES = (list, tuple, np.ndarray)
_SCALARS = {str, int, float, bool, type(None)}
_UNFIT = (TypeError, ValueError, OverflowError)


def read_records(path: Path, records: Iterable[tuple[int, Mapping[str, Any]]], roles: Roles) -> Iterator[Chunk]:
    """Read numbered records. A value may still be undecoded JSON, so that unwanted fields cost next to nothing."""
    keys: tuple[str, ...] | None = None
    selection = Selection({}, {}, frozenset())
    needed: list[str] = []
    numbers: list[int] = []
    rows: list[list[Any]] = []
    size = 0
    for number, record in records:
        chosen = selection
        if keys != (keys := tuple(record)):
            chosen = roles.select(keys, place(path, number))
        changed = chosen is not selection and chosen != selection
        if rows and (changed or size >= CHUNK_TOKENS * len(needed) or len(rows) >= CHUNK_ROWS):
            yield _chunk(path, numbers, rows, selection)
            numbers, rows, size = [], [], 0
        if changed:
            selection, needed = chosen, chosen.needed
        try:
            row, row_size = _cells(record, needed)
        except (ValueError, RecursionError) as error:
            raise ParityError(f"{place(path, number)} holds a value that cannot be read: {error}.") from None
        numbers.append(number)
        rows.append(row)
        size += row_size
    if rows:
        yield _chunk(path, numbers, rows, selection)


def _cells(record: Mapping[str, Any], needed: Sequence[str]) -> tuple[list[Any], int]:
    """Return a record's cells and their size, less the list of one in which NeMo-RL wraps every field."""
    cells, size, wrapped = [], 0, False
    for name in needed:
        cell = record[name]
        if type(cell) is msgspec.Raw:
            cell = msgspec.json.decode(cell)
        if isinstance(cell, SEQUENCES):
            if len(cell) == 1 and isinstance(cell[0], SEQUENCES):
                wrapped = True
                size += len(cell[0])
            size += len(cell)
        elif type(cell) is str:
            size += len(cell)
        cells.append(cell)
    if wrapped:
        cells = [cell[0] if isinstance(cell, SEQUENCES) and len(cell) == 1 else cell for cell in cells]
    return cells, size


def _chunk(path: Path, numbers: Sequence[int], rows: Sequence[Sequence[Any]], selection: Selection) -> Chunk:
    columns = {}
    for name, cells in zip(selection.needed, zip(*rows, strict=True), strict=True):
        try:
            columns[name] = _column(cells)
        except _UNFIT:
            if name not in selection.dispensable:
                raise ParityError(
                    f"{place(path, numbers[_first_unfit(cells)])}: {name} should be a flat list of numbers in "
                    "every row, or one number or string in every row."
                ) from None
    return assemble(path, np.array(numbers), columns, selection)


def _column(cells: Sequence[Any]) -> Column:
    kinds = set(map(type, cells))
    if kinds <= _SCALARS:
        return Column(np.array(cells, dtype=object))
    if not kinds <= {*SEQUENCES, type(None)}:
        raise TypeError(kinds)
    lengths = np.array([NULL_ROW if cell is None else len(cell) for cell in cells])
    present = [cell for cell in cells if cell is not None]
    if np.ndarray not in kinds:
        return Column(np.fromiter(chain.from_iterable(present), np.float64, sum(map(len, present))), lengths)
    values = np.concatenate([cell if isinstance(cell, np.ndarray) else np.array(cell, np.float64) for cell in present])
    if values.ndim != 1:
        raise ValueError(values.shape)
    return Column(values, lengths)


def _first_unfit(cells: Sequence[Any]) -> int:
    example = next(cell for cell in cells if cell is not None)
    for row, cell in enumerate(cells):
        try:
            _column([example, cell])
        except _UNFIT:
            return row
    return 0
