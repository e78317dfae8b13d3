"""The report of a history."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from textwrap import shorten
from typing import Any

from parity_cli.checking.gaps import gap_warnings
from parity_cli.checking.sides import waivers_of
from parity_cli.drift.changes import grouped
from parity_cli.drift.history import Standing, Step, distinct_states
from parity_cli.drift.states import Span, Stretch
from parity_cli.reports.model import Block, Facts, Message, Report, Table, Text
from parity_cli.settings import Settings
from parity_cli.wording import counted
from parity_harness.model.result import Finding

_LINE = 160
_SECTIONS = {
    "changes": "Values or gradients change",
    "metric_changes": "Metrics change, and values and gradients do not",
    "other_changes": "Only the interface or a hazard changes",
}


@dataclass(frozen=True)
class _Range:
    first: str
    last: str
    commits: int

    @classmethod
    def of(cls, run: Sequence[Stretch]) -> _Range:
        return cls(run[0].commits[0].sha, run[-1].commits[-1].sha, sum(len(stretch.commits) for stretch in run))

    def __str__(self) -> str:
        if self.commits == 1:
            return self.first[:9]
        return f"{self.first[:9]} to {self.last[:9]} ({self.commits:,} commits)"


def history_report(
    settings: Settings, span: Span, stretches: Sequence[Stretch], steps: Sequence[Step], standings: Sequence[Standing]
) -> Report:
    """`standings` has one entry for each stretch, or none if no adapter was given."""
    own = [step for step in steps if not step.stretch.is_fork_point]
    sections = {key: [step for step in own if _section_of(step) == key] for key in _SECTIONS}
    # The target's name is right, since it loads elsewhere in the range, so no other is suggested.
    broken = [(_Range.of([s]), s.state.partition(" Did you mean")[0]) for s in stretches if isinstance(s.state, str)]
    runs = list(_runs(stretches, standings))
    commits, states, count = _Range.of(stretches).commits, len(distinct_states(stretches)), len(sections["changes"])
    blocks: list[Block] = [_section(_SECTIONS[key], listed) for key, listed in sections.items() if listed]
    if own:
        blocks.append(Text(f"For one commit in full: parity diff COMMIT^ COMMIT --target {settings.target}"))
    waivers = waivers_of(settings) if standings else ()
    gaps = standings[-1].gaps if standings else ()
    if standings:
        rows = [(str(where), f"{result}: {reason}" if reason else result) for where, result, reason in runs]
        facts = [("Waived", f"{waiver}: {waiver.reason}") for waiver in waivers]
        facts += [(f"Not checked at {span.end}", gap.message) for gap in gaps if gap.severity == "note"]
        blocks += [Table(("commits", settings.adapter or ""), rows, labels=2), *([Facts(facts)] if facts else [])]
    flags = ["--adapter", str(settings.adapter), "--target", settings.target, "--upstream-rev", span.end]
    failure = f"{settings.adapter} does not match at {span.end}. `parity check {shlex.join(flags)}` says why."
    return Report(
        "history",
        title=f"{settings.target} over {span}: {counted(commits, 'commit')}, {counted(states, 'distinct state')}",
        findings=[Message(failure)] if standings and standings[-1].result == "differs" else [],
        warnings=[
            *_fork_warnings(span, steps),
            *(Message(f"At {span.end}: {text}") for text in gap_warnings(gaps)),
            *(Message(f"{where} cannot be loaded: {reason}") for where, reason in broken),
        ],
        blocks=blocks,
        data={
            "target": settings.target,
            **{key: [_entry(step) for step in listed] for key, listed in sections.items()},
            "unloadable": [{**asdict(where), "reason": reason} for where, reason in broken],
            "stretches": [{**asdict(where), "result": result, "reason": why or None} for where, result, why in runs],
            "waivers": [{"range": str(waiver), "reason": waiver.reason} for waiver in waivers],
            "commits": commits,
            "states": states,
        },
        closing=f"HISTORY: {counted(count, 'change')} of value or gradient",
        strict=settings.strict,
    )


def _section_of(step: Step) -> str:
    if step.findings:
        return "changes"
    return "metric_changes" if any(change.kind == "metric" for change in step.changes) else "other_changes"


def _runs(stretches: Sequence[Stretch], standings: Sequence[Standing]) -> Iterator[tuple[_Range, str, str]]:
    """Join neighbours of equal standing. A commit that is off the line to B is no neighbour of any."""
    lines = itertools.accumulate(stretch.is_fork_point for stretch in stretches)
    keys = [(line, standing.result, standing.reason) for line, standing in zip(lines, standings, strict=False)]
    for (_, result, reason), run in itertools.groupby(zip(keys, stretches, strict=False), key=lambda pair: pair[0]):
        yield _Range.of([stretch for _, stretch in run]), result, reason


def _fork_warnings(span: Span, steps: Sequence[Step]) -> Iterator[Message]:
    """A's own branch may hold a change that B lacks. It is none of the range's commits, and must not go unsaid."""
    for step in (step for step in steps if step.stretch.is_fork_point):
        start = step.stretch.commits[0].sha[:9]
        text = f"{span.start} is not on the line to {span.end}, which starts at {start}. Going from {span.start} to it:"
        yield Message(text, [Text("\n".join(_what(step)))])


def _what(step: Step) -> list[str]:
    """Return the lines that say what changed at one commit. Findings that share a cause follow one another."""
    by_cause: dict[str | None, list[Finding]] = {}
    for finding in step.findings:
        by_cause.setdefault(finding.cause.text if finding.cause else None, []).append(finding)
    lines = []
    for cause, findings in by_cause.items():
        for number, finding in enumerate(findings):
            message = finding.message.removesuffix(".")  # with no count of cases, since the sweep stopped early
            if cause is None:
                lines.append(message)
            elif number == 0:
                lines += [message, f"Consistent with: {cause}"]
            else:
                lines.append(f"{message}, with the same cause")
            lines += _conditions(finding)
    lines += [f"{heading}: {items}" for heading, items in grouped(step.changes)]
    if step.since:
        lines.append(f"Compared with {step.since.sha[:9]}: the change may lie in the unloadable commits between")
    return lines


def _conditions(finding: Finding) -> Iterator[str]:
    if finding.waivers:
        yield f"Only where {' or '.join(map(str, finding.waivers))}"
    elif finding.example and (options := finding.example.case.options):
        yield f"Seen with {', '.join(f'{name}={value!r}' for name, value in options.items())}"


def _section(title: str, steps: Sequence[Step]) -> Text:
    lines = [f"{title}:"]
    for step in steps:
        commit = step.stretch.commits[0]
        lines.append(f"  {commit.sha[:9]}  {commit.date}  {commit.subject}")
        lines += [f"      {shorten(text, _LINE, placeholder=' ...')}" for text in _what(step)]
    return Text("\n".join(lines))


def _entry(step: Step) -> dict[str, Any]:
    commit = step.stretch.commits[0]
    return {"commit": commit.sha, "date": commit.date, "subject": commit.subject, "what": _what(step)}
