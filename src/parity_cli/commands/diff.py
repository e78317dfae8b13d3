"""`parity diff`."""

import os
from dataclasses import asdict
from typing import Any

import click

from parity_cli import flags
from parity_cli.checking.findings import finding_message
from parity_cli.checking.provenance import origin_data, origin_text, provenance_data, provenance_rows
from parity_cli.checking.requests import as_live, sweep_of, time_limit
from parity_cli.checking.run import one_check
from parity_cli.drift.changes import in_terms_of, interface_changes, observed_changes
from parity_cli.reports.model import Facts, Message, Report, Table, Text
from parity_cli.settings import Settings
from parity_cli.upstream import open_upstream
from parity_cli.verdict import VerdictCommand
from parity_cli.worker import start_worker
from parity_harness.request import Diff, Live
from parity_harness.result import Diffed
from parity_harness.targets import project_of
from parity_stubs.errors import ParityError, suggest


@click.command("diff", cls=VerdictCommand)
@click.argument("rev_a")
@click.argument("rev_b")
@flags.together(flags.upstream_repo, flags.target, flags.set_option, flags.only, flags.sweep, flags.worker)
def command(rev_a: str, rev_b: str, **given: Any) -> Report:
    """Compare two upstream revisions, folders or wheels: the report to read before a bump.

    It fails when values or gradients differ, on the inputs and options that both have, or at their own defaults.
    """
    settings = one_check(given)
    with start_worker(settings.python, given["log"]) as worker:
        before, after = (_open(name, settings, given["upstream_repo"]) for name in (rev_a, rev_b))
        fixed = settings.set if given["set"] else {}
        shared = {option.name for option in before.interface.options} & {o.name for o in after.interface.options}
        for name in flags.pairs(given["set"], "--set").keys() - shared:
            raise ParityError(f"--set takes an option that both revisions have, not {name!r}. {suggest(name, shared)}")
        sweep_of(settings, after.interface, fixed, waive=False)
        sweep = sweep_of(settings, before.interface, fixed, waive=False)
        result: Diffed = worker.ask(Diff(before, after, sweep), time_limit(settings))

    compared, names = (
        result.compared,
        [os.path.basename(name.rstrip("/")) if os.path.exists(name) else name for name in (rev_a, rev_b)],
    )
    changes = [*interface_changes(before.interface, after.interface), *observed_changes(result)]
    findings = [
        finding_message(in_terms_of(f, *names), compared, None, (names[0], names[1])) for f in compared.findings
    ]
    listed = [(change.message,) for change in changes if change.kind != "hazard"]
    origins = [("A", origin_text(before.origin)), ("B", origin_text(after.origin))]
    only_one = [("Not compared", "what only one side has, which is left absent or at its default")]
    return Report(
        "diff",
        title=f"{'DIFFERENT' if findings else 'SAME NUMBERS'}  {before.interface.target}, {rev_a} -> {rev_b}",
        findings=findings,
        warnings=[Message(f"A change of {change.message}.") for change in changes if change.kind == "hazard"],
        blocks=[
            Table(("Changes of interface",), listed) if listed else Text("Inputs, options and metrics are the same."),
            Facts(
                [*origins, *provenance_rows(compared), *only_one * any(c.kind in ("input", "option") for c in changes)]
            ),
        ],
        data={
            "target": before.interface.target,
            "a": origin_data(before.origin),
            "b": origin_data(after.origin),
            "changes": [asdict(change) for change in changes],
            "cases": {"run": compared.run, "matched": compared.matched},
            "provenance": provenance_data(compared),
        },
        closing=f"DIFF: {compared.matched}/{compared.run} cases agree",
    )


def _open(name: str, settings: Settings, repo: str | None) -> Live:
    """A folder that merely shares its name with a branch, and holds no upstream, is not what was meant."""
    project = project_of(settings.target)
    upstream = open_upstream(project, path=name) if os.path.exists(name) or name.endswith(".whl") else None
    if upstream is None or not (upstream.tree.find(project.module) or name.endswith(".whl") or name[0] in "./"):
        upstream = open_upstream(project, rev=name, repo=repo, configured_repo=settings.upstream_repo)
    return as_live(upstream, settings.target)
