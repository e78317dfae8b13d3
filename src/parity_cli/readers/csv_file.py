"""CSV, with a token a line, or with a sequence a line and lists as pandas and datasets print them."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from parity_cli.readers.fields import Roles
from parity_cli.readers.limits import MAX_JSON_BYTES
from parity_cli.readers.model import Table, place
from parity_cli.readers.records import Record, read_records
from parity_stubs.errors import ParityError

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 20
_WORDS = {"true": 1.0, "false": 0.0, **dict.fromkeys(("", "none", "null", "na", "n/a"), float("nan"))}
# What Python and numpy print around and between the numbers of a list.
_LIST_PUNCTUATION = re.compile(r"np\.(?:float|int)\d+\(|np\.|_|[\[\],)]")


def read(path: Path, content: Path, roles: Roles) -> Iterator[Table]:
    return read_records(path, _records(path, content, roles), roles)


def _records(path: Path, content: Path, roles: Roles) -> Iterator[Record]:
    csv.field_size_limit(MAX_JSON_BYTES)
    try:
        with content.open(encoding="utf-8-sig", newline="") as file:
            titles, separator = _find_header(file, roles)
            file.seek(0)
            lines = csv.reader(islice(file, titles, None), delimiter=separator, skipinitialspace=True, strict=True)
            header = next(lines, [])
            selection = roles.select(header, str(path))
            columns = {name: header.index(name) for name in selection.needed}
            labels = selection.row_labels
            lines_read = titles + lines.line_num
            for cells in lines:
                number, lines_read = lines_read + 1, titles + lines.line_num
                if not any(map(str.strip, cells)):
                    continue
                if len(cells) < len(header) or any(cells[len(header) :]):
                    raise ParityError(f"{place(path, number)} has {len(cells)} cells, and the header {len(header)}.")
                texts = {name: cells[column].strip() for name, column in columns.items()}
                _refuse_shortened_lists(texts, path, number)
                yield number, {name: (text or None) if name in labels else _value(text) for name, text in texts.items()}
    except UnicodeDecodeError:
        raise ParityError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None
    except csv.Error as error:
        raise ParityError(f"{path} is truncated or not CSV ({error}).") from None


def _find_header(file: TextIO, roles: Roles) -> tuple[int, str]:
    """Return how many lines stand above the first that names a wanted field, and the separator in that line."""
    for titles, line in enumerate(islice(file, _MAX_TITLE_LINES + 1)):
        for separator in _SEPARATORS:
            cells = [cell.strip().strip('"').strip().lower() for cell in line.split(separator)]
            if any(name in cells for name in roles.required_names):
                return titles, separator
    return 0, ","


def _refuse_shortened_lists(texts: dict[str, str], path: Path, number: int) -> None:
    for name, text in texts.items():
        if text.startswith("[") and "..." in text:
            raise ParityError(
                f"{place(path, number)}: {name} has '...' in place of most of its numbers, which is how numpy prints "
                "over 1,000. Save the table with to_parquet or to_json."
            )


def _value(text: str) -> Any:
    """Return a number or a list of them. Other text is returned as it is, for the caller to refuse."""
    with suppress(ValueError):
        if text.startswith("[") and text.endswith("]"):
            return [_number(word) for word in _LIST_PUNCTUATION.sub(" ", text).split()]
        return _number(text.replace(",", "."))  # no logprob or advantage is large enough to group its thousands
    return text


def _number(word: str) -> float:
    return _WORDS[word.lower()] if word.lower() in _WORDS else float(word)
