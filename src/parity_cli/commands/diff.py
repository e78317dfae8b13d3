"""`parity diff`."""

import os
from typing import Any

import click

from parity_cli import flags
from parity_cli.checking.requests import as_live, time_limit
from parity_cli.checking.run import one_check
from parity_cli.drift.compare import diff_request, refuse_unknown_options
from parity_cli.drift.diff_report import diff_report
from parity_cli.reports.model import Report
from parity_cli.settings import Settings
from parity_cli.upstream import open_upstream
from parity_cli.verdict import VerdictCommand
from parity_cli.worker import start_worker
from parity_harness.request import Live
from parity_harness.targets import project_of


@click.command("diff", cls=VerdictCommand, error_data={"changes": []})
@click.argument("rev_a")
@click.argument("rev_b")
@flags.together(flags.upstream_repo, flags.target, flags.set_option, flags.only, flags.sweep, flags.worker)
def command(rev_a: str, rev_b: str, **given: Any) -> Report:
    """Compare two upstream revisions, folders or wheels: the report to read before a bump.

    It fails when values or gradients differ, on the inputs and options that both have, or at their own defaults.
    """
    settings, fixed = one_check(given), flags.options(given["set"])
    with start_worker(settings.python, given["log"]) as worker:
        before, after = (_open(name, settings, given["upstream_repo"]) for name in (rev_a, rev_b))
        refuse_unknown_options(fixed, (before, after))
        request = diff_request(settings, before, after, fixed)
        result = worker.ask(request, time_limit(settings))
    short = _short(rev_a, before), _short(rev_b, after)
    return diff_report(request, result, short if short[0] != short[1] else (rev_a, rev_b))


def _open(name: str, settings: Settings, repo: str | None) -> Live:
    """A folder that merely shares its name with a branch, and holds no upstream, is not what was meant."""
    project = project_of(settings.target)
    surely_a_path = name.endswith((".whl", "/")) or name.startswith((".", "/", "~"))
    upstream = open_upstream(project, path=name) if surely_a_path or os.path.isdir(name) else None
    if upstream is None or not (surely_a_path or upstream.tree.find(project.module)):
        upstream = open_upstream(project, rev=name, repo=repo, configured_repo=settings.upstream_repo)
    return as_live(upstream, settings.target)


def _short(name: str, opened: Live) -> str:
    if opened.origin.source == "path":
        return os.path.basename(opened.origin.location)
    return name[:9] if name == opened.origin.commit else name
