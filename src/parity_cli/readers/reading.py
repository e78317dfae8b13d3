"""The two ways to read a data file: fast, in chunks, or plainly, in rows."""

import importlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from parity_cli.readers.discovery import FORMATS, find_files
from parity_cli.readers.fields import Roles
from parity_cli.readers.model import Chunk, Row, place
from parity_stubs.errors import ParityError


def read_chunks(file: Path, roles: Roles) -> Iterator[Chunk]:
    """Stream one file in bounded memory. Raises `ParityError` on a bad one."""
    if file.suffix.lower() not in FORMATS:
        raise ParityError(f"Cannot tell the format of {file}. Its name should end in one of {', '.join(FORMATS)}.")
    reader = importlib.import_module(f"{__package__}.{FORMATS[file.suffix.lower()]}")
    try:
        yield from reader.read(file, roles)
    except OSError as error:
        raise ParityError(f"Cannot read {file}: {error.strerror or error}.") from None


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
    roles = Roles(wanted, optional, names=names)
    for file in find_files([path]).files:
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
        elif role not in optional:
            raise ParityError(f"{place(chunk.file, number)}: {chunk.fields[role]} is null.")
    return Row(chunk.file, number, values)
