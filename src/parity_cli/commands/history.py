"""`parity history`."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from parity_cli import flags
from parity_cli.checking.requests import adapter_request, sweep_of, time_limit
from parity_cli.checking.run import one_check
from parity_cli.drift.history import Step, loadable, steps
from parity_cli.drift.states import Stretch, stretches
from parity_cli.reports.model import Block, Message, Report, Table, Text
from parity_cli.settings import Settings
from parity_cli.upstream import open_repository
from parity_cli.verdict import VerdictCommand
from parity_cli.worker import Worker, start_worker
from parity_harness.channel import Stopped
from parity_harness.request import Check, Diff, Live, Probe
from parity_harness.result import Diffed
from parity_harness.targets import project_of
from parity_harness.targets.base import Arguments
from parity_stubs.errors import ParityError


@click.command("history", cls=VerdictCommand, error_data={"changes": []})
@click.argument("span", metavar="REV_A..REV_B")
@flags.together(flags.upstream_repo, flags.target, flags.adapter, flags.only, flags.sweep, flags.worker)
def command(span: str, **given: Any) -> Report:
    """List every first-parent commit at which the target's behaviour changes.

    With --adapter, it also shows the stretches over which that matches, and fails if it does not at REV_B.
    """
    start, dots, end = span.partition("..")
    if not (start and dots) or end.startswith("."):
        raise ParityError(f"A range is REV_A..REV_B, such as v0.6.0..main, not {span!r}.")
    end, settings = end or "HEAD", one_check({name: value for name, value in given.items() if value is not None})
    with start_worker(settings.python, given["log"]) as worker:
        with open_repository(project_of(settings.target), given["upstream_repo"], settings.upstream_repo) as repository:
            found = stretches(repository, start, end, settings.target, worker.show)
        found = loadable(found, lambda live: worker.ask(Probe(live), time_limit(settings)))
        if not any(isinstance(stretch.state, Live) for stretch in found):
            raise ParityError(f"{settings.target} cannot be loaded anywhere in {span}: {found[-1].state}")
        changed = list(steps(found, partial(_diff, worker, settings)))
        verdicts = _verdicts(worker, settings, found) if given["adapter"] else []
    if verdicts and verdicts[-1].startswith("cannot"):
        raise ParityError(f"At {end}, the adapter {verdicts[-1]}")
    return _report(settings, (start, end), found, changed, verdicts)


def _diff(worker: Worker, settings: Settings, before: Live, after: Live) -> Diffed:
    request = Diff(before, after, sweep_of(settings, before.interface, {}, waive=False), stop_early=True)
    result: Diffed = worker.ask(request, time_limit(settings), f"Comparing at {after.origin.revision}")
    return result


def _verdicts(worker: Worker, settings: Settings, found: Sequence[Stretch]) -> list[str]:
    known: dict[int, str] = {}
    for state in {id(stretch.state): stretch.state for stretch in found}.values():
        try:
            if not isinstance(state, Live):
                raise ParityError(state)
            sweep = sweep_of(settings, state.interface, settings.set)
            extra = {name: value for name, value in settings.set.items() if name not in sweep.fixed}
            adapter = adapter_request(settings.adapter, settings.adapter_root, Arguments(extra))
            request = Check(state, adapter, sweep, verdict_only=True)
            result = worker.ask(request, time_limit(settings), f"Checking the adapter at {state.origin.revision}")
            known[id(state)] = "differs" if result.findings else "matches"
        except Stopped:
            raise
        except ParityError as error:
            known[id(state)] = f"cannot be checked: {error}"
    return [known[id(stretch.state)] for stretch in found]


def _report(
    settings: Settings,
    ends: tuple[str, str],
    found: Sequence[Stretch],
    changed: Sequence[Step],
    verdicts: Sequence[str],
) -> Report:
    own = [step for step in changed if not step.stretch.is_fork_point]
    numeric, others = [step for step in own if step.findings], [step for step in own if not step.findings]
    metrics = [step for step in others if any(change.kind == "metric" for change in step.changes)]
    sections = {
        "changes": ("Values or gradients change", numeric),
        "metric_changes": ("Only metrics change", metrics),
        "other_changes": ("Only the interface, or a hazard, changes", [s for s in others if s not in metrics]),
    }
    blocks: list[Block] = [_section(title, listed) for title, listed in sections.values() if listed]
    broken = [_span([stretch]) | {"reason": stretch.state} for stretch in found if isinstance(stretch.state, str)]
    warnings = [Message(f"{_range(item)} cannot be loaded: {item['reason']}") for item in broken]
    for step in (step for step in changed if step.stretch.is_fork_point):
        where = (
            f"{ends[0]} is not on the line that leads to {ends[1]}, which starts at {step.stretch.commits[0].sha[:9]}"
        )
        warnings.append(Message(f"{where}. Between those two: {'; '.join(_what(step))}."))
    runs = itertools.groupby(zip(verdicts, found, strict=False), key=lambda pair: pair[0])
    adapter = [_span([stretch for _, stretch in run]) | {"result": verdict} for verdict, run in runs]
    if adapter:
        blocks.append(Table(("commits", settings.adapter or ""), [(_range(a), a["result"]) for a in adapter], labels=2))
    failure = Message(f"{settings.adapter} does not match at {ends[1]}. `parity check --upstream-rev` there says why.")
    commits = sum(len(stretch.commits) for stretch in found)
    states = len({id(stretch.state) for stretch in found if isinstance(stretch.state, Live)})
    return Report(
        "history",
        title=f"{settings.target} over {ends[0]}..{ends[1]}: {commits:,} commits, {states} distinct states",
        findings=[failure] if verdicts and verdicts[-1] == "differs" else [],
        warnings=warnings,
        blocks=blocks,
        data={
            **{key: [_entry(step) for step in listed] for key, (_, listed) in sections.items()},
            "unloadable": broken,
            "stretches": adapter,
            "commits": commits,
            "states": states,
        },
        closing=f"HISTORY: {len(numeric)} change{'s' * (len(numeric) != 1)} of value or gradient",
    )


def _what(step: Step) -> list[str]:
    said = [finding.message.rpartition(", in ")[0] or finding.message for finding in step.findings[:1]]
    causes = [f"consistent with {finding.cause.text}" for finding in step.findings if finding.cause]
    return [*said, *causes, *(change.message for change in step.changes)]


def _section(title: str, listed: Sequence[Step]) -> Text:
    lines = [f"{title}:"]
    for step in listed:
        commit = step.stretch.commits[0]
        lines += [f"  {commit.sha[:9]}  {commit.date}  {commit.subject}", *(f"      {text}" for text in _what(step))]
    return Text("\n".join(lines))


def _entry(step: Step) -> dict[str, Any]:
    commit = step.stretch.commits[0]
    return {"commit": commit.sha, "date": commit.date, "subject": commit.subject, "what": _what(step)}


def _span(run: Sequence[Stretch]) -> dict[str, Any]:
    count = sum(len(stretch.commits) for stretch in run)
    return {"first": run[0].commits[0].sha, "last": run[-1].commits[-1].sha, "commits": count}


def _range(span: dict[str, Any]) -> str:
    first, last = span["first"][:9], span["last"][:9]
    return first if first == last else f"{first} to {last} ({span['commits']:,} commits)"
