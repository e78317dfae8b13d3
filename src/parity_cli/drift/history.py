"""Compares each state in upstream's history with the one before it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from parity_cli.drift.changes import Change, in_terms_of, interface_changes, observed_changes
from parity_cli.drift.states import Stretch
from parity_harness.channel import Stopped
from parity_harness.request import Live
from parity_harness.result import Diffed, Finding
from parity_stubs.errors import ParityError


@dataclass(frozen=True)
class Step:
    """What changed at the first commit of `stretch`. `findings` are the changes of value or gradient."""

    stretch: Stretch
    findings: tuple[Finding, ...]
    changes: tuple[Change, ...]


def loadable(stretches: Sequence[Stretch], probe: Callable[[Live], None]) -> list[Stretch]:
    """Replace each state that does not run with the reason."""
    states: dict[int, Live | str] = {}
    for stretch in stretches:
        if isinstance(state := stretch.state, Live) and id(state) not in states:
            try:
                probe(state)
                states[id(state)] = state
            except Stopped:
                raise
            except ParityError as error:
                states[id(state)] = str(error)
    return [replace(stretch, state=states.get(id(stretch.state), stretch.state)) for stretch in stretches]


def steps(stretches: Sequence[Stretch], diff: Callable[[Live, Live], Diffed]) -> Iterator[Step]:
    """A state is compared with the last one that could be loaded."""
    last: Live | None = None
    for stretch in stretches:
        if not isinstance(state := stretch.state, Live):
            continue
        if last is not None and last is not state:
            result = diff(last, state)
            findings = tuple(in_terms_of(finding, "the parent", "It") for finding in result.compared.findings)
            changes = (*interface_changes(last.interface, state.interface), *observed_changes(result))
            if findings or changes:
                yield Step(stretch, findings, changes)
        last = state
