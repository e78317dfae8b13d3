"""The report of a diff."""

from __future__ import annotations

from collections.abc import Iterator

from parity_cli.checking.findings import finding_message
from parity_cli.checking.provenance import origin_data, origin_text, provenance_data, provenance_rows
from parity_cli.drift.changes import changes_between, grouped, in_terms_of
from parity_cli.reports.model import Facts, Message, Report, Text
from parity_harness.request import Diff
from parity_harness.result import Diffed


def diff_report(request: Diff, result: Diffed, names: tuple[str, str]) -> Report:
    before, after, compared = request.before, request.after, result.compared
    changes = changes_between(before.interface, after.interface, result)
    findings = [finding_message(in_terms_of(found, *names), compared, None, names) for found in compared.findings]
    listed = grouped(change for change in changes if change.kind != "hazard")
    origins = [("A", origin_text(before.origin)), ("B", origin_text(after.origin))]
    left_out = list(_not_compared(request))
    return Report(
        "diff",
        title=f"{'DIFFERENT' if findings else 'SAME NUMBERS'}  {before.interface.target}, {names[0]} -> {names[1]}",
        findings=findings,
        warnings=[Message(f"{change.message}.") for change in changes if change.kind == "hazard"],
        blocks=[
            Facts(listed) if listed else Text("Inputs, options, defaults and metrics are the same."),
            Facts([*origins, *provenance_rows(compared), *(("Not compared", text) for text in left_out)]),
        ],
        data={
            "target": before.interface.target,
            "a": origin_data(before.origin),
            "b": origin_data(after.origin),
            "changes": [{"kind": change.kind, "message": change.message} for change in changes],
            "cases": {"run": compared.run, "matched": compared.matched, "set_aside": compared.set_aside},
            "not_compared": left_out,
            "provenance": provenance_data(compared),
        },
        closing=f"DIFF: {compared.matched}/{compared.run} cases agree",
    )


def _not_compared(request: Diff) -> Iterator[str]:
    sides, fixed = (request.before.interface, request.after.interface), request.sweep.fixed
    old, new = ({field.name for field in side.fields} | {option.name for option in side.options} for side in sides)
    if alone := sorted((old ^ new) - fixed.keys()):
        yield f"{', '.join(alone)} (only one side has {'them' if alone[1:] else 'it'}; left absent or at the default)"
    if fixed:
        yield f"values other than {', '.join(f'{name} = {value!r}' for name, value in fixed.items())} (fixed)"
    still = {option.name for side in sides for option in side.options if option.kind == "other"}
    if unswept := sorted((still & old & new) - fixed.keys()):
        yield f"{', '.join(unswept)} (not a number or a choice; left at the default)"
    yield from sides[1].unchecked
