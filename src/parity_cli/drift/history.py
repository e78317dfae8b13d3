"""Compares each state in upstream's history with the one before it, and an adapter with each state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from msgspec import structs

from parity_cli.checking.functions import Trainer
from parity_cli.checking.sides import adapter_of, runtime_of, sweep_of, time_limit, waivers_of
from parity_cli.drift.changes import Change, changes_between
from parity_cli.drift.revisions import sides_of
from parity_cli.drift.states import Stretch
from parity_cli.settings import Settings
from parity_cli.upstream.objects import Commit
from parity_cli.worker import Worker
from parity_harness.jobs.compare import check
from parity_harness.jobs.diff import diff
from parity_harness.jobs.pairs import Sides
from parity_harness.jobs.recordings import try_alone
from parity_harness.model.case import Case
from parity_harness.model.function import Function
from parity_harness.model.gaps import Gap
from parity_harness.model.interface import Interface
from parity_harness.model.request import Names
from parity_harness.model.result import Diffed, Finding
from parity_harness.sides.channel import Stopped
from parity_stubs.errors import ParityError

_FINITE = ("value", "gradient", "both")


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
    gaps: tuple[Gap, ...] = ()


@dataclass(frozen=True)
class Historian:
    """`settings` concern the adapter, if there is one. `alone` are those for comparing upstream with itself."""

    worker: Worker
    settings: Settings
    alone: Settings
    # What each state that runs takes, by its commit.
    interfaces: dict[str | None, Interface] = field(default_factory=dict)

    def loadable(self, stretches: Sequence[Stretch]) -> list[Stretch]:
        """Replace each state that does not run with the reason."""
        reasons = {id(state): self._why_not(state) for state in distinct_states(stretches)}
        return [replace(stretch, state=reasons.get(id(stretch.state)) or stretch.state) for stretch in stretches]

    def steps(self, stretches: Sequence[Stretch]) -> Iterator[Step]:
        """A state is compared with the last one that could be loaded.

        One that stops raising, or giving NaN, is also compared on those cases with the state from before that began.
        What it now gives there may be something else.
        """
        last: tuple[int, Function] | None = None
        before_breaks: list[Function] = []
        for number, stretch in enumerate(stretches):
            if not isinstance(state := stretch.state, Function):
                continue
            if last is not None and last[1] is not state:
                result = self._diff(last[1], state, "the parent")
                findings = list(result.compared.findings)
                if result.mended:
                    findings += self._hidden(before_breaks, state, result.mended)
                if result.breaks:
                    before_breaks.append(last[1])
                # Where the numbers change, metrics follow, and a sweep that stopped early would list only some of them.
                changes = changes_between(replace(result, metrics_changed=()) if findings else result)
                since = None if last[0] == number - 1 else stretches[last[0]].commits[-1]
                if findings or changes:
                    yield Step(stretch, tuple(findings), changes, since)
            last = number, state

    def standings(self, stretches: Sequence[Stretch]) -> list[Standing]:
        """Return the adapter's standing in each stretch."""
        known = {id(state): self._standing(state) for state in distinct_states(stretches)}
        unloadable = Standing("cannot be checked", "upstream cannot be loaded")
        return [known.get(id(stretch.state), unloadable) for stretch in stretches]

    def _why_not(self, state: Function) -> str | None:
        function = replace(state, roles=self.alone.input, given=self.alone.set)
        self.worker.begin(time_limit(self.alone), f"Loading {state.origin.revision}")
        try:
            self.interfaces[state.origin.commit] = try_alone(self.worker, function, runtime_of(self.alone))
        except Stopped:
            raise
        except ParityError as error:
            return str(error)
        return None

    def _diff(self, before: Function, after: Function, name: str, only: Sequence[Case] = ()) -> Diffed:
        """Of what the user set, each pair of revisions gets what either has."""
        interfaces = [self.interfaces[side.origin.commit] for side in (before, after)]
        taken = {name for side in interfaces for name in side.names}
        taken |= {name.rpartition(".")[2] for name in taken}
        settings = structs.replace(
            self.alone,
            set={name: value for name, value in self.alone.set.items() if name in taken},
            input={name: role for name, role in self.alone.input.items() if name in taken},
        )
        self.worker.begin(time_limit(settings), f"Comparing at {after.origin.revision}")
        sides = sides_of(settings, before, after, Names(name, "this commit"))
        return diff(self.worker, sides, stop_early=True, only=only)

    def _hidden(self, before_breaks: list[Function], state: Function, mended: Sequence[Case]) -> Iterator[Finding]:
        """Yield how the mended cases differ from what the last state to answer them gave."""
        for earlier in reversed(before_breaks):
            try:
                result = self._diff(earlier, state, earlier.origin.revision, mended)
            except Stopped:
                raise
            except ParityError:  # it could not answer them either
                continue
            for finding in result.compared.findings:
                if finding.kind in _FINITE:
                    yield replace(finding, message=f"{finding.message}, against {earlier.origin.revision}")
            if not (mended := result.mended):
                return

    def _standing(self, state: Function) -> Standing:
        settings = self.settings
        self.worker.begin(time_limit(settings), f"Checking the adapter at {state.origin.revision}")
        try:
            adapter = adapter_of(settings, Trainer.of(state))
            reference = replace(state, roles=settings.input, given=adapter.given)
            sweep = replace(sweep_of(settings, adapter.given), names=settings.map, waivers=waivers_of(settings))
            sides = Sides(reference, adapter, replace(sweep, read_batch=None), runtime_of(settings), state.interface)
            result = check(self.worker, sides, explain=False)
        except Stopped:
            raise
        except ParityError as error:
            return Standing("cannot be checked", str(error))
        return Standing("differs") if result.findings else Standing("matches", gaps=result.gaps)


def distinct_states(stretches: Sequence[Stretch]) -> list[Function]:
    states = (stretch.state for stretch in stretches)
    return list({id(state): state for state in states if isinstance(state, Function)}.values())
