"""The one error that users are meant to read."""

import difflib
from collections.abc import Iterable

from parity_stubs.wording import listed

# Two letters that are swapped in a word of four leave this much alike.
_NEAR = 0.75
_LISTED = 16


class ParityError(Exception):
    """Nothing can be said (exit 2). The message gives what was expected, what came, and what to do."""


class Absent(ParityError):
    """A revision has no such function at all."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers a known name which is near, or else lists the first of them."""
    names = sorted(known)
    by_lower_case = {name.lower(): name for name in names}
    if near := difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=_NEAR):
        return f"Did you mean {by_lower_case[near[0]]!r}?"
    if not names:
        return "There are none to choose from."
    return f"Choose from: {listed(names, most=_LISTED)}."
