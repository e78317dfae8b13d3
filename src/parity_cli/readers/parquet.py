"""Parquet, with one sequence a row and a list column for each per-token field."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import numpy as np

from parity_cli.readers.assembly import NULL_ROW, Column, assemble
from parity_cli.readers.fields import Roles
from parity_cli.readers.limits import CHUNK_ROWS, CHUNK_TOKENS, MAX_ROW_TOKENS, refuse_bomb
from parity_cli.readers.model import Chunk
from parity_stubs.errors import ParityError

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    raise ParityError("Reading parquet needs pyarrow. Run: pip install 'parity-rl[parquet]'") from None


def read(path: Path, roles: Roles) -> Iterator[Chunk]:
    with path.open("rb") as stream:
        try:
            # Without these two settings, pyarrow loads a whole row group at once.
            file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
            yield from _chunks(path, file, roles)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ParityError(f"{path} is damaged, or is not a parquet file ({str(error).strip()}).") from None


def _chunks(path: Path, file: pq.ParquetFile, roles: Roles) -> Iterator[Chunk]:
    schema = file.schema_arrow
    selection = roles.select(schema.names, str(path))
    names = [name for name in selection.needed if schema.names.count(name) == 1 and _fits(schema.field(name).type)]
    for name in selection.needed:
        if name not in names and name not in selection.dispensable:
            kind = " and ".join(str(field.type) for field in schema if field.name == name)
            raise ParityError(f"{path}: {name} should be a list of numbers, a number or a string, but is {kind}.")
    done = 0
    for group, rows in enumerate(_batch_sizes(path, file, names)):
        for batch in file.iter_batches(rows, [group], names, use_threads=False):
            batch.validate(full=True)
            columns = {name: _column(batch.column(name)) for name in names}
            yield assemble(path, np.arange(len(batch)) + done + 1, columns, selection)
            done += len(batch)
    if done != file.metadata.num_rows:
        raise ParityError(f"{path} is damaged: it should have {file.metadata.num_rows:,} rows, but has {done:,}.")


def _batch_sizes(path: Path, file: pq.ParquetFile, names: Sequence[str]) -> list[int]:
    """Return how many rows to take at a time from each row group, having held its stated sizes to the limits."""
    leaves = [leaf for leaf, parts in enumerate(file.reader.column_paths) if parts[0] in names]
    try_metadata(path, file, names)
    sizes, unpacked = [], 0
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        columns = [group.column(leaf) for leaf in leaves]
        unpacked += sum(max(4 * column.num_values, column.total_uncompressed_size) for column in columns)
        width = max(1, max((column.num_values for column in columns), default=0) // max(1, group.num_rows))
        if width > MAX_ROW_TOKENS:
            raise ParityError(f"{path} has rows of {width:,} tokens, past the limit of {MAX_ROW_TOKENS:,} for a row.")
        sizes.append(min(CHUNK_ROWS, max(1, CHUNK_TOKENS // width)))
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


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: pa.DataType) -> bool:
    return any(
        test(kind) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_null)
    )


def _fits(kind: pa.DataType) -> bool:
    if _is_list(kind):
        return _is_number(kind.value_type)
    plain = kind.value_type if pa.types.is_dictionary(kind) else kind
    return _is_number(plain) or plain in (pa.string(), pa.large_string(), pa.string_view())


def _column(array: pa.Array) -> Column:
    if not _is_list(array.type):
        return Column(np.array(array.to_pylist(), dtype=object))
    lengths = array.value_lengths()
    values = array.flatten()
    numbers = (values.cast(pa.float64()) if values.null_count else values).to_numpy(zero_copy_only=False)
    return Column(
        numbers if len(numbers) else np.zeros(0),
        (lengths.fill_null(NULL_ROW) if lengths.null_count else lengths).to_numpy(),
    )
