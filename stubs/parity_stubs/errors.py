"""The one error that users are meant to read."""

import difflib
from collections.abc import Iterable


class ParityError(Exception):
    """Nothing can be said (exit 2). The message gives what was expected, what came, and what to do."""


class Absent(ParityError):
    """A revision has no such function at all."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or else lists them all."""
    names = sorted(known)
    if near := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
