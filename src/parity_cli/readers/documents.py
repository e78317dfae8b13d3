"""Finds the rows in a loaded .json or .pt file: a list of rows, a dict of columns, or a dict that holds either."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parity_cli.readers.arrays import in_memory, read_arrays
from parity_cli.readers.fields import Roles
from parity_cli.readers.limits import MAX_JSON_BYTES, refuse_crowded_json
from parity_cli.readers.model import Chunk, place
from parity_cli.readers.records import SEQUENCES, read_records
from parity_stubs.errors import ParityError
from parity_stubs.text import read_bytes

# slime keeps its rows under the first two; verl's DataProto keeps its tensors under the third.
_HOLDERS = ("samples", "rollout_data", "batch")


def read(path: Path, roles: Roles) -> Iterator[Chunk]:
    """Read a .json file."""
    text = read_bytes(path, MAX_JSON_BYTES)
    refuse_crowded_json(text, path)
    try:
        document = json.loads(text)
    except RecursionError:
        raise ParityError(f"{path} is nested too deeply to read.") from None
    except ValueError as error:
        raise ParityError(f"{path} is not valid JSON: {error}. If it has one row a line, name it .jsonl.") from None
    return read_document(path, document, roles)


def read_document(path: Path, document: Any, roles: Roles) -> Iterator[Chunk]:
    shared: dict[str, Any] = {}
    if isinstance(document, dict):
        for key in _HOLDERS:
            if isinstance(document.get(key), list | dict):
                shared = {name: value for name, value in document.items() if isinstance(value, str | int)}
                document = document[key]
                break
    if isinstance(document, list | tuple):
        return read_records(path, _listed_rows(path, document, shared), roles)
    if not isinstance(document, dict):
        raise ParityError(f"{path} should hold named fields, or a list of rows, but is a {type(document).__name__}.")
    columns = {**shared, **document}
    selection = roles.select(list(columns), str(path))
    essential = [name for name in selection.needed if name not in selection.dispensable]
    if all(isinstance(columns[name], np.ndarray) for name in essential):
        arrays = {name: np.asarray(value) for name, value in columns.items() if isinstance(value, np.ndarray | int)}
        return read_arrays(path, {name: in_memory(array) for name, array in arrays.items()}, roles)
    return read_records(path, _crosswise(path, {name: columns[name] for name in selection.needed}, essential), roles)


def _listed_rows(
    path: Path, rows: list[Any] | tuple[Any, ...], shared: Mapping[str, Any]
) -> Iterator[tuple[int, Mapping[str, Any]]]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise ParityError(f"{place(path, number)} should hold named fields, but is a {type(row).__name__}.")
        yield number, {**shared, **row}


def _crosswise(path: Path, columns: Mapping[str, Any], essential: list[str]) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Read a dict of columns by row. If no column holds lists, the dict is itself one row."""
    listed = {name: value for name, value in columns.items() if isinstance(value, SEQUENCES)}
    counts = {name: len(listed[name]) for name in essential if name in listed}
    if not any(isinstance(cell, SEQUENCES) for name in counts for cell in listed[name]):
        yield 1, columns
        return
    if len(set(counts.values())) > 1:
        shapes = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise ParityError(f"{path}: the shapes differ: {shapes} rows.")
    rows = max(counts.values())
    single = {name: value for name, value in columns.items() if name not in listed}
    for row in range(rows):
        cells = {name: value[row] for name, value in listed.items() if len(value) == rows}
        yield row + 1, single | {name: c.item() if isinstance(c, np.generic) else c for name, c in cells.items()}
