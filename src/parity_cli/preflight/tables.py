"""Measures a parquet table, reading only the columns that a rule names."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from parity_cli.preflight.paths import Breach
from parity_cli.preflight.spelling import count, spell
from parity_cli.readers.parquet import pa, pq, try_metadata  # type: ignore[attr-defined]
from parity_stubs.errors import ParityError

if TYPE_CHECKING:
    from jaxtyping import Int

MAX_ROWS = 50_000_000
MAX_COLUMN_BYTES = 2 << 30


@dataclass(frozen=True)
class TableFacts:
    """What a table should hold, or does. Null and empty fields were not asked for, or could not be measured."""

    sha256: str | None = None
    rows: int | None = None
    distinct_keys: int | None = None
    true_count: Mapping[str, int] = field(default_factory=dict)


def check_table(path: Path, expected: TableFacts, unique: Sequence[str]) -> tuple[TableFacts, list[Breach]]:
    """Return what the file holds, and how that differs from `expected`. A corrupt file is one such difference."""
    sha256, breaches = None, list[Breach]()
    try:
        with path.open("rb") as file:  # one handle, so that the hash and the counts are of the same file
            if expected.sha256:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            table = _read(file, path, [*unique, *expected.true_count])
            usable = [name for name in expected.true_count if _usable(table, name, breaches, boolean=True)]
            true_count = {name: sum(chunk.true_count for chunk in table[name].chunks) for name in usable}
            keys = [name for name in unique if _usable(table, name, breaches, boolean=False)]
            distinct = _distinct(table, keys, breaches) if keys and len(keys) == len(unique) else None
    except (pa.ArrowException, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0].rstrip(".")
        return TableFacts(sha256), [Breach("a parquet table", f"a file that cannot be read as one ({reason})")]
    found = TableFacts(sha256, table.num_rows, distinct, true_count)
    return found, [*_differences(expected, found), *breaches]


def _read(file: Any, path: Path, wanted: Sequence[str]) -> Any:
    footer = pq.read_metadata(file)
    names = footer.schema.to_arrow_schema().names
    # With no column named, one is read all the same: the footer's row count alone would pass a file with no data.
    columns = [name for name in dict.fromkeys(wanted) if name in names] or names[:1]
    try_metadata(path, pq.ParquetFile(file, metadata=footer), columns)
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    leaves = [number for number in range(footer.num_columns) if footer.schema.column(number).path in columns]
    size = sum(group.column(number).total_uncompressed_size for group in groups for number in leaves)
    if max(footer.num_rows, sum(group.num_rows for group in groups)) > MAX_ROWS or size > MAX_COLUMN_BYTES:
        raise ParityError(f"{path} is past the limit of {MAX_ROWS:,} rows, or {MAX_COLUMN_BYTES >> 30} GiB of columns.")
    opened = pq.ParquetFile(file, metadata=footer, read_dictionary=leaves, page_checksum_verification=True)
    table = opened.read(columns, use_threads=False)
    table.validate(full=True)
    if table.num_rows != footer.num_rows:
        raise ValueError(f"its footer counts {footer.num_rows:,} rows, and it holds {table.num_rows:,}")
    return table


def _usable(table: Any, name: str, breaches: list[Breach], *, boolean: bool) -> bool:
    if (times := table.column_names.count(name)) != 1:
        breaches.append(Breach(f"one column {name!r}", str(times or "none")))
        return False
    held = table[name].type
    held = held.value_type if pa.types.is_dictionary(held) else held
    if not pa.types.is_boolean(held) if boolean else pa.types.is_nested(held):
        breaches.append(Breach(f"{'booleans' if boolean else 'plain values'} in {name!r}", str(held)))
        return False
    if not boolean and table[name].null_count:
        breaches.append(Breach(f"a key in every row of {name!r}", count(table[name].null_count, "null")))
        return False
    return True


def _distinct(table: Any, names: Sequence[str], breaches: list[Breach]) -> int:
    """Count the different keys. They are held against the rows found, so a short file is not blamed for repeats."""
    if not table.num_rows:
        return 0
    codes = _key_codes(table, names)
    ordered = np.sort(codes)
    repeats = ordered[1:] == ordered[:-1]
    if extra := int(repeats.sum()):
        row = int(np.argmax(codes == ordered[np.argmax(repeats)]))
        example = ", ".join(spell(table[name][row].as_py()) for name in names)
        breaches.append(Breach(f"unique ({', '.join(names)})", f"{count(extra, 'duplicate')}, such as ({example})"))
    return len(codes) - extra


def _key_codes(table: Any, names: Sequence[str]) -> Int[np.ndarray, " rows"]:
    """Number the rows so that two have one number exactly when their keys are equal."""
    codes, span = np.zeros(table.num_rows, np.int64), 1
    for name in names:
        values = table[name]
        if pa.types.is_floating(values.type):
            values = pa.chunked_array([values.to_numpy().astype(float) + 0.0])  # -0.0 and 0.0 are one key
        column = values.dictionary_encode().combine_chunks()
        if span * len(column.dictionary) >= 1 << 63:
            codes, span = np.unique(codes, return_inverse=True)[1], table.num_rows
        codes *= len(column.dictionary)
        codes += column.indices.to_numpy()
        span *= len(column.dictionary)
    return codes


def _differences(expected: TableFacts, found: TableFacts) -> Iterator[Breach]:
    if expected.rows not in (None, found.rows):
        yield Breach(count(expected.rows or 0, "row"), f"{found.rows:,}")
    for name, true in found.true_count.items():
        if true != expected.true_count[name]:
            yield Breach(f"{expected.true_count[name]:,} true in {name!r}", f"{true:,}")
    if expected.sha256 != found.sha256:
        yield Breach(f"sha256 {expected.sha256}", str(found.sha256))
