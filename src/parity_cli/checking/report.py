"""The report of a check."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from parity_cli.checking.findings import finding_message, relative
from parity_cli.checking.provenance import is_bundled, origin_data, origin_text, provenance_data, provenance_rows
from parity_cli.reports.json import as_dict
from parity_cli.reports.model import Block, Facts, Message, Picture, Report, Table, Text
from parity_harness.request import AdapterRequest
from parity_harness.result import Compared, Count

_SET_ASIDE = {
    "hazard": "hazard probes, or cases on which upstream gives no finite answer",
    "unclear": "decided by upstream's own rounding",
    "waived": "waived",
}


def check_report(command: str, result: Compared, adapter: AdapterRequest, *, save: bool = True) -> Report:
    origin, interface = result.origin, result.interface
    who = f"the bundled adapter ({adapter.spec})" if is_bundled(result) else adapter.spec
    against = f"{'a recording of ' * (origin.source == 'recording')}{origin.project} {interface.function}"
    against += ", run on each task alone," * ("task" in interface.by_role)
    findings = [finding_message(finding, result, adapter if save else None) for finding in result.findings]
    warnings = [*result.warnings, *_strayed(result, adapter)]
    return Report(
        command,
        title=f"{'MISMATCH' if findings else 'MATCH'}  {who} against {against} at {origin.revision}",
        findings=findings,
        warnings=[Message(text, file=result.candidate_file, line=result.candidate_line) for text in warnings],
        blocks=[*_map(result), *score_blocks(result), Facts(list(_facts(result)))],
        data=_data(result, adapter),
        closing=_closing(result.matched, result.run, result.max_abs_diff),
    )


def score_blocks(result: Compared) -> list[Block]:
    def rows(counts: dict[str, Count]) -> list[tuple[str, ...]]:
        return [(name, f"{c.run:,}", f"{c.matched:,}", f"{c.share:.0%}") for name, c in counts.items()]

    header = ("cases", "match", "allowance used")
    blocks: list[Block] = [Table(("regime", *header), rows(result.regimes))]
    if result.invariances:
        kept = ", ".join(f"{name} {c.matched}/{c.run}" for name, c in result.invariances.items())
        blocks.append(Facts([("Invariances kept", kept)]))
    return blocks


def merged(reports: Sequence[tuple[str, Report]]) -> Report:
    """Return one report for a project's several checks. One that ended in an error makes the whole an error."""
    findings, warnings, blocks = [], [], []
    for name, report in reports:
        failing = [*report.findings, *(report.warnings if report.strict else ())]
        findings += [replace(m, message=f"{name}: {m.message}", data={**m.data, "check": name}) for m in failing]
        warnings += [replace(m, message=f"{name}: {m.message}") for m in report.warnings]
        blocks += [Text(f"== {name}: {report.verdict.upper()}  {report.title}"), *report.blocks]
    cases = {key: sum(report.data["cases"].get(key, 0) for _, report in reports) for key in ("run", "matched")}
    upstreams = [report.data["upstream"] for _, report in reports]
    shared = {
        key: value if all(u.get(key) == value for u in upstreams) else None for key, value in upstreams[0].items()
    }
    errors = [f"{name}: {report.error}" for name, report in reports if report.error is not None]
    return Report(
        "check",
        title=f"{len(reports)} checks: " + ", ".join(f"{name} {report.verdict.upper()}" for name, report in reports),
        findings=findings,
        warnings=warnings,
        blocks=blocks,
        data={"upstream": shared, "cases": cases, "checks": [{"name": name, **as_dict(r)} for name, r in reports]},
        closing=_closing(cases["matched"], cases["run"], max(r.data.get("max_abs_diff", 0.0) for _, r in reports)),
        error="\n".join(errors) or None,
    )


def _closing(matched: int, run: int, difference: float) -> str:
    return f"PARITY: {matched}/{run} cases match upstream (max abs diff {difference:.2e})"


def _facts(result: Compared) -> Iterator[tuple[str, str]]:
    bundled = " - the adapter that is bundled with parity, not one of yours (use --adapter)" * is_bundled(result)
    yield "Adapter", relative(result.candidate_file) + bundled
    yield "Upstream", origin_text(result.origin)
    yield from provenance_rows(result)
    if result.branches:
        one_way = [f"{b.op} at {Path(b.file).name}:{b.line} ({b.side})" for b in result.branches if not b.both_ways]
        seen = f"{len(result.branches) - len(one_way)} of {len(result.branches)} seen both ways"
        yield "Comparisons, clamps and selections", seen + (f"; one way only: {', '.join(one_way)}" if one_way else "")
    aside = [f"{count:,} {_SET_ASIDE[reason]}" for reason, count in result.set_aside.items() if count]
    if tokens := sum(result.tokens_set_aside.values()):
        own = f" ({result.tokens_set_aside.get('batch', 0):,} from --batch)" if "batch" in result.regimes else ""
        aside.append(f"{tokens:,} token{'s' * (tokens > 1)} within rounding of a threshold{own}")
    if aside:
        yield "Set aside", "; ".join(aside)
    for waiver, count in result.waived.items():
        yield "Waived", f"{waiver}: {waiver.reason} (covers a difference in {count:,} cases)"
    if result.hazards:
        yield "Upstream's own hazards (not held against the adapter)", _hazards(result.hazards)
    for text in result.unchecked:
        yield "Not checked", text


def _hazards(hazards: dict[str, str]) -> str:
    by_trouble: dict[str, list[str]] = {}
    for what, trouble in hazards.items():
        by_trouble.setdefault(trouble, []).append(what)
    return ". ".join(f"it {trouble} on {'; '.join(whats)}" for trouble, whats in by_trouble.items())


def _strayed(result: Compared, adapter: AdapterRequest) -> Iterator[str]:
    file = Path(result.candidate_file)
    by_name = adapter.named and not adapter.spec.partition(":")[0].endswith(".py")
    if by_name and Path(adapter.roots[0]) != Path.cwd() and not file.is_relative_to(adapter.roots[0]):
        yield f"The adapter is not under {adapter.roots[0]}. It was found at {file}: make sure that is the one."


def _map(result: Compared) -> Iterator[Block]:
    if result.map:
        options = ", ".join(f"{name}={value!r}" for name, value in result.map.options.items()) or "default options"
        cells = {sign: grid.tolist() for sign, grid in result.map.cells.items()}
        yield Picture("map.html", {"probabilities": result.map.probabilities, "cells": cells, "options": options})


def _data(result: Compared, adapter: AdapterRequest) -> dict[str, Any]:
    return {
        "target": result.interface.target,
        "upstream": origin_data(result.origin),
        "adapter": {"spec": adapter.spec, "file": result.candidate_file, "bundled": is_bundled(result)},
        "cases": {"run": result.run, "matched": result.matched, "set_aside": result.set_aside},
        "tokens_set_aside": result.tokens_set_aside,
        "max_abs_diff": result.max_abs_diff,
        "max_abs_diff_any": result.max_abs_diff_any,
        "allowance_used": max(count.share for count in result.regimes.values()) if result.regimes else 0.0,
        "regimes": {name: asdict(count) for name, count in result.regimes.items()},
        "invariances": {name: asdict(count) for name, count in result.invariances.items()},
        "branches": [asdict(branch) for branch in result.branches],
        "hazards": [{"message": f"On {what}, upstream {trouble}."} for what, trouble in result.hazards.items()],
        "waivers": [
            {"range": str(waiver), "reason": waiver.reason, "cases": count} for waiver, count in result.waived.items()
        ],
        "not_checked": list(result.unchecked),
        "provenance": provenance_data(result),
    }
