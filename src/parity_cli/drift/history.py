"""Compares each state in upstream's history with the one before it, and an adapter with each state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from parity_cli.checking.requests import adapter_request, sweep_of, time_limit
from parity_cli.drift.changes import Change, changes_between, in_terms_of
from parity_cli.drift.compare import diff_request
from parity_cli.drift.states import Stretch
from parity_cli.settings import Settings
from parity_cli.upstream.objects import Commit
from parity_cli.worker import Worker
from parity_harness.channel import Stopped
from parity_harness.request import Check, Live, Probe
from parity_harness.result import Compared, Diffed, Finding
from parity_harness.targets.base import Arguments
from parity_stubs.errors import ParityError


@dataclass(frozen=True)
class Step:
    """What changed at the first commit of `stretch`. `findings` are the changes of value or gradient.

    `since` is the commit that it was compared with, if that is not its parent because the parent cannot be loaded.
    """

    stretch: Stretch
    findings: tuple[Finding, ...]
    changes: tuple[Change, ...]
    since: Commit | None = None


@dataclass(frozen=True)
class Standing:
    """How the adapter fares against one state."""

    result: Literal["matches", "differs", "cannot be checked"]
    reason: str = ""
    unchecked: tuple[str, ...] = ()


@dataclass(frozen=True)
class Historian:
    """`fixed` holds the options that the user set for every revision that has them."""

    worker: Worker
    settings: Settings
    fixed: Mapping[str, Any]

    def loadable(self, stretches: Sequence[Stretch]) -> list[Stretch]:
        """Replace each state that does not run with the reason."""
        reasons = {id(state): self._why_not(state) for state in distinct_states(stretches)}
        return [replace(stretch, state=reasons.get(id(stretch.state)) or stretch.state) for stretch in stretches]

    def steps(self, stretches: Sequence[Stretch]) -> Iterator[Step]:
        """A state is compared with the last one that could be loaded."""
        last: tuple[int, Live] | None = None
        for number, stretch in enumerate(stretches):
            if not isinstance(state := stretch.state, Live):
                continue
            if last is not None and last[1] is not state:
                since = None if last[0] == number - 1 else stretches[last[0]].commits[-1]
                step = replace(self._step(last[1], state, stretch), since=since)
                yield from [step] if step.findings or step.changes else []
            last = number, state

    def standings(self, stretches: Sequence[Stretch]) -> list[Standing]:
        """Return the adapter's standing in each stretch."""
        known = {id(state): self._standing(state) for state in distinct_states(stretches)}
        unloadable = Standing("cannot be checked", "upstream cannot be loaded")
        return [known.get(id(stretch.state), unloadable) for stretch in stretches]

    def _why_not(self, state: Live) -> str | None:
        try:
            sweep_of(self.settings, state.interface, self.fixed, waive=False)
            self.worker.ask(Probe(state), time_limit(self.settings), f"Loading {state.origin.revision}")
        except Stopped:
            raise
        except ParityError as error:
            return str(error)
        return None

    def _step(self, before: Live, after: Live, stretch: Stretch) -> Step:
        request = replace(diff_request(self.settings, before, after, self.fixed), stop_early=True)
        doing = f"Comparing at {stretch.commits[0].sha[:9]}"
        result: Diffed = self.worker.ask(request, time_limit(self.settings), doing)
        findings = tuple(in_terms_of(found, "the parent", "this commit") for found in result.compared.findings)
        # Where the numbers change, metrics follow, and a sweep that stopped early would list only some of them.
        result = replace(result, metrics_changed=()) if findings else result
        return Step(stretch, findings, changes_between(before.interface, after.interface, result))

    def _standing(self, state: Live) -> Standing:
        settings = self.settings
        try:
            sweep = sweep_of(settings, state.interface, settings.set)
            extra = {name: value for name, value in settings.set.items() if name not in sweep.fixed}
            adapter = adapter_request(settings.adapter, settings.adapter_root, Arguments(extra))
            request = Check(state, adapter, sweep, verdict_only=True)
            doing = f"Checking the adapter at {state.origin.revision}"
            result: Compared = self.worker.ask(request, time_limit(settings), doing)
        except Stopped:
            raise
        except ParityError as error:
            return Standing("cannot be checked", str(error))
        return Standing("differs") if result.findings else Standing("matches", unchecked=result.unchecked)


def distinct_states(stretches: Sequence[Stretch]) -> list[Live]:
    return list({id(stretch.state): stretch.state for stretch in stretches if isinstance(stretch.state, Live)}.values())
