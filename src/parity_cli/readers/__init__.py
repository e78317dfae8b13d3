"""Reads users' data files, for every command that takes data. docs/data-files.md lists the formats and limits."""

from parity_cli.readers.discovery import find_files
from parity_cli.readers.fields import MASK, SAMPLER, TRAINER, Roles
from parity_cli.readers.model import Chunk, Row, place
from parity_cli.readers.reading import read_chunks, read_rows

__all__ = ["MASK", "SAMPLER", "TRAINER", "Chunk", "Roles", "Row", "find_files", "place", "read_chunks", "read_rows"]
