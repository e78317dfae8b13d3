"""Draws the report of a preflight."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from parity_cli.preflight.configs import Config
from parity_cli.preflight.document import Absent, Document, Key, Undecided, dotted
from parity_cli.preflight.engine import Outcome
from parity_cli.preflight.findings import Finding, without_echoes
from parity_cli.preflight.rules import Rules
from parity_cli.preflight.spelling import count, hidden, shown, spell
from parity_cli.reports.model import Block, Facts, Message, Report, Table, Text
from parity_harness.origin import Origin
from parity_stubs.errors import ParityError

NO_RESULT: dict[str, Any] = {"mode": None, "checks": {"applied": 0, "skipped": []}, "values": [], "files": []}
MAX_FINDINGS_SHOWN = 1_000


def draw(config: Config, rules: Rules, mode: str | None, outcome: Outcome, upstream: Origin | None = None) -> Report:
    """Return the report. A run in which no rule applied has none."""
    findings = without_echoes(outcome.findings)
    if not outcome.applied and not findings:
        advice = f" Give --mode, one of: {', '.join(rules.modes)}." if mode is None and rules.modes else ""
        advice += "".join(f" Skipped: {label}, since {why}." for label, why in list(outcome.skipped.items())[:3])
        raise ParityError(f"No rule of {rules.path} applied, so nothing was checked.{advice}")
    changed = [key for key in dict.fromkeys([*config.overridden, *outcome.keys]) if _is_overridden(config, key)]
    blocks: list[Block] = []
    if changed:
        rows = [(dotted(key), _state(config.configured, key), _state(config.effective, key)) for key in changed]
        blocks.append(Table(("overridden", "in the config", "as launched"), rows, labels=3))
    facts = [("Upstream", f"{upstream.project} {upstream.revision}")] if upstream else []
    facts += [("Not checked", f"{label}, since {why}") for label, why in outcome.skipped.items()]
    if facts:
        blocks.append(Facts(facts))
    if len(findings) > MAX_FINDINGS_SHOWN:
        blocks.append(Text(f"Only the first {MAX_FINDINGS_SHOWN:,} findings are listed."))
    return Report(
        "preflight",
        title=f"{config.path} against {rules.path}" + (f", mode {mode}" if mode else ""),
        findings=[_message(finding, config, changed) for finding in findings[:MAX_FINDINGS_SHOWN]],
        warnings=list(_warnings(config, rules, mode, outcome)),
        blocks=blocks,
        closing=f"PREFLIGHT: {count(outcome.applied, 'check')}, {count(len(findings), 'finding')}",
        data={
            "mode": mode,
            "config": str(config.path),
            "rules": str(rules.path),
            "upstream": asdict(upstream) if upstream else None,
            "variables": hidden("", {**rules.variables, "root": str(outcome.root)}),
            "checks": {
                "applied": outcome.applied,
                "skipped": [{"rule": label, "reason": why} for label, why in outcome.skipped.items()],
            },
            "values": [
                {
                    "key": dotted(key),
                    "configured": shown(config.configured, key),
                    "effective": shown(config.effective, key),
                    "overridden": key in changed,
                }
                for key in dict.fromkeys([*outcome.keys, *changed])
            ],
            "files": outcome.files,
        },
    )


def _is_overridden(config: Config, key: Key) -> bool:
    """A value can also change through an interpolation, or with a config group."""
    if key in config.overridden:
        return True
    return config.configured is not config.effective and _state(config.configured, key) != _state(config.effective, key)


def _state(document: Document, key: Key) -> str:
    try:
        value = document.get(key)
        text = spell(shown(document, key) or hidden(key[-1] if key else "", value))
        return text if not key or document.has(key) else f"absent (taken as {text})"
    except Absent:
        return "absent"
    except Undecided:
        return "unresolved"


def _message(finding: Finding, config: Config, changed: Sequence[Key]) -> Message:
    key, field = (dotted(at) if at else None for at in (finding.key, finding.field))
    where = ", ".join(filter(None, (key, finding.file, field)))
    text = "; ".join(f"expected {breach.expected}, found {breach.found}" for breach in finding.breaches)
    notes = [("Why", finding.why)] if finding.why else []
    if finding.key in changed and finding.key:
        notes.append(("Overridden", f"in the config it is {_state(config.configured, finding.key)}"))
    data = {
        "key": key,
        "expected": "; ".join(breach.expected for breach in finding.breaches),
        "found": "; ".join(breach.found for breach in finding.breaches),
        "file": finding.file,
        "field": field,
        "rule": finding.rule,
    }
    message = f"{where}: {text}." if where else f"E{text[1:]}."
    return Message(message, [Facts(notes)] if notes else [], data, file=finding.file or str(config.path))


def _warnings(config: Config, rules: Rules, mode: str | None, outcome: Outcome) -> Iterator[Message]:
    if mode is None and any(rule.modes for rule in rules.rules.values()):
        yield Message(f"No --mode was given, so the rules of a mode were not applied: {', '.join(rules.modes)}.")
    for key in dict.fromkeys(config.invented):
        if config.is_yaml:
            problem = f"Hydra refuses that unless it is written +{dotted(key)}"
        elif not any(read[: len(key)] == key or key[: len(read)] == read for read in outcome.keys):
            problem = "No rule read it either"
        else:
            continue
        yield Message(
            f"--set {dotted(key)} names a key that is not in the config. {problem}.", data={"key": dotted(key)}
        )
