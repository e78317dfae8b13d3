"""A .json file: one document, or one row a line as datasets writes it."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parity_cli.readers import json_lines
from parity_cli.readers.documents import read_document
from parity_cli.readers.fields import Roles
from parity_cli.readers.limits import MAX_JSON_BYTES, refuse_crowded_json
from parity_cli.readers.model import Table
from parity_stubs.errors import ParityError


def read(path: Path, content: Path, roles: Roles) -> Iterator[Table]:
    with content.open("rb") as file:
        text = file.read(min(content.stat().st_size, MAX_JSON_BYTES + 1))
    if _has_a_row_a_line(text):
        return json_lines.read(path, content, roles)
    if len(text) > MAX_JSON_BYTES:
        raise ParityError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB. Write one row a line.")
    refuse_crowded_json(text, path)
    try:
        document = json.loads(text)
    except RecursionError:
        raise ParityError(f"{path} is nested too deeply to read.") from None
    except ValueError as error:
        raise ParityError(f"{path} is truncated or not JSON: {error}.") from None
    return read_document(path, _from_pandas(path, document), roles)


def _has_a_row_a_line(text: bytes) -> bool:
    first, _, rest = text.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    return first.startswith(b"{") and first.rstrip().endswith(b"}") and rest.lstrip().startswith(b"{")


def _from_pandas(path: Path, document: Any) -> Any:
    """Return the rows of each `orient` of `DataFrame.to_json`, and any other document as it is."""
    match document:
        case {"schema": dict(), "data": list(rows)}:
            return rows
        case {"columns": list(names), "data": list(rows)}:
            if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
                raise ParityError(f"{path}: each row of data should have a value for each of its columns.")
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
        case dict() if document and all(isinstance(inner, dict) for inner in document.values()):
            first = next(iter(document.values()))
            if any(inner.keys() != first.keys() for inner in document.values()):
                return document
            if all(key.isdecimal() for key in document):
                return list(document.values())
            if len(document) > 1:
                return [{name: cells[index] for name, cells in document.items()} for index in first]
    return document
