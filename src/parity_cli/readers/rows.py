"""Reads data files row by row, for callers that need each sequence whole."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from parity_cli.readers.discovery import find_files
from parity_cli.readers.fields import SEQUENCE, Roles
from parity_cli.readers.model import Chunk, Row, place
from parity_cli.readers.reading import read_chunks
from parity_stubs.errors import ParityError


def read_rows(
    path: Path,
    wanted: Mapping[str, Sequence[str]],
    *,
    optional: Collection[str] = (),
    names: Mapping[str, str] = {},
) -> Iterator[Row]:
    """Yield the rows of a file or folder. `Roles` explains the arguments.

    An optional role is left out of a row where it is absent or wholly null. For a folder, `find_files(...).notice`
    says what was skipped.
    """
    roles = Roles({**wanted, "sequence": SEQUENCE}, optional, ("sequence",), names)
    for file in find_files([path], roles).files:
        for chunk in read_chunks(file, roles):
            for row in range(len(chunk.numbers)):
                yield _row(chunk, row, optional)


def _row(chunk: Chunk, row: int, optional: Collection[str]) -> Row:
    number = int(chunk.numbers[row])
    values = {}
    for role, tokens in chunk.tokens.items():
        own = tokens[chunk.starts[row] : chunk.starts[row + 1]]
        if not (role in optional and own.size and np.isnan(own).all()):
            values[role] = own.copy()
    for role, scalars in chunk.scalars.items():
        if scalars[row] is not None:
            values[role] = np.asarray(scalars[row])
        elif role not in (*optional, "sequence"):
            raise ParityError(f"{place(chunk.file, number)}: {chunk.fields[role]} is null.")
    return Row(chunk.file, number, values)
