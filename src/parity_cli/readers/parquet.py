"""Parquet, streamed by row group."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from parity_cli.readers.arrow import read_batches, rows_at_a_time, select_columns
from parity_cli.readers.fields import Roles
from parity_cli.readers.limits import MAX_ROW_TOKENS, refuse_bomb
from parity_cli.readers.model import Table
from parity_stubs.errors import ParityError

# isort: split
# These come last so that, without pyarrow, the arrow module has said how to install it.
import pyarrow as pa
import pyarrow.parquet as pq


def read(path: Path, content: Path, roles: Roles) -> Iterator[Table]:
    with content.open("rb") as stream:
        try:
            # Without these two settings, pyarrow loads a whole row group at once.
            file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
            selection, names = select_columns(path, file.schema_arrow, roles)
            try_metadata(content, file, names)
            yield from read_batches(path, _batches(path, file, names), selection, roles)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ParityError(f"{path} is damaged, or is not a parquet file ({str(error).strip()}).") from None


def _batches(path: Path, file: pq.ParquetFile, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    done = 0
    for group, rows in enumerate(_batch_sizes(path, file, names)):
        for batch in file.iter_batches(rows, [group], names, use_threads=False):
            batch.validate(full=True)
            yield batch
            done += len(batch)
    if done != file.metadata.num_rows:
        raise ParityError(f"{path} is damaged: it should have {file.metadata.num_rows:,} rows, but has {done:,}.")


def _batch_sizes(path: Path, file: pq.ParquetFile, names: Sequence[str]) -> list[int]:
    """Return how many rows to take at a time from each row group, having held its stated sizes to the limits."""
    leaves = [leaf for leaf, parts in enumerate(file.reader.column_paths) if parts[0] in names]
    sizes, unpacked = [], 0
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        columns = [group.column(leaf) for leaf in leaves]
        unpacked += sum(max(4 * column.num_values, column.total_uncompressed_size) for column in columns)
        tokens = max((column.num_values for column in columns), default=0)
        width = tokens // max(1, group.num_rows)
        if width > MAX_ROW_TOKENS:
            raise ParityError(f"{path} has rows of {width:,} tokens, past the limit of {MAX_ROW_TOKENS:,} for a row.")
        sizes.append(rows_at_a_time(group.num_rows, tokens))
    refuse_bomb(path, unpacked)
    return sizes


class _NoData(io.FileIO):
    def read(self, size: int | None = -1) -> NoReturn:
        raise EOFError


def try_metadata(path: Path, file: pq.ParquetFile, names: Sequence[str]) -> None:
    """Raise if the columns' metadata is damaged, on which `RowGroupMetaData.column` would abort the process.

    A read does raise. It is stopped at its first byte of data, since the sizes are not yet known to be safe.
    """
    with _NoData(path) as stream:
        probe = pq.ParquetFile(stream, metadata=file.metadata, buffer_size=1 << 10, pre_buffer=False)
        for group, name in itertools.product(range(file.num_row_groups), names):
            with suppress(EOFError):
                next(probe.iter_batches(1, [group], [name], use_threads=False), None)
