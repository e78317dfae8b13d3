"""Finds the rows in a loaded .json or .pt file: a list of rows, a dict of columns, or a dict that holds either."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parity_cli.readers.arrays import in_memory, read_arrays
from parity_cli.readers.fields import Roles, Selection
from parity_cli.readers.model import Table, place
from parity_cli.readers.records import SEQUENCES, Record, read_records, split_columns
from parity_stubs.errors import ParityError

# slime keeps its rows under the first two; verl's DataProto keeps its tensors under the third.
_HOLDERS = ("samples", "rollout_data", "batch")


def read_document(path: Path, document: Any, roles: Roles) -> Iterator[Table]:
    shared: dict[str, Any] = {}
    if isinstance(document, dict):
        holder = next((key for key in _HOLDERS if isinstance(document.get(key), list | dict)), None)
        if holder:
            shared = {name: value for name, value in document.items() if isinstance(value, str | int)}
            if isinstance(document.get("non_tensor_batch"), dict):
                shared |= document["non_tensor_batch"]
            document = document[holder]
    if isinstance(document, list | tuple):
        return read_records(path, _listed_rows(path, document, shared), roles)
    if isinstance(document, dict):
        return _read_columns(path, shared | document, roles)
    raise ParityError(f"{path} should hold named fields, or a list of rows, but is a {type(document).__name__}.")


def _listed_rows(path: Path, rows: Sequence[Any], shared: Mapping[str, Any]) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise ParityError(f"{place(path, number)} should hold named fields, but is a {type(row).__name__}.")
        yield None, {**shared, **row}


def _read_columns(path: Path, columns: Mapping[str, Any], roles: Roles) -> Iterator[Table]:
    selection = roles.select(list(columns), str(path))
    needed = {name: columns[name] for name in selection.needed}
    arrays = {name: np.asarray(value) for name, value in columns.items() if isinstance(value, np.ndarray | int | str)}
    arrays |= {
        name: np.array(needed[name], object) for name in selection.row_labels if _is_list_of_labels(needed[name])
    }
    if _are_arrays_of_sequences(arrays, selection):
        return read_arrays(path, {name: in_memory(array) for name, array in arrays.items()}, roles)
    if _is_one_sequence(needed, selection):
        return read_records(path, [(None, needed)], roles)
    rows = split_columns(needed, selection, str(path))
    return read_records(path, ((None, row) for row in rows), roles)


def _are_arrays_of_sequences(arrays: Mapping[str, Any], selection: Selection) -> bool:
    """Whether every essential field is an array, and no label is given for each token, as a token table has it."""
    if not all(name in arrays for name in selection.essential):
        return False
    shape = max(arrays[name].shape for name in selection.essential)
    return shape != () and all(arrays[name].shape != shape for name in selection.row_labels & arrays.keys())


def _is_list_of_labels(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) in ({str}, {int})


def _is_one_sequence(columns: Mapping[str, Any], selection: Selection) -> bool:
    """Whether the columns are flat lists of one sequence's tokens, with no list of labels to divide them."""
    lists = {name: value for name, value in columns.items() if isinstance(value, SEQUENCES)}
    cells = (cell for name in selection.essential for cell in lists.get(name, ()))
    return not selection.row_labels & lists.keys() and not any(isinstance(cell, SEQUENCES) for cell in cells)
