"""Spells values for a report: as a rule would write them, short, and with no credential."""

import re
from typing import Any

from parity_cli.preflight.document import Branch, Document, Key, Presence, Undecided

MAX_SHOWN = 300
_SECRET = re.compile(r"(secret|password|passwd|(api|access|secret)[_-]?key|(?<!os_)(?<!pad_)(?<!unk_)token)$", re.I)


def hidden(name: str | int, value: Any) -> Any:
    """Return `value` with `***` for each string that is kept under a credential's name."""
    match value:
        case dict():
            return {key: hidden(key, item) for key, item in value.items()}
        case list():
            return [hidden(name, item) for item in value]
        case str() if value and _SECRET.search(str(name)):
            return "***"
    return value


def shown(document: Document, key: Key) -> Any:
    """Return a key's value for a report, or None where it has none."""
    try:
        return hidden(key[-1] if key else "", document.whole(key))
    except Undecided:
        return None


def spell(value: Any) -> str:
    """Write a value so that its type shows: `'false'` is a string, and `false` a boolean."""
    match value:
        case None:
            text = "null"
        case bool():
            text = str(value).lower()
        case str():
            text = repr(value)
        case Presence():
            text = value.value
        case Branch():
            text = f"a list of {len(value.names)}" if value.is_list else f"a table of {len(value.names)}"
        case list() | tuple():
            text = f"[{', '.join(map(spell, value[:MAX_SHOWN]))}]"
        case dict():
            text = "{" + ", ".join(f"{key}: {spell(item)}" for key, item in value.items()) + "}"
        case _:
            text = str(value)
    return text if len(text) <= MAX_SHOWN else f"{text[:MAX_SHOWN]}..."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
