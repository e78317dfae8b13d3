"""Builds the request to compare two revisions. `diff` makes one, and `history` one at each new state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from parity_cli.checking.requests import sweep_of
from parity_cli.settings import Settings
from parity_harness.request import Diff, Live
from parity_stubs.errors import ParityError, suggest


def diff_request(settings: Settings, before: Live, after: Live, fixed: Mapping[str, Any]) -> Diff:
    """Each of `fixed` is validated by, and set for, the revisions that have such an option. No waiver applies."""
    first, second = (sweep_of(settings, side.interface, fixed, waive=False) for side in (before, after))
    return Diff(before, after, replace(first, fixed={**first.fixed, **second.fixed}))


def refuse_unknown_options(fixed: Mapping[str, Any], revisions: Iterable[Live]) -> None:
    known = {option.name for revision in revisions for option in revision.interface.options}
    if unknown := [name for name in fixed if name not in known]:
        raise ParityError(f"None of these revisions has an option {unknown[0]!r}. {suggest(unknown[0], known)}")
