"""Streams one data file as chunks."""

import importlib
from collections.abc import Generator
from pathlib import Path

from parity_cli.readers.assembly import assemble
from parity_cli.readers.fields import Roles
from parity_cli.readers.formats import FORMATS, format_of, unpacked
from parity_cli.readers.model import Chunk
from parity_cli.readers.token_tables import join_tokens
from parity_stubs.errors import ParityError


def read_chunks(file: Path, roles: Roles) -> Generator[Chunk, None, None]:
    """Stream one file in bounded memory. Raises `ParityError` on a bad one."""
    module = format_of(file)
    if module is None:
        raise ParityError(
            f"Cannot tell the format of {file}. Its name should end in one of {', '.join(FORMATS)}, "
            "with or without .gz, .bz2 or .xz. A pickle is never loaded."
        )
    reader = importlib.import_module(f"{__package__}.{module}")
    try:
        with unpacked(file) as content:
            for table in join_tokens(file, reader.read(file, content, roles)):
                yield assemble(file, table)
    except OSError as error:
        raise ParityError(f"Cannot read {file}: {error.strerror or error}.") from None
