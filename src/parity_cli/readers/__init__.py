"""Reads users' data files, for every command that takes data. docs/data-files.md lists the formats and limits.

discovery finds the files; a format's module reads one as `Table`s; token_tables and assembly make `Chunk`s of those.
"""

from parity_cli.readers.discovery import find_files
from parity_cli.readers.fields import MASK, SAMPLER, SEQUENCE, TRAINER, Roles
from parity_cli.readers.model import Chunk, Row, place
from parity_cli.readers.reading import read_chunks
from parity_cli.readers.rows import read_rows

__all__ = [
    "MASK",
    "SAMPLER",
    "SEQUENCE",
    "TRAINER",
    "Chunk",
    "Roles",
    "Row",
    "find_files",
    "place",
    "read_chunks",
    "read_rows",
]
