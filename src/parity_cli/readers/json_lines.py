"""JSONL, one row a line: prime-rl's token export, NeMo-RL's training data, or the user's own."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from parity_cli.readers.fields import Roles
from parity_cli.readers.limits import MAX_JSON_BYTES, MAX_JSON_VALUES, refuse_crowded_json
from parity_cli.readers.model import Table, place
from parity_cli.readers.records import Record, read_records
from parity_stubs.errors import ParityError

_split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def read(path: Path, content: Path, roles: Roles) -> Iterator[Table]:
    return read_records(path, _records(path, content), roles)


def _records(path: Path, content: Path) -> Iterator[Record]:
    with content.open("rb", buffering=1 << 20) as file:
        for number, raw in enumerate(iter(lambda: file.readline(MAX_JSON_BYTES + 1), b""), 1):
            if len(raw) > MAX_JSON_BYTES:
                raise ParityError(f"{place(path, number)} is longer than the limit of {MAX_JSON_BYTES >> 20} MiB.")
            if len(raw) > MAX_JSON_VALUES:
                refuse_crowded_json(raw, place(path, number))
            line = raw.removeprefix(codecs.BOM_UTF8)
            if not line or line.isspace():
                continue
            try:
                record = _split_fields(line)
            except (ValueError, RecursionError):
                record = _parse_slowly(line, place(path, number))
            yield number, record


def _parse_slowly(line: bytes, where: str) -> dict[str, Any]:
    """Parse what strict JSON refuses: NeMo-RL writes a bare NaN."""
    try:
        record = json.loads(line.decode())
    except RecursionError:
        raise ParityError(f"{where} is nested too deeply to read.") from None
    except UnicodeDecodeError:
        raise ParityError(f"{where} is not UTF-8 text. Save the file as UTF-8.") from None
    except ValueError as error:
        if b"\r" in line.rstrip():
            raise ParityError(f"{where} holds a lone CR. Save the file with LF or CRLF line ends.") from None
        if not line.endswith(b"\n"):
            raise ParityError(
                f"{where} is the last line, and is truncated. Wait for its writer to finish, or delete that line."
            ) from None
        why = f"{error.msg}, at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise ParityError(f"{where} is truncated or not JSON ({why}). Expected one object a line.") from None
    if not isinstance(record, dict):
        raise ParityError(f"{where} should be a JSON object with named fields, but is a {type(record).__name__}.")
    return record
